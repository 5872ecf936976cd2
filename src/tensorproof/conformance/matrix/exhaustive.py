"""Every input of the functions and casts of 16 bits, and every pair of 8-bit operands."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import Cases, Cell, Input, case
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    NUMPY,
    Array,
    bit_width,
    bits_of,
    wide,
)

CHECK = "exhaustive"
_PATTERNS = 2**16


def cells(op: str, check: str) -> Iterator[Cell]:
    if CONTRACTS[op].pointwise:
        own = (c._replace(check=check) for c in CONTRACTS[op].cells() if c.check == "values")
        yield from (cell for cell in own if any(cases(cell)))


def cases(cell: Cell) -> Cases:
    dtype, target, bits = cell.dtype, cell.to_dtype, bit_width(cell.dtype)
    if bits == 16 and (target or _arity(cell.op) == 1):
        x = _listed(dtype, _PATTERNS, lambda: _patterns().view(NUMPY[dtype]))
        yield case("every-input", x, *([target] if target else []))
        if cell.op == "gelu":
            yield case("every-input-tanh", x, approximate=True)
    elif target in FLOATS and bit_width(target) == 16 and dtype in FLOATS:
        count = 6 * int(bits_of(np.array(np.inf, NUMPY[target])))
        yield case("every-tie", _listed(dtype, count, lambda: _ties(target, dtype)), target)
    elif bits == 8 and dtype != "bool" and not target and _arity(cell.op) == 2:
        low = _listed(dtype, _PATTERNS, lambda: _patterns().astype(dtype))
        high = _listed(dtype, _PATTERNS, lambda: (_patterns() >> 8).astype(dtype))
        yield case("every-pair", high, low)


@cache
def _arity(op: str) -> int:
    """The number of operands of an op that works element by element."""
    contract = CONTRACTS[op]
    return len(next(iter(contract.cases(next(contract.cells())))).inputs.args)


def _listed(dtype: str, count: int, make: Callable[[], Array]) -> Input:
    return Input(dtype, (count,), lambda rng, shape, dtype: make())


def _patterns() -> Array:
    return np.arange(_PATTERNS, dtype=np.uint16)


def _ties(target: str, source: str) -> Array:
    """Each midpoint between neighbours in `target`, and the `source` value on each side of it."""
    steps = wide(_patterns()[: bits_of(np.array(np.inf, NUMPY[target]))].view(NUMPY[target]))
    above = np.append(steps[1:], 2.0 ** (FORMATS[target].max_exponent + 1))
    middles: Array = ((steps + above) / 2).astype(source)
    near = np.concatenate([np.nextafter(middles, 0), middles, np.nextafter(middles, np.inf)])
    return np.concatenate([near, -near])
