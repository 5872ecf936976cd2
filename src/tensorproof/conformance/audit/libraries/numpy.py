"""NumPy, with ml_dtypes for bfloat16. CuPy spells the same calls."""

from contextlib import AbstractContextManager

import numpy as np

from tensorproof.conformance.audit import conventions
from tensorproof.conformance.audit.adapter import (
    ARITHMETIC,
    ASCENDING_ONLY,
    BITWISE,
    COMPARISONS,
    FUNCTIONS,
    LOGIC,
    NO_OUT_DTYPE,
    SIMPLE,
    Adapter,
    Name,
    Spelling,
    along,
    as_given,
    binary,
    keywords,
    like_calls,
    one_axis,
    span,
    unary,
    unspelled,
)
from tensorproof.conformance.audit.causes import Cause
from tensorproof.conformance.contracts.common.dtypes import Array
from tensorproof.conformance.matrix.arrays import Arrays


class _NumPy(Arrays):
    name = module_name = "numpy"

    def load(self, array: Array) -> Array:
        return array.copy()

    def read(self, tensor: object) -> Array:
        if not isinstance(tensor, np.generic):
            self._require(tensor)
        return np.asarray(tensor)

    def active(self) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")


def dtype_in(np: str, dtype: str) -> str:
    return {"bfloat16": "ml_dtypes.bfloat16", "bool": f"{np}.bool_"}.get(dtype, f"{np}.{dtype}")


def shared_calls(np: str, dtype: Spelling) -> dict[str, Spelling]:
    """The calls that NumPy, CuPy, JAX and MLX spell alike, in the module called `np`."""
    named = dtype

    def reduction(name: str) -> Spelling:
        return lambda x, axis=None, keepdims=False, correction=None: (
            f"{np}.{name}({x}{keywords(axis=axis, keepdims=keepdims, ddof=correction)})"
        )

    def position(name: str) -> Spelling:
        return lambda x, axis=None, keepdims=False: reduction(name)(x, one_axis(axis), keepdims)

    return {
        "zeros": lambda shape, dtype: f"{np}.zeros({shape}, {named(dtype)})",
        "ones": lambda shape, dtype: f"{np}.ones({shape}, {named(dtype)})",
        "full": lambda shape, value, dtype: f"{np}.full({shape}, {value!r}, {named(dtype)})",
        "arange": lambda start, stop=None, step=1, *, dtype: (
            f"{np}.arange({start}{'' if stop is None else f', {stop}, {step}'}, "
            f"dtype={named(dtype)})"
        ),
        **like_calls(np, named),
        "eye": lambda rows, columns=None, k=0, *, dtype: (
            f"{np}.eye({rows}, {columns}, {k}, dtype={named(dtype)})"
        ),
        "linspace": lambda start, stop, num, *, dtype, endpoint=True: (
            f"{np}.linspace({start}, {stop}, {num}, endpoint={endpoint}, dtype={named(dtype)})"
        ),
        **as_given(np, "moveaxis", "swapaxes", "flip", "stack", "roll", "repeat", "tile", "pad"),
        **as_given(np, "tril", "triu", "take", "einsum"),
        "split": lambda x, sections, axis=0: f"tuple({np}.split({x!r}, {sections}, axis={axis}))",
        "unstack": lambda x, axis=0: f"tuple({np}.unstack({x!r}, axis={axis}))",
        "bitcast": lambda x, dtype: f"{x}.view({named(dtype)})",
        "reshape": lambda x, shape: f"{x}.reshape({shape})",
        "permute": lambda x, axes: f"{x}.transpose({axes})",
        "slice": lambda x, start=None, stop=None, step=None, axis=0: (
            f"{x}[{along(x, axis, span(start, stop, step))}]"
        ),
        "broadcast_to": lambda x, shape: f"{np}.broadcast_to({x}, {shape})",
        "squeeze": lambda x, axis=None: f"{np}.squeeze({x}{keywords(axis=axis)})",
        "expand_dims": lambda x, axis: f"{np}.expand_dims({x}, {axis})",
        "concat": lambda xs, axis=0: f"{np}.concatenate({xs}, axis={axis})",
        "index_select": lambda x, index, axis=0: f"{np}.take({x}, {index}, axis={axis})",
        "take_along_axis": lambda x, index, axis=-1: (
            f"{np}.take_along_axis({x}, {index}, axis={axis})"
        ),
        "cast": lambda x, dtype: f"{x!r}.astype({named(dtype)})",
        **binary(
            np, *ARITHMETIC, *COMPARISONS, *LOGIC, *BITWISE, "maximum", "minimum", "logaddexp"
        ),
        **binary(
            np, pow="power", bitwise_left_shift="left_shift", bitwise_right_shift="right_shift"
        ),
        **unary(np, *FUNCTIONS, *SIMPLE),
        "clip": lambda x, min=None, max=None: f"{np}.clip({x!r}, {min!r}, {max!r})",
        "where": lambda condition, a, b: f"{np}.where({condition}, {a!r}, {b!r})",
        **{op: reduction(op) for op in ("sum", "prod", "mean", "var", "std", "max", "min")},
        **{op: reduction(op) for op in ("any", "all")},
        **{op: position(op) for op in ("argmax", "argmin")},
        "cumsum": lambda x, axis=-1: f"{np}.cumsum({x}, axis={axis})",
        "matmul": lambda a, b, out_dtype=None: (
            unspelled(NO_OUT_DTYPE) if out_dtype else f"{a} @ {b}"
        ),
    }


