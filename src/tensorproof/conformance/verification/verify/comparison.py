"""A kernel's results beside their bounds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tensorproof.conformance.verification.bounds.estimate import Bounds
from tensorproof.conformance.verification.bounds.shadows import is_real_valued, wide_dtype


@dataclass(frozen=True)
class Comparison:
    """Of one result. A ratio is an error over its bound, so one above 1 is wrong."""

    name: str
    got: Tensor
    wanted: Tensor
    bound: Tensor
    ratios: Tensor
    worst: float

    @property
    def wrong(self) -> Tensor:
        return self.ratios > 1

    @property
    def wrong_share(self) -> float:
        """Beyond the first wrong element, which in a small result may be chance."""
        return (int(self.wrong.sum()) - 1) / self.ratios.numel()

    @property
    def worst_index(self) -> tuple[int, ...]:
        position = torch.unravel_index(self.ratios.argmax(), self.ratios.shape)
        return tuple(int(index) for index in position)

    @property
    def largest_error(self) -> float:
        """Among the wrong elements, of which there must be one."""
        if not is_real_valued(self.wanted):
            return math.inf
        return float(
            (self.got - self.wanted)[self.wrong].abs().nan_to_num(math.inf, math.inf).max()
        )

    @property
    def passes_zeros(self) -> bool:
        """Whether a kernel that returned zeros would have passed too."""
        wanted = self.wanted if is_real_valued(self.wanted) else self.wanted.double()
        return bool(((wanted.abs() <= self.bound) | self.bound.isinf()).all())


def compare(name: str, got: Tensor, bounds: Bounds) -> Comparison:
    wanted, dtype = bounds.wanted[name], got.dtype
    bound, got = bounds.of(name, dtype), got.to(wanted.device)
    if is_real_valued(wanted):
        got = got.to(wide_dtype(dtype))
        ratios = (got - wanted).abs() / bound
        if not ratios.sum().isfinite():
            may_overflow = wanted.abs() + bound >= torch.finfo(dtype).max
            is_right = (got == wanted) | (got.isnan() & wanted.isnan()) | bound.isinf()
            is_right |= may_overflow & (got == wanted * math.inf)
            ratios = ratios.nan_to_num_(math.inf, math.inf).masked_fill_(is_right, 0)
    else:
        # Equality counts apart, since float64 cannot tell all integers from their neighbours.
        error = (got.double() - wanted.double()).abs().clamp_(min=1)
        ratios = (error / bound).masked_fill_(got == wanted, 0)
        if (is_other := bounds.is_no_candidate(name, got)) is not None:
            ratios.masked_fill_(is_other, math.inf)
    return Comparison(name, got, wanted, bound, ratios, float(ratios.max()) if got.numel() else 0)


def settled(results: Mapping[str, Tensor], bounds: Bounds) -> list[Comparison]:
    """Each result compared, with as many samples in the bounds as could change the verdict."""
    while True:
        found = [compare(name, got, bounds) for name, got in results.items()]
        failed = [comparison for comparison in found if comparison.worst > 1]
        if not failed:
            return found
        share = max(comparison.wrong_share for comparison in failed)
        if not bounds.refine(worst_ratio(failed), share):
            return found


def worst_ratio(comparisons: list[Comparison]) -> float:
    return max((comparison.worst for comparison in comparisons), default=0)
