"""Learning rates as functions of the step. A captured step computes them on the device."""

import math
from dataclasses import dataclass
from typing import overload

from tensorproof import kernels as tp
from tensorproof.nn import arguments


@dataclass(frozen=True)
class WarmupAndDecay:
    """Call it with the number of updates so far, as a number or as a 0-d tensor."""

    is_cosine: bool
    peak: float
    steps: int
    warmup: int
    final: float

    def __post_init__(self) -> None:
        for name in ("peak", "final"):
            arguments.number("schedule", name, getattr(self, name))
        arguments.size("schedule", "steps", self.steps)
        arguments.size("schedule", "warmup", self.warmup, 0)

    @overload
    def __call__(self, step: tp.Tensor) -> tp.Tensor: ...

    @overload
    def __call__(self, step: float) -> float: ...

    def __call__(self, step: tp.Tensor | float) -> tp.Tensor | float:
        span, height = max(1, self.steps - self.warmup), self.peak - self.final
        if not isinstance(step, tp.Tensor | tp.Variable):
            if step < self.warmup:
                return self.peak * (step + 1) / (self.warmup + 1)
            left = max(0, span + self.warmup - step) / span
            return self.final + height * (
                math.sin(left * math.pi / 2) ** 2 if self.is_cosine else left
            )
        count = step if step.dtype.is_float else tp.cast(step, tp.float32)
        share = tp.maximum(span + self.warmup - count, 0) / span
        if self.is_cosine:  # as a squared sine, since 1 + cos would cancel near the end
            share = tp.square(tp.sin(share * (math.pi / 2)))  # Metal compiles no step with a pow.
        rising = (count + 1) * (self.peak / (self.warmup + 1))
        return tp.where(count < self.warmup, rising, share * height + self.final)


def cosine_schedule(peak: float, steps: int, warmup: int = 0, final: float = 0.0) -> WarmupAndDecay:
    """Rises to `peak` in `warmup` steps, then falls along a cosine to `final` at `steps`."""
    return WarmupAndDecay(True, peak, steps, warmup, final)


def linear_schedule(peak: float, steps: int, warmup: int = 0, final: float = 0.0) -> WarmupAndDecay:
    """As `cosine_schedule`, but it falls in a straight line."""
    return WarmupAndDecay(False, peak, steps, warmup, final)
