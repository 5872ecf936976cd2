"""Inputs and values as the text of a failure."""

import numpy as np

from tensorproof.conformance.contracts.common.cases import Arguments
from tensorproof.conformance.contracts.common.dtypes import Array, Shape, bits_of, is_float, name_of
from tensorproof.conformance.contracts.common.layouts import Operand

_SHOWN = 6


def signature(array: Array) -> str:
    return f"{name_of(array)}{list(array.shape)}"


def element(array: Array, position: Shape) -> str:
    """One value, with enough digits to tell it from its neighbours."""
    value = array[position]
    if not is_float(array):
        return str(value.item())
    return repr(float(value)) if array.itemsize == 8 else f"{float(value):.9g}"


def mismatch(got: Array, wanted: Array, position: Shape) -> tuple[str, str]:
    """Both values at `position`. Two NaNs read alike, so they come with their bits."""

    def with_bits(array: Array) -> str:
        return f"nan (bits 0x{int(bits_of(array)[position]):0{2 * array.itemsize}x})"

    texts = element(got, position), element(wanted, position)
    return (with_bits(got), with_bits(wanted)) if texts == ("nan", "nan") else texts


def operand(
    array: Array, shape: Shape = (), position: Shape | None = None, layout: str = "dense"
) -> str:
    head = signature(array) + ("" if layout == "dense" else f" {layout}")
    if position is not None:
        return f"{head}, there {element(np.broadcast_to(array, shape), position)}"
    first = np.asarray(array.flat[:_SHOWN])
    shown = [element(first, (n,)) for n in range(first.size)]
    return f"{head}: {', '.join(shown)}{', ...' * (array.size > _SHOWN)}".removesuffix(": ")


def bound(limit: float | None, ratio: float) -> str:
    """None is the bound of a result that must be exact."""
    if limit is None:
        return "exact"
    return f"{limit:.3g}" + f", exceeded {ratio:.3g} times" * bool(np.isfinite(ratio))


def inputs(
    arguments: Arguments, shape: Shape = (), position: Shape | None = None
) -> tuple[str, ...]:
    """A line for each argument: its value at `position` in the result, or its first few."""

    def text(value: object) -> str:
        if isinstance(value, list):
            return f"[{'; '.join(map(text, value))}]"
        if not isinstance(value, Operand):
            return repr(value)
        return operand(value.values, shape, position, value.layout)

    keywords = (f"{name}={text(value)}" for name, value in arguments.kwargs.items())
    return (*map(text, arguments.args), *keywords)
