"""A model's sides take turns at a passage, and their times become rows."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Protocol

from tensorproof.bench.models.passages import Passage, Phase, Seconds
from tensorproof.bench.models.processes import EngineError
from tensorproof.bench.models.sides import EXACT
from tensorproof.bench.report import Report
from tensorproof.bench.timing import Timing


class Contender(Protocol):
    name: str

    def warm(self, passage: Passage) -> None: ...

    def time(self, passage: Passage) -> Seconds: ...


def rate_record(seconds: Sequence[float], tokens: int) -> Report:
    timing = Timing.of(seconds)
    return asdict(timing) | {"tokens_per_second": tokens / timing.median}


def take_turns(
    sides: Sequence[Contender],
    passage: Passage,
    rounds: int,
    between: Callable[[], None],
    notes: list[str],
) -> list[Report]:
    """A row for each phase. The first side is ours, and any other that fails is left out."""
    samples: dict[Contender, list[Seconds]] = {side: [] for side in sides}
    for turn in range(rounds):
        for side in list(samples):
            try:
                if turn == 0:
                    side.warm(passage)
                samples[side].append(side.time(passage))
            except EngineError as error:
                if side is sides[0]:
                    raise
                del samples[side]
                notes.append(f"{side.name} is left out of the {passage.kind} rows: {error}")
        between()
    by_name = {side.name: seconds for side, seconds in samples.items()}
    return [_row(passage, phase, by_name) for phase in passage.phases]


def _row(passage: Passage, phase: Phase, samples: dict[str, list[Seconds]]) -> Report:
    tokens = len(passage.prompts) * (passage.length if phase == "prefill" else 1)
    timings = {
        name: rate_record([turn[phase] for turn in turns], tokens)
        for name, turns in samples.items()
    }
    own, exact = timings.pop("ours"), timings.pop(EXACT, None)
    peers = {name: t | {"ratio": t["median"] / own["median"]} for name, t in timings.items()}
    best = min(peers, key=lambda name: peers[name]["median"], default=None)
    if exact:
        exact["best_ratio"] = best and peers[best]["median"] / exact["median"]
    first = peers.get("transformers")
    return {
        "phase": passage.name_of(phase),
        "prompt_tokens": passage.length,
        "decode_tokens": passage.steps,
        "batch": len(passage.prompts),
        "ours": own,
        "exact": exact,
        "peers": peers,
        "peer": first,
        "ratio": first["ratio"] if first else None,
        "best_peer": best,
        "best_ratio": best and peers[best]["ratio"],
    }
