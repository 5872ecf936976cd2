"""`bench.compare`: two functions are checked against each other, and then timed in turns."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from tensorproof.backends import get_threads, host
from tensorproof.bench import timing
from tensorproof.bench.arrays import owner_of
from tensorproof.bench.functions.agreement import Judge, Tolerance
from tensorproof.bench.functions.results import leaves_of, require_finished, snapshot
from tensorproof.bench.functions.waiting import Waiter
from tensorproof.bench.report import busy_warning
from tensorproof.bench.timing import Timing

# A captured or compiled function is run, recorded and replayed in a call each.
CHECKED_CALLS = 3
# Where code and data happen to lie moves a time this much, and no spread shows it.
LEAST_DIFFERENCE = 0.03
_MOST_LISTED = 5


class DisagreementError(ValueError):
    """The two functions compute different things, so they were not timed."""


@dataclass(frozen=True, repr=False)
class Comparison:
    """Each side's seconds a call. `notes` says what may make the ratio mislead."""

    ours: Timing
    theirs: Timing
    names: tuple[str, str]
    within_noise: bool
    checked: bool
    """Whether there were results, and they were compared."""
    notes: tuple[str, ...]

    @property
    def ratio(self) -> float:
        """Their time over ours: above 1, ours is faster."""
        return self.theirs.median / self.ours.median

    def __repr__(self) -> str:
        width = max(map(len, self.names))
        lines = [
            f"{name:<{width}}  {side}, {side.samples} samples"
            for name, side in zip(self.names, (self.ours, self.theirs), strict=True)
        ]
        faster, slower = self.names if self.ratio >= 1 else self.names[::-1]
        verdict = f"{faster} is {max(self.ratio, 1 / self.ratio):.2f}x as fast as {slower}."
        if self.within_noise:
            verdict = f"The difference is within the noise (ratio {self.ratio:.2f})."
        agreed = " The results agree." if self.checked else ""
        return "\n".join([*lines, verdict + agreed, *self.notes])


def compare(
    ours: Callable[..., object],
    theirs: Callable[..., object],
    *inputs: object,
    their_inputs: Sequence[object] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    check_dtype: bool = True,
    check: bool = True,
    seconds: float = 0.5,
    names: tuple[str, str] = ("ours", "theirs"),
) -> Comparison:
    """Time `ours(*inputs)` beside `theirs(*inputs)`, or `theirs(*their_inputs)`.

    First their results must agree, to `|ours - theirs| <= atol + rtol * |theirs|`, with defaults
    that suit each dtype. If not, a DisagreementError says how they differ. Then they take turns,
    for about `seconds` each. A function must return what it computes, or a lazy library may
    skip it.
    """
    _require_arguments(ours, theirs, their_inputs, rtol, atol, seconds, names)
    names = names[0], names[1]
    shared, others = (inputs, inputs) if their_inputs is None else ((), their_inputs)
    calls = [partial(ours, *inputs), partial(theirs, *others)]
    judge = Judge(names, Tolerance(rtol, atol, check_dtype)) if check else None
    for number in range(1, CHECKED_CALLS + 1):
        trials = [_Trial(*pair, shared, check) for pair in zip(calls, names, strict=True)]
        if judge:
            _require_agreement(judge, trials, number)
    checked = check and any(leaf is not None for leaf in leaves_of(trials[0].values))
    notes = [*_notes_on_results(trials[0], check, checked), *_notes_on_threads(trials)]
    sides = [trial.waiter.side(call) for trial, call in zip(trials, calls, strict=True)]
    has_gpu = any(trial.waiter.has_gpu for trial in trials)
    del trials

    started, others_before = time.perf_counter(), host.others_busy_seconds()
    sample_seconds = timing.GPU_SAMPLE_SECONDS if has_gpu else timing.SAMPLE_SECONDS
    own, other = timing.sample_sides(sides, sample_seconds, seconds / timing.ROUNDS, math.inf)
    busy_cores = (host.others_busy_seconds() - others_before) / (time.perf_counter() - started)
    notes += filter(None, [busy_warning(busy_cores)])
    is_noise = _is_noise(own, other)
    return Comparison(Timing.of(own), Timing.of(other), names, is_noise, checked, tuple(notes))


