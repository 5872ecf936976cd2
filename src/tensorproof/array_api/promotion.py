"""The dtype in which operands meet.

Within a kind the rules are the standard's. Between kinds it has none, and there we do as PyTorch
and JAX do: bool gives way to an integer, and both to a float, which keeps its width.
"""

import math
from collections.abc import Sequence
from functools import cache

from tensorproof import kernels as tp
from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.constants import as_scalar, constant, default_dtype
from tensorproof.kernels.convert import Scalar
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.operators import Operators
from tensorproof.kernels.tensor import Tensor


def kind_rank(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


@cache
def common_dtype(among: frozenset[DType], numbers: frozenset[DType] = frozenset()) -> DType:
    """Of arrays of the dtypes `among`, beside Python numbers whose own defaults are `numbers`."""
    rank = max(map(kind_rank, among | numbers))
    rivals = [dtype for dtype in among if kind_rank(dtype) == rank]
    rivals = rivals or [dtype for dtype in numbers if kind_rank(dtype) == rank]
    if len(rivals) == 1:
        return rivals[0]
    widest = max(rivals, key=lambda dtype: dtype.itemsize)
    if rank == 2:
        return widest if widest.itemsize > 2 else dtypes.float32
    if all(dtype in dtypes.UNSIGNED for dtype in rivals):
        return widest
    if dtypes.uint64 in rivals:
        signed = min(dtype.name for dtype in rivals if dtype in dtypes.SIGNED)
        raise TypeError(f"no dtype holds both uint64 and {signed}; convert one with astype")
    size = max(dtype.itemsize * (1 + (dtype in dtypes.UNSIGNED)) for dtype in rivals)
    return dtypes.as_dtype(f"int{8 * size}")


def plain(user: str, x: object, name: str = "x") -> Tensor:
    """The plain tensor that an array or a variable holds."""
    if not isinstance(x, Operators):
        raise TypeError(f"{user}: {rules.not_a_tensor(x, name)}")
    return x._read()


def converted(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else tp.cast(x, dtype)


def floating(user: str, x: object) -> Tensor:
    """`x` if it is a float, and otherwise its values in the default float dtype."""
    tensor = plain(user, x)
    return tensor if tensor.dtype.is_float else tp.cast(tensor, dtypes.float32)


def number_as(value: Scalar, dtype: DType, device: str) -> Tensor:
    """A float that is too large becomes inf, as a result would. An integer must fit."""
    try:
        return constant(value, dtype, device)
    except TypeError:
        if not dtype.is_float:
            raise TypeError(f"{value!r} does not fit {dtype}; choose another dtype") from None
        return constant(math.inf if value > 0 else -math.inf, dtype, device)


def promoted(user: str, operands: Sequence[object], *, to_float: bool = False) -> list[Tensor]:
    """Arrays and Python numbers as plain tensors of one dtype."""
    tensors = [x for x in operands if isinstance(x, Operators)]
    numbers = {dtypes.float32} if to_float else set()
    with rules.errors_of(user):
        for place, x in enumerate(operands):
            if not isinstance(x, Operators):
                if (number := as_scalar(x)) is None or not tensors:
                    raise rules.not_a_tensor(x, f"x{place + 1}")
                numbers.add(default_dtype(number))
        if not tensors:
            raise ValueError("needs at least one array")
        dtype = common_dtype(frozenset(x.dtype for x in tensors), frozenset(numbers))
        return [
            converted(x._read(), dtype)
            if isinstance(x, Operators)
            else number_as(rules.as_number(x, "x"), dtype, tensors[0].device)
            for x in operands
        ]
