"""Converting between dtypes, and asking about them."""

from tensorproof import kernels as tp
from tensorproof.array_api.array import Array
from tensorproof.array_api.promotion import common_dtype, kind_rank, plain
from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.constants import as_scalar, default_dtype
from tensorproof.kernels.convert import Scalar
from tensorproof.kernels.dtypes import DType, DTypeLike
from tensorproof.kernels.operators import Operators
from tensorproof.kernels.tensor import Tensor

Kind = DType | str | tuple[DType | str, ...]

_KINDS: dict[str, tuple[DType, ...]] = {
    "bool": dtypes.BOOL,
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGERS,
    "real floating": dtypes.FLOATS,
    "complex floating": (),
    "numeric": dtypes.NUMERIC,
}


def astype(
    x: Tensor, dtype: DTypeLike, /, *, copy: bool = True, device: str | None = None
) -> Array:
    """`x` converted as by `tp.cast`. With `copy=False` it is `x` itself if nothing changes."""
    tensor = plain("astype", x)
    with rules.errors_of("astype"):
        dtype = dtypes.as_dtype(dtype)
    moved = tensor if device is None else tensor.to(device)
    if moved is not tensor or dtype is not tensor.dtype:
        return Array(tp.cast(moved, dtype))
    if copy:
        return Array(tp.asarray(tensor))
    return x if isinstance(x, Array) else Array(tensor)


def _dtype_of(value: object) -> DType:
    return value.dtype if isinstance(value, Operators) else dtypes.as_dtype(value)


def can_cast(from_: DTypeLike | Tensor, to: DTypeLike, /) -> bool:
    """Whether `to` is of the same kind, and holds every value of `from_`."""
    with rules.errors_of("can_cast"):
        source, target = _dtype_of(from_), dtypes.as_dtype(to)
    try:
        is_promoted = common_dtype(frozenset((source, target))) is target
    except TypeError:
        return False
    return is_promoted and kind_rank(source) == kind_rank(target)


def isdtype(dtype: DType, kind: Kind) -> bool:
    """Whether `dtype` is of a kind such as "integral", or is the given dtype, or either of some."""
    with rules.errors_of("isdtype"):
        allowed: list[DType] = []
        for each in kind if isinstance(kind, tuple) else (kind,):
            if isinstance(each, str) and each not in _KINDS:
                raise ValueError(f"`kind` is a dtype or one of {', '.join(_KINDS)}; got {each!r}")
            allowed += _KINDS[each] if isinstance(each, str) else [dtypes.as_dtype(each)]
        return dtypes.as_dtype(dtype) in allowed


def result_type(*arrays_and_dtypes: Tensor | DTypeLike | Scalar) -> DType:
    """The dtype in which these arrays, dtypes and Python numbers meet."""
    among, numbers = set(), set()
    with rules.errors_of("result_type"):
        for value in arrays_and_dtypes:
            if (number := as_scalar(value)) is None:
                among.add(_dtype_of(value))
            else:
                numbers.add(default_dtype(number))
        if not among:
            raise ValueError("needs at least one array or dtype")
        return common_dtype(frozenset(among), frozenset(numbers))