def _is_noise(*samples: Sequence[float]) -> bool:
    quartiles = (np.quantile(seconds, (0.25, 0.5, 0.75)) for seconds in samples)
    (_, faster, upper), (lower, slower, _) = sorted(quartiles, key=lambda q: q[1])
    return bool(lower <= upper or slower < faster * (1 + LEAST_DIFFERENCE))


def _require_arguments(
    ours: object,
    theirs: object,
    their_inputs: object,
    rtol: object,
    atol: object,
    seconds: object,
    names: object,
) -> None:
    for name, function in (("ours", ours), ("theirs", theirs)):
        if not callable(function):
            raise TypeError(
                f"`{name}` must be a function, got a {type(function).__name__}; pass "
                "`lambda: f(x)`, and not the result of `f(x)`"
            )
    if not isinstance(their_inputs, list | tuple | None):
        raise TypeError("`their_inputs` must be a tuple of arguments, such as (x,)")
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise ValueError(f"`{name}` must be a number that is not negative, got {value!r}")
    if not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
        raise ValueError(f"`seconds` must be a positive number, got {seconds!r}")
    if not isinstance(names, list | tuple) or [type(name) for name in names] != [str, str]:
        raise TypeError(f"`names` must be two strings, got {names!r}")


class _Trial:
    """One untimed call. Its values are copied at once, since the other side may reuse a buffer."""

    def __init__(
        self, call: Callable[[], object], name: str, shared: Sequence[object], check: bool
    ) -> None:
        before = _contents(shared)
        try:
            result = call()
        except Exception as error:
            hint = "; to give the two sides different inputs, use their_inputs=" if shared else ""
            error.add_note(f"bench.compare: {name} raised this{hint}")
            raise
        require_finished(result, name)
        self.waiter = Waiter(result)
        self.waiter.wait(result)
        for place, pair in enumerate(zip(before, _contents(shared), strict=True)):
            if pair[0] != pair[1]:
                raise ValueError(
                    f"not timed: {name} changed input {place}, which both sides read; give each "
                    "side its own, with their_inputs="
                )
        self.values = snapshot(result) if check else None
        self.pools = set(filter(None, map(_pool_of, leaves_of(result))))


def _contents(inputs: Sequence[object]) -> list[list[int]]:
    """A hash of each array, flat sequence, number and string in each input."""
    return [list(map(_hash_of, leaves_of(snapshot(x)))) for x in inputs]


def _hash_of(leaf: object) -> int:
    if isinstance(leaf, np.ndarray):
        return hash(leaf.tobytes())
    if isinstance(leaf, list):
        return hash(tuple(leaf))
    return hash(leaf) if isinstance(leaf, int | float | str) else 0


def _pool_of(leaf: Any) -> str | None:
    owner = owner_of(leaf)
    is_pooled = owner in ("tensorproof", "torch") and str(leaf.device).partition(":")[0] == "cpu"
    return owner if is_pooled else None


def _require_agreement(judge: Judge, trials: Sequence[_Trial], number: int) -> None:
    differences = judge.differences(trials[0].values, trials[1].values, "result")
    if found := list(islice(differences, _MOST_LISTED + 1)):
        found[_MOST_LISTED:] = ["and more"] * (len(found) > _MOST_LISTED)
        when = f" on call {number}, though not before" if number > 1 else ""
        raise DisagreementError("\n  ".join([f"not timed: the results differ{when}", *found]))


def _notes_on_results(trial: _Trial, check: bool, checked: bool) -> Iterator[str]:
    if not checked:
        why = "neither function returns any" if check else "check=False"
        yield f"The results were not compared: {why}."
    for leaf in leaves_of(trial.values):
        if isinstance(leaf, np.ndarray | float) and np.size(leaf) and np.all(leaf != leaf):
            yield "A result is all NaN on both sides, which says little about what they compute."
            return


def _notes_on_threads(trials: Sequence[_Trial]) -> Iterator[str]:
    if trials[0].pools | trials[1].pools == {"tensorproof", "torch"}:
        own, torch = get_threads(), sys.modules["torch"].get_num_threads()
        if own != torch:
            yield (
                f"The threads differ: tensorproof has {own} and PyTorch {torch}. "
                "tp.backends.set_threads and torch.set_num_threads set them."
            )
