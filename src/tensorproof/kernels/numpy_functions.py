"""NumPy's functions on tensors, such as `np.sum(x)`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorproof.kernels.operators import Operators

_READ_NO_VALUES = {"shape", "ndim", "size", "result_type", "can_cast", "iscomplexobj", "isrealobj"}
_ACCUMULATE = {"sum", "prod", "mean", "var", "std", "cumsum", "cumprod"}
_ACCUMULATE |= {"cumulative_sum", "cumulative_prod"}


def call_on_copies(
    function: Callable[..., Any], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> object:
    """The copies are locked meanwhile, or a write to one would be lost."""
    plain = getattr(function, "__wrapped__", function)
    if function.__name__ in _READ_NO_VALUES:
        return plain(*args, **kwargs)
    copies = _nested(_locked_copy, args)
    keywords = {name: _nested(_locked_copy, value) for name, value in kwargs.items()}
    if function.__name__.removeprefix("nan") in _ACCUMULATE and _is_left_narrow(args, kwargs):
        # NumPy would keep the total in 16 bits, where it stops growing at 256 or 2048 terms.
        narrow, *axis = copies
        return plain(narrow.astype(np.float64), *axis, **keywords).astype(narrow.dtype)
    return _nested(_unlocked, plain(*copies, **keywords))


def _is_left_narrow(args: tuple[object, ...], kwargs: Mapping[str, object]) -> bool:
    """Whether NumPy is given a 16-bit float tensor, and no `dtype` or `out` to compute in."""
    if len(args) not in (1, 2) or any(kwargs.get(name) is not None for name in ("dtype", "out")):
        return False
    x = args[0]
    return isinstance(x, Operators) and x.dtype.is_float and x.dtype.itemsize == 2


def _nested(change: Callable[[Any], object], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_nested(change, part) for part in value)
    return change(value)


def _locked_copy(value: object) -> object:
    if not isinstance(value, Operators):
        return value
    array = np.asarray(value)
    array.flags.writeable = False
    return array


def _unlocked(value: object) -> object:
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value
