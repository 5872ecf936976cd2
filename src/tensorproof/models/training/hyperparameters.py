"""How a run takes its steps."""

import math
from dataclasses import dataclass
from typing import Literal

from tensorproof import optim

MOST_ROWS = 2**24
# A checkpoint has these fields under its own names.
_KEYWORDS = {"batch": "batch_size", "rate": "lr", "decay": "weight_decay"}


def keyword_of(field: str) -> str:
    """The name by which `train` and `finetune` take a field of `Hyperparameters`."""
    return _KEYWORDS.get(field, field)


def require_within(name: str, value: object, least: float, most: float = math.inf) -> None:
    """A whole number is needed where `least` is one."""
    kinds, kind = ((int,), "an integer") if isinstance(least, int) else ((int, float), "a number")
    if type(value) not in kinds or not (least <= value <= most and value < math.inf):  # type: ignore[operator]
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {kind} {limits}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """The defaults are nanoGPT's for a CPU."""

    steps: int = 2000
    batch: int = 12  # rows that go through the model at once
    accumulate: int = 1  # batches in a step, on all ranks together
    rate: float = 1e-3
    warmup: int = 100
    schedule: Literal["cosine", "linear"] = "cosine"
    final_share: float = 0.1  # of `rate`, where the schedule ends
    beta1: float = 0.9
    beta2: float = 0.99
    eps: float = 1e-8
    decay: float = 0.1  # on matrices alone
    clip: float = 1.0  # the largest norm of the gradient; 0 for any
    dropout: float = 0.0
    seed: int = 0
    evaluate_every: int = 250
    save_every: int = 250

    def __post_init__(self) -> None:
        for name in ("steps", "batch", "accumulate", "evaluate_every", "save_every"):
            require_within(f"`{keyword_of(name)}`", getattr(self, name), 1)
        require_within(
            "`batch_size` times `accumulate`", self.batch * self.accumulate, 1, MOST_ROWS
        )
        for name in ("rate", "final_share", "eps", "decay", "clip"):
            require_within(f"`{keyword_of(name)}`", getattr(self, name), 0.0, 1e38)
        for name in ("beta1", "beta2"):
            require_within(f"`{keyword_of(name)}`", getattr(self, name), 0.0, 0.999999)
        require_within("`dropout`", self.dropout, 0.0, 0.999)
        require_within("`warmup`", self.warmup, 0)
        require_within("`seed`", self.seed, 0, 2**64 - 1)
        if self.schedule not in ("cosine", "linear"):
            raise ValueError(f"the schedule must be cosine or linear, not {self.schedule!r}")

    def rate_after(self, steps: int) -> float:
        """The learning rate of the step that follows so many."""
        schedule = optim.linear_schedule if self.schedule == "linear" else optim.cosine_schedule
        return schedule(self.rate, self.steps, self.warmup, self.rate * self.final_share)(steps)
