"""A sample of each result of a run, by which to find where two sound runs part."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from traceback import walk_stack
from typing import Literal
from zlib import crc32

import numpy as np

from tensorproof.conformance.comparison.distances import distance
from tensorproof.conformance.comparison.places import Source, source_of
from tensorproof.conformance.contracts.common.dtypes import Array, is_float
from tensorproof.conformance.matrix.actual import read
from tensorproof.conformance.matrix.actual_references import contract_name
from tensorproof.kernels.dispatch import Call
from tensorproof.kernels.layers import current_layers
from tensorproof.kernels.tensor import Tensor

_SAMPLED = 256
_MOST_STEPS = 50_000


@dataclass(frozen=True)
class Parting:
    """The first op at which two runs differ by more than rounding."""

    op: str
    layers: tuple[str, ...]
    source: Source | None
    cause: Literal["conditioning", "suspect", "tie", "data", "path"]
    """Its floats part, or its integers or bools do, either perhaps after a suspect op has run; it
    got other data from outside; or the other run did not call it."""


@dataclass
class _Step:
    op: str
    shapes: tuple[tuple[int, ...], ...]
    layers: tuple[str, ...]
    source: Source | None
    data: Mapping[int, Array]
    """Of the operands that no op of this run made."""
    results: Sequence[Array] = ()


def _sample(x: Tensor) -> Array:
    """Some floats. Any one integer may matter, so of those it is a checksum."""
    values = read(x)
    if not is_float(values):
        return np.asarray(crc32(values.tobytes()))
    if values.size <= _SAMPLED:
        return values.flatten()
    return values.flat[np.linspace(0, values.size - 1, _SAMPLED).astype(np.int64)]


class Trail:
    """The ops that the function itself calls. Those in bodies differ from device to device."""

    def __init__(self) -> None:
        self.length = 0
        self.dtypes: set[str] = set()
        self._steps: list[_Step] = []

    def begin(self, call: Call, data: Mapping[int, Tensor]) -> None:
        self.length += 1
        if self.length <= _MOST_STEPS:
            frames = walk_stack(sys._getframe())
            source = source_of(Source(f.f_code.co_filename, n, f.f_code.co_name) for f, n in frames)
            shapes = tuple(spec.shape for spec in call.outputs)
            samples = {position: _sample(x) for position, x in data.items()}
            self._steps.append(_Step(call.op, shapes, current_layers(), source, samples))

    def end(self, results: Sequence[Tensor]) -> None:
        self.dtypes.update(x.dtype.name for x in results)
        if self.length <= _MOST_STEPS:
            self._steps[-1].results = list(map(_sample, results))

    def parting_from(self, other: "Trail", tolerance: float, suspect_at: float) -> Parting | None:
        """`suspect_at` counts the steps up to the first with a suspect op, and is inf without."""

        def part(a: Array, b: Array) -> bool:
            if a.shape != b.shape or not is_float(a):
                return not np.array_equal(a, b)
            return distance(a, b)[2] > tolerance

        for count, (ours, theirs) in enumerate(zip(self._steps, other._steps, strict=False), 1):
            place = contract_name(ours.op), ours.layers, ours.source
            if (ours.op, ours.shapes) != (theirs.op, theirs.shapes):
                return Parting(*place, "path")
            if any(part(x, theirs.data[n]) for n, x in ours.data.items() if n in theirs.data):
                return Parting(*place, "data")
            for a, b in zip(ours.results, theirs.results, strict=False):
                if part(a, b):
                    if count >= suspect_at:
                        return Parting(*place, "suspect")
                    return Parting(*place, "conditioning" if is_float(a) else "tie")
        return None
