"""What the sides of a model's benchmark read and write, and the rows that it gives."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

PROMPT_TOKENS = 256
DECODE_TOKENS = 64
LONG_CONTEXT = 2048
BATCH, BATCH_PROMPT_TOKENS = 16, 16
ROWS = ("prefill", "decode", "long-prefill", "long-decode", "batch", "first-token", "memory")

Phase: TypeAlias = Literal["prefill", "decode"]
# Of the prefill with its token, and of each step after it.
Seconds: TypeAlias = dict[Phase, float]


@dataclass(frozen=True)
class Passage:
    """Prompts of one length that are read together, and the steps that follow them."""

    kind: Literal["short", "long", "batch"]
    prompts: list[list[int]]
    steps: int
    phases: tuple[Phase, ...]
    """Those that are asked for. A side may skip any other."""

    @property
    def length(self) -> int:
        return len(self.prompts[0])

    def name_of(self, phase: Phase) -> str:
        return phase if self.kind == "short" else f"{self.kind} {phase}"


def passages(
    text: Sequence[int], vocabulary: int, context: int, steps: int, rows: Collection[str]
) -> Iterator[Passage]:
    """The short one always comes first. Random ids follow `text`, and spread over experts."""
    longest = context - steps - 1
    length = min(PROMPT_TOKENS, longest)
    draws = np.random.default_rng(0).integers(vocabulary, size=max(longest, BATCH * length))
    ids: list[int] = [*text, *draws.tolist()]

    def asked(prefix: str) -> tuple[Phase, ...]:
        both: tuple[Phase, ...] = ("prefill", "decode")
        return tuple(phase for phase in both if prefix + phase in rows)

    yield Passage("short", [ids[:length]], steps, asked(""))
    if asked("long-") and longest >= 2 * length:
        yield Passage("long", [ids[:longest]], steps, asked("long-"))
    if "batch" in rows:
        each = min(BATCH_PROMPT_TOKENS, length)
        prompts = [ids[row * each : (row + 1) * each] for row in range(BATCH)]
        yield Passage("batch", prompts, max(1, steps // 2), ("decode",))