def sorts(np: str, **options: str) -> dict[str, Spelling]:
    def sort(name: str) -> Spelling:
        return lambda x, axis=-1, descending=False: (
            unspelled(ASCENDING_ONLY)
            if descending
            else f"{np}.{name}({x}{keywords(axis=axis, **options)})"
        )

    return {op: sort(op) for op in ("sort", "argsort")}


def slice_update(copy: str) -> Spelling:
    def spelling(x: Name, values: Name, at: Name | int, axis: int = 0) -> str:
        start = f"{at}.item()" if isinstance(at, Name) else at
        part = along(x, axis, f"start : start + {values.shape[axis]}")
        return f"start = {start}\ny = {x}.{copy}()\ny[{part}] = {values}\ny"

    return spelling


def numpy_calls(np: str) -> dict[str, Spelling]:
    """NumPy's spelling of each op that it has, for a library that is imported as `np`."""
    return {
        **shared_calls(np, lambda dtype: dtype_in(np, dtype)),
        **sorts(np, kind="stable"),
        **unary(np, bitwise_invert="invert"),
        # `ascontiguousarray` documents that it gives a scalar one axis.
        "contiguous": lambda x: f"{np}.asarray({x}, order='C')",
        "slice_update": slice_update("copy"),
        "index_add": lambda x, index, values, axis=0: (
            f"y = {x}.copy()\n{np}.add.at(y, {np}.s_[{along(x, axis, index)}], {values})\ny"
        ),
    }


NETWORK_OPS = (
    "relu",
    "silu",
    "gelu",
    "softplus",
    "topk",
    "one_hot",
    "cross_entropy",
    "rms_norm",
    "layer_norm",
    "rope",
    "attention",
)
"""Those that neither NumPy nor CuPy has."""

_NO_NEGATIVE_POWERS = Cause(
    "differs",
    "negative powers of integers are refused",
    "NumPy documents a ValueError. The contract truncates the fraction.",
)

ADAPTER = Adapter(
    _NumPy,
    "NumPy",
    imports={"ml_dtypes": "import ml_dtypes", "np": "import numpy as np"},
    array=lambda values, dtype: f"np.array({values}, {dtype_in('np', dtype)})",
    calls=numpy_calls("np"),
    lacks=(*NETWORK_OPS, "rsqrt", "erf", "sigmoid", "logsumexp", "softmax", "log_softmax"),
    refusals={"negative integer powers": _NO_NEGATIVE_POWERS},
    conventions=conventions.COMMON,
)
