"""From samples of a reference's rounding errors to a bound for each element."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tensorproof.conformance.verification.bounds.lanes import Inputs, Lanes, Seen
from tensorproof.conformance.verification.bounds.mode import following
from tensorproof.conformance.verification.bounds.noise import Allowance, Noise, significant_bits
from tensorproof.conformance.verification.bounds.shadows import NoBound, is_real_valued, laid_out

# It runs the reference within the context that it is given, and names the results.
Program = Callable[[AbstractContextManager[None]], Mapping[str, Tensor]]

DEVIATIONS = 8
# For each number of samples, the most by which further ones could still raise a bound.
_ROOM = {2: math.inf, 4: 64.0, 8: 8.0, 16: 3.0, 32: 1.5, 64: 1.0}
_MOST_LANES = 8
_FEW_CANDIDATES = 4
_TIE_ROUND, _TIE_SAMPLES = 8, 48
# Without a decision, only a steep function hides an error from the samples, and seldom.
_RARE = 0.01
# The lanes of one run hold at most about this many float64 values, 2 GiB.
_MOST_VALUES = 1 << 28
# A kernel may flush subnormals to zero, and later steps may scale that error up.
_FLUSHED = 2.0**-110
_UNDERFLOW = {torch.float64: 0.0, torch.float16: 2.0**-23}
_EXPONENT = 0x7FF << 52


@dataclass
class Sampler:
    """What the bounds of one reference have in common."""

    noise: Noise
    inputs: Inputs
    seen: Seen = field(default_factory=Seen)
    # The most values that a lane has held at once, or None before the first run.
    footprint: int | None = None
    # How many samples earlier inputs have needed, up to those of one run.
    usual_samples: dict[Allowance, int] = field(default_factory=dict)

    def effective(self, allowance: Allowance) -> Allowance:
        """`allowance`, without what the reference gives no occasion for."""
        return Allowance(
            allowance.operands and self.seen.narrow_values,
            allowance.results and self.seen.narrow_values,
            allowance.tf32 and self.seen.wide_products,
            allowance.narrow_accumulators,
        )


class Bounds:
    """The exact results of a reference on one input, and how far a kernel may be from each.

    A bound starts from few samples, and `refine` takes more for as long as they could matter. It
    only ever grows, so an element that has passed stays passed.
    """

    def __init__(self, program: Program, allowance: Allowance, sampler: Sampler) -> None:
        self._program, self._allowance, self._sampler = program, allowance, sampler
        self.wanted: dict[str, Tensor] = {}
        self.work = 0
        self._squares: dict[str, Tensor] = {}
        self._spread: dict[str, Tensor] = {}
        self._ties: dict[str, Tensor] = {}
        self._indices: dict[str, list[Tensor]] = {}
        self._samples = self._tie_samples = 0
        self._sample_up_to(sampler.usual_samples.get(allowance, min(_ROOM)))

    def of(self, name: str, dtype: torch.dtype) -> Tensor:
        """The bound for a result that is stored as `dtype`. It is inf where anything may come."""
        wanted, ties = self.wanted[name], self._ties.get(name)
        if name not in self._spread:
            return torch.zeros_like(wanted, dtype=torch.float64) if ties is None else 2 * ties
        bound = self._spread[name] if ties is None else self._spread[name] + 2 * ties
        info = torch.finfo(dtype)
        largest = (wanted.abs().nan_to_num_(0, 0, 0) + bound).clamp_(min=info.smallest_normal)
        binade = largest.view(torch.int64).bitwise_and_(_EXPONENT).view(torch.float64)
        bound = binade.mul_(2.0 ** -significant_bits(dtype)).add_(bound)
        return bound.add_(_UNDERFLOW.get(dtype.to_real(), _FLUSHED))

    def is_no_candidate(self, name: str, got: Tensor) -> Tensor | None:
        """Where an index is none of the few that tie. Among many, the samples may miss it."""
        if name not in self._indices:
            return None
        seen = torch.stack([self.wanted[name], *self._indices[name]])
        distinct = 1 + (seen.sort(0).values.diff(dim=0) != 0).sum(0)
        return (seen != got).all(0) & (distinct <= _FEW_CANDIDATES)

    def has_open_shape(self) -> bool:
        """Whether a tie can change the shape of a result."""
        while self._sampler.seen.decisions and self._tie_samples < _TIE_SAMPLES:
            if not self._sample_ties():
                return True
        return False

    def refine(self, worst_ratio: float, wrong_share: float) -> bool:
        """Take more samples, if they might bring errors of that size within their bounds."""
        is_near = worst_ratio <= _ROOM[self._samples]
        if self._sampler.seen.decisions:
            most_ties = 2 * _TIE_ROUND if wrong_share > 0.5 else _TIE_SAMPLES
        else:
            most_ties = _TIE_SAMPLES if wrong_share < _RARE else 0
        may_be_tie = self._tie_samples < most_ties and self._samples >= _MOST_LANES
        if is_near and (not may_be_tie or self._samples <= self._tie_samples + _TIE_ROUND):
            self._sample_up_to(2 * self._samples)
            self._sampler.usual_samples[self._allowance] = min(self._samples, _MOST_LANES)
        elif may_be_tie:
            for _ in range(_TIE_ROUND):
                self._sample_ties()
        elif self._samples < _MOST_LANES and most_ties:
            self._sample_up_to(_MOST_LANES)
        else:
            return False
        return True

    def _run(self, samples: int | None) -> dict[str, list[Tensor]]:
        sampler = self._sampler
        lanes = Lanes(self._allowance, sampler.noise, samples, sampler.inputs)
        lanes.seen, lanes.slope = sampler.seen, {1: 1, 2: -1}.get(self._tie_samples, 0)
        try:
            results = self._program(following(lanes))
            values = {name: _lanes_of(result, lanes) for name, result in results.items()}
        finally:
            lanes.shadows.clear()
        sampler.footprint, self.work = lanes.shadows.peak, lanes.shadows.total
        return values

    def _sample_up_to(self, total: int) -> None:
        while self._samples < total:
            footprint = self._sampler.footprint
            fitting = 1 if footprint is None else _MOST_VALUES // max(footprint, 1) - 1
            count = max(1, min(total - self._samples, fitting, _MOST_LANES))
            for name, (exact, *samples) in self._run(count).items():
                first = self.wanted.setdefault(name, exact)
                if first.shape != exact.shape:
                    raise NoBound("the reference's results change shape from one run to the next")
                if is_real_valued(exact):
                    zeros = torch.zeros(exact.shape, dtype=torch.float64, device=exact.device)
                    squares = self._squares.setdefault(name, zeros)
                    for sample in samples:
                        distance = _distance(sample, exact)
                        squares.addcmul_(distance, distance)
            self._samples += count
        for name, squares in self._squares.items():
            spread = (squares / total).sqrt_().mul_(DEVIATIONS)
            self._spread[name] = torch.maximum(spread, self._spread.get(name, spread))

    def _sample_ties(self) -> bool:
        """False if its results have other shapes, and so say nothing of an element."""
        self._tie_samples += 1
        try:
            results = self._run(None)
        except (RuntimeError, IndexError, ValueError, AssertionError, NoBound):
            return True  # A decision that the reference cannot go on from is none to allow for.
        if any(n not in results or results[n][0].shape != t.shape for n, t in self.wanted.items()):
            return False
        for name, wanted in self.wanted.items():
            distance = _distance(results[name][0], wanted)
            self._ties[name] = torch.maximum(distance, self._ties.get(name, distance))
            if name in self._spread:
                # All samples may lie on the flat side of a kink, as of relu, that a kernel crosses.
                reach = _distance(results[name][-1], wanted).div_(2)
                self._spread[name] = torch.maximum(self._spread[name], reach)
            elif wanted.dtype == torch.int64 and self._sampler.seen.ranks and distance.any():
                self._indices.setdefault(name, []).append(results[name][0])
        return True


def _lanes_of(result: Tensor, lanes: Lanes) -> list[Tensor]:
    result = result.detach()
    if not is_real_valued(result):
        return [result.clone()]
    shadow = lanes.shadows.of(result)
    return [laid_out(lane, result) for lane in shadow.uncast or shadow.lanes]


def _distance(sample: Tensor, exact: Tensor) -> Tensor:
    if not is_real_valued(exact):
        return (sample.double() - exact.double()).abs_()
    distance = (sample - exact).abs() if exact.is_complex() else (sample - exact).abs_()
    if not distance.sum().isfinite():
        is_same = (sample == exact) | (sample.isnan() & exact.isnan())
        distance = distance.nan_to_num_(torch.inf, torch.inf).masked_fill_(is_same, 0)
    return distance
