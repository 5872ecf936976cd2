"""The ATen ops that need no decomposition, by how they round."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each result is one of the operands' elements, a constant, or an element with another sign.
SELECTIONS = _names(
    """
    _conj_physical _unsafe_index abs amax amin aminmax as_strided_scatter cat channel_shuffle clamp
    clamp_max clamp_min clone complex conj_physical constant_pad_nd copysign diag_embed
    diagonal_backward diagonal_scatter embedding flip fmax fmin gather hardtanh im2col index
    index_copy index_fill index_select lift_fresh_copy lu_unpack masked_fill masked_scatter
    masked_scatter_backward masked_select max max_unpool2d max_unpool3d maximum median min minimum
    nan_to_num nanmedian native_channel_shuffle neg pixel_shuffle pixel_unshuffle reflection_pad1d
    reflection_pad2d reflection_pad3d relu repeat replication_pad1d replication_pad2d
    replication_pad3d roll rot90 select_backward select_scatter slice_backward slice_scatter stack
    take tril triu upsample_nearest1d upsample_nearest2d upsample_nearest3d where
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    """
)

# Selections that are flat on one side, where a small error can vanish and a larger one not.
KINKS = _names("clamp clamp_max clamp_min fmax fmin hardtanh maximum minimum relu")

# Selections by rank. Among equal elements, a kernel may give the index of any.
ORDERS = _names(
    """
    adaptive_max_pool2d adaptive_max_pool3d argmax argmin cummax cummin fractional_max_pool2d
    fractional_max_pool3d kthvalue max max_pool2d_with_indices max_pool3d_with_indices median min
    mode nanmedian sort topk
    """
)

# Piecewise constant, so an operand's error does nothing until it crosses a threshold.
STEPS = _names("ceil floor heaviside histc round sgn sign trunc")

# Their operand's values decide the shape of their results.
SETS = _names("_unique _unique2 unique_consecutive unique_dim unique_dim_consecutive")

# Their answer does not change with a small error.
CLASSIFIERS = _names("isfinite isinf isnan isneginf isposinf")

# They take only the shape and the dtype from their operand.
FACTORIES = _names("full_like new_full new_ones new_zeros ones_like zeros_like")
UNINITIALIZED = _names("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")

# Aliases whose schemas do not say so.
UNMARKED_VIEWS = _names("_unsafe_view unsafe_chunk unsafe_split unsafe_split_with_sizes")

CORRECTLY_ROUNDED = _names("add mul rsub sub")

# Elementwise, and within a few ulps. Any other elementwise op with no decomposition is too.
FUNCTIONS = _names(
    """
    acos acosh asin asinh atan atan2 atanh cos cosh div erf erfc exp exp2 expm1 gelu hypot log log10
    log1p log2 pow reciprocal rsqrt sigmoid sin sinh sqrt tan tanh
    """
)

# A GPU's instruction for these, or the usual formula, has an absolute error near a zero.
ABSOLUTE_ERROR = _names("cos digamma erf lgamma log log10 log2 sigmoid sin tanh")

# So have these, where they only spell out another op: softplus may take log(1 + exp(x)).
ABSOLUTE_ERROR_INSIDE = _names("expm1 log1p")

PRODUCTS_OF_ALL = _names("cumprod prod")

# Backward stable in norm only, so a small element may have the error of a large one.
FOURIER = _names("_fft_c2c _fft_c2r _fft_r2c")
NORMWISE = FOURIER | _names(
    """
    _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd cholesky cholesky_inverse
    cholesky_solve geqrf linalg_cholesky_ex linalg_eig linalg_householder_product linalg_inv_ex
    linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve
    linalg_matrix_exp linalg_pinv linalg_qr linalg_solve_triangular ormqr triangular_solve
    _cdist_backward _ctc_loss _ctc_loss_backward _pdist_backward _segment_reduce_backward
    grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward multi_margin_loss_backward
    multilabel_margin_loss_backward
    """
)

# They have decompositions, which would only be slower.
COMPARISONS = _names(
    """
    all any bucketize count_nonzero eq ge gt isin le logical_and logical_not logical_or logical_xor
    lt ne signbit
    """
)
