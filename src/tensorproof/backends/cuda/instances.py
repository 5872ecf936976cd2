"""The names of kernel instances, and which one computes each elementwise op.

Ops that do the same to the bits share an instance, which keeps the time to compile down.
"""

from typing import TypeAlias

from tensorproof.kernels import dtypes
from tensorproof.kernels.dtypes import ALL, BOOL, FLOATS, INTEGERS, NUMERIC, DType, bool_

Instance: TypeAlias = tuple[str, *tuple[DType | str | int, ...]]
"""A kernel's name, and its template arguments. Those that are text are names inside `tp`."""

_PREDICATES = "equal not_equal less less_equal greater greater_equal isnan isfinite"
_SERVED = {
    ALL: f"maximum minimum clip where {_PREDICATES}",
    NUMERIC: "add subtract multiply floor_divide remainder pow negative abs round relu",
    FLOATS: "divide exp log log1p sqrt rsqrt sin cos tanh erf sigmoid silu gelu gelu_tanh "
    "silu_backward gelu_backward gelu_tanh_backward",
    BOOL: "logical_and logical_or logical_xor logical_not",
    BOOL + INTEGERS: "bitwise_and bitwise_or bitwise_xor bitwise_invert",
    INTEGERS: "bitwise_left_shift bitwise_right_shift",
}
ELEMENTWISE = {op: served for served, ops in _SERVED.items() for op in ops.split()}

MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
"""These run their mirror image, on their operands in reverse."""

_UNARY = """
    negative abs round relu isnan isfinite logical_not bitwise_invert
    exp log log1p sqrt rsqrt sin cos tanh erf sigmoid silu gelu gelu_tanh
"""
_BLIND_TO_SIGN = """
    add subtract multiply negative equal not_equal isnan isfinite
    bitwise_and bitwise_or bitwise_xor bitwise_invert bitwise_left_shift
"""


def expression(instance: Instance) -> str:
    def spelled(argument: DType | str | int) -> str:
        if isinstance(argument, int):
            return str(argument).lower()
        return "bool" if argument is bool_ else f"tp::{argument}"

    return f"tp::{instance[0]}<{', '.join(map(spelled, instance[1:]))}>"


def bits_of(dtype: DType) -> DType:
    """The unsigned integer of the same size."""
    return dtypes.as_dtype(f"uint{8 * dtype.itemsize}")


def as_number(dtype: DType) -> DType:
    """A bool is the byte 0 or 1."""
    return dtypes.uint8 if dtype is bool_ else dtype


def ignoring_sign(dtype: DType) -> DType:
    return dtype if dtype.is_float else bits_of(dtype)


def item_of(dtype: DType) -> str:
    """What elements of `dtype` are sorted as."""
    return f"Item<tp::uint{64 if dtype.itemsize == 8 else 32}>"


def cast_instance(source: DType, target: DType) -> Instance:
    between_integers = not source.is_float and target.is_integer
    if source is target or (between_integers and source.itemsize >= target.itemsize):
        source, target = bits_of(source), bits_of(target)
    elif between_integers:
        target = bits_of(target)
    return "unary", "op::cast", target, as_number(source)


def elementwise_instance(op: str, dtype: DType) -> Instance:
    if op == "where":
        return "ternary", "op::where", bits_of(dtype), bool_
    if (op == "round" and dtype.is_integer) or (op in ("abs", "relu") and dtype in dtypes.UNSIGNED):
        return cast_instance(dtype, dtype)
    if dtype is bool_ and op in ("logical_not", "bitwise_invert"):
        return "unary", "op::logical_not", bool_, dtypes.uint8
    op = MIRRORED.get(op, op).replace("logical", "bitwise")
    kernel = "ternary" if op == "clip" else "unary" if op in _UNARY.split() else "binary"
    operand = ignoring_sign(dtype) if op in _BLIND_TO_SIGN.split() else as_number(dtype)
    return kernel, f"op::{op}", bool_ if op in _PREDICATES.split() else operand, operand
