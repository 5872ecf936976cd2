"""From a matrix of floats to 4- or 8-bit codes with a scale for each group."""

from collections.abc import Iterator

from tensorproof import kernels as tp
from tensorproof.kernels.parameter import Parameter, as_matrix
from tensorproof.kernels.quantized_matrix import Quantized, Weight, dequantized
from tensorproof.nn.embedding import Embedding
from tensorproof.nn.linear import Projection
from tensorproof.nn.module import Module
from tensorproof.nn.roles import Roles

BITS = (4, 8)
GROUPS = (32, 16)
SCALE_DTYPE = tp.float16
# The search passes over a run many times, so the run should stay in a core's cache.
RUN_ELEMENTS = 2**17
# The levels on which to try a group's peak. Past the last level it is clipped, and the rest gain.
PEAK_LEVELS = {
    4: tuple(8 + step / 5 for step in range(-6, 7)),
    8: (128.0, 127.0, 126.0, 125.0),
}


def group_for(width: int) -> int | None:
    """How many weights share a scale in a row of this width, or None if no size divides it."""
    return next((group for group in GROUPS if width % group == 0), None)


def _levels(groups: tp.Tensor, scales: tp.Tensor, bits: int) -> tp.Tensor:
    half = 1 << bits - 1
    return tp.clip(tp.round(groups / tp.where(scales == 0, 1, scales)), -half, half - 1)


def _best_scales(groups: tp.Tensor, importance: tp.Tensor | None, bits: int) -> tp.Tensor:
    """For each group, which lies along the first axis, the scale of least squared error."""
    high, low = tp.max(groups, 0), tp.min(groups, 0)
    # There is one more level below zero than above, and the sign of the scale gives it to the peak.
    peak = tp.where(high > -low, -high, -low)
    best, best_gain = peak / (1 << bits - 1), tp.zeros(peak.shape, peak.dtype, peak.device)
    for level in PEAK_LEVELS[bits]:
        levels = _levels(groups, peak / level, bits)
        weighted = levels if importance is None else levels * importance
        overlap, norm = tp.sum(weighted * groups, 0), tp.sum(weighted * levels, 0)
        # These levels fit best with this scale, which takes `gain` off the group's squared norm.
        scale = overlap / tp.where(norm == 0, 1, norm)
        gain = scale * overlap
        best, best_gain = tp.where(gain > best_gain, scale, best), tp.maximum(gain, best_gain)
    return best


def _quantize_run(run: tp.Tensor, importance: tp.Tensor | None, bits: int, group: int) -> Quantized:
    count, width = run.shape
    by_group = tp.reshape(tp.cast(run, tp.float32), (count, width // group, group))
    # With the place in the group as the first axis, every sum runs along whole vectors.
    groups = tp.contiguous(tp.permute(by_group, (2, 0, 1)))
    if importance is not None:
        by_place = tp.reshape(importance, (width // group, group)).T[:, None]
        importance = tp.contiguous(tp.broadcast_to(by_place, groups.shape))
    scales = tp.cast(_best_scales(groups, importance, bits), SCALE_DTYPE)
    levels = _levels(groups, tp.cast(scales, tp.float32), bits)
    codes = tp.cast(levels + (1 << bits - 1), tp.uint32)
    by_word = tp.reshape(codes, (group * bits // 32, 32 // bits, *scales.shape))
    words = by_word[:, 0]
    for place in range(1, 32 // bits):
        words = words | (by_word[:, place] << place * bits)
    return Quantized(tp.reshape(tp.permute(words, (1, 2, 0)), (count, -1)), scales, None, bits)


def quantized_runs(
    matrix: Weight, bits: int, importance: tp.Tensor | None = None, name: str = "the matrix"
) -> Iterator[Quantized]:
    """The codes of a matrix [out, in], or of a stack's one below the other, a few rows at a time.

    `importance` [in] weighs the squared error of each column: the mean square of its input.
    """
    if not isinstance(matrix, Quantized):
        matrix = tp.reshape(matrix, as_matrix(matrix.shape))
    count, width = matrix.shape
    group = group_for(width)
    if bits not in BITS or group is None:
        raise ValueError(
            f"cannot quantize {name} to {bits} bits: that needs 4 or 8 bits, and rows of a "
            f"multiple of {GROUPS[-1]} weights, where it has {width}"
        )
    step = max(1, RUN_ELEMENTS // width)
    for start in range(0, count, step):
        run = dequantized(matrix[start : start + step])
        quantized = _quantize_run(run, importance, bits, group)
        if not (tp.all(tp.isfinite(run)) and tp.all(tp.isfinite(quantized.tensors["scales"]))):
            raise ValueError(
                f"cannot quantize {name}: it holds {tp.max(tp.abs(run)).item():g}, "
                f"which {bits}-bit codes with {SCALE_DTYPE} scales cannot reach"
            )
        yield quantized


def quantized(
    matrix: tp.Tensor, bits: int, importance: tp.Tensor | None = None, name: str = "the matrix"
) -> Quantized:
    runs = list(quantized_runs(matrix, bits, importance, name))
    codes, scales = (
        tp.concat([r.codes for r in runs]),
        tp.concat([r.tensors["scales"] for r in runs]),
    )
    return Quantized(codes, scales, None, bits)


def bits_by_matrix(roles: Roles, bits: int) -> dict[Parameter, int]:
    """The matrices to quantize. Of the tables, only those with a row for each token are large."""
    vocab_size = roles.tokens and roles.tokens.num_embeddings
    layers: list[Projection | Embedding] = [
        table for table in roles.tables if table.num_embeddings == vocab_size
    ]
    # A router is small, and an error in it sends a token to another expert.
    routers = roles.routers
    layers += [layer for layer in roles.linears.values() if layer not in routers]
    layers += roles.stacks.values()
    # At 4 bits, the head alone can multiply the perplexity by twenty.
    return {
        layer.weight: 8 if layer.weight is roles.output_weight else bits
        for layer in layers
        if group_for(layer.weight.shape[-1])
    }


def quantize(module: Module, bits: int = 8) -> None:
    """Store the linear layers' weights and the tokens' table in 4 or 8 bits, and freeze them.

    The matrix that gives the logits keeps 8. The experts' routers stay in floats, and so does a
    matrix whose rows are no multiple of 16.
    """
    if bits not in BITS:
        raise ValueError(f"quantize: `bits` is 4 or 8, got {bits!r}")
    if not (chosen := bits_by_matrix(Roles.of(module), bits)):
        raise ValueError(f"quantize: no layer has rows of a multiple of {GROUPS[-1]} weights")
    names = {parameter: name for name, parameter in module.named_parameters()}
    codes = {p: quantized(p.value, own, name=names[p]) for p, own in chosen.items()}
    for parameter, weight in codes.items():
        parameter._hold(weight, dtype=parameter.dtype)
