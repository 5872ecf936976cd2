"""CUDA's math library, which Triton's interpreter lacks. Each is taken in float64."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]


def _of_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Array], Array]:
    return lambda x: function(torch.from_numpy(x)).numpy()


def _round(x: Array) -> Array:
    """Ties go away from zero."""
    return np.where(np.abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


_AS_IN_NUMPY = (
    "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt hypot fabs floor "
    "ceil trunc rint fmod copysign signbit isnan isinf"
)
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    **{
        name: _of_torch(getattr(torch.special, name)) for name in ("erf", "erfc", "erfcx", "erfinv")
    },
    "normcdf": _of_torch(torch.special.ndtr),
    "normcdfinv": _of_torch(torch.special.ndtri),
    "lgamma": _of_torch(torch.lgamma),
    "abs": np.abs,
    "pow": np.power,
    "powi": np.power,
    "exp10": lambda x: 10.0**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda x, y, z: x * y + z,
    "ldexp": lambda x, power: x * np.exp2(power),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "round": _round,
    "llround": _round,
    "nearbyint": np.rint,
    "llrint": np.rint,
    "finite": np.isfinite,
    "isfinite": np.isfinite,
    "fdivide": np.divide,
    "fadd_rn": np.add,
    "fsub_rn": np.subtract,
    "fmul_rn": np.multiply,
    "fdiv_rn": np.divide,
    "frcp_rn": np.reciprocal,
    "fsqrt_rn": np.sqrt,
    "frsqrt_rn": lambda x: 1 / np.sqrt(x),
}


def evaluate(symbol: str, operands: Sequence[Array]) -> Array:
    """`symbol` is such as "__nv_tanh", "__nv_tanhf", "__nv_isnand" or "__nv_fast_expf"."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    function = _FUNCTIONS.get(name) or (_FUNCTIONS.get(name[:-1]) if name[-1] in "fd" else None)
    if function is None:
        raise NotImplementedError(f"libdevice's {symbol} needs a GPU")
    return function(*(operand.astype(np.float64) for operand in operands))
