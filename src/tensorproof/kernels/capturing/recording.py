"""A function's kernels as a flat list, and the plain way to run that list again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorproof.kernels.errors import IndexUser
from tensorproof.kernels.plan import Plan, run_for


class KernelCall(NamedTuple):
    """One kernel's call. Values are numbered, and each is given by one step at most."""

    plan: Plan
    operands: tuple[int, ...]
    offsets: tuple[int, ...]
    results: tuple[int, ...]
    index_user: IndexUser | None
    """Whom a bad index is blamed on, if the kernel takes any."""


class Origin(NamedTuple):
    """Where in the function a step came from."""

    layers: tuple[str, ...]
    """Those that the function itself had entered."""
    plan: Plan
    """Of the op that it called: the step's own, or that of the composite whose body ran it."""
    first_step: int
    """Of that call."""


@dataclass(frozen=True)
class Recording:
    """The view steps share their first operand's memory. Of them, `write` alone changes it.

    Once it is fused, so does a step with a result that is not its own root.
    """

    steps: Sequence[KernelCall]
    inputs: Sequence[int]
    """The arguments, and then the contents of each Variable that was used."""
    constants: dict[int, Any]
    """The arrays of all other tensors that came from outside."""
    outputs: Sequence[int]
    written: Sequence[tuple[int, int]]
    """For each Variable that changes, its place in `inputs`, and its last contents."""
    roots: Sequence[int]
    """For each value, the one whose memory it shares: itself unless it is a view."""
    argument_count: int
    origins: Sequence[Origin]
    """One for each step."""

    @property
    def device(self) -> str | None:
        """That of every step, if they have but one."""
        devices = {step.plan.output.device for step in self.steps}
        return devices.pop() if len(devices) == 1 else None


Replay: TypeAlias = Callable[[Sequence[Any]], tuple[Sequence[Any], Sequence[Any]]]
"""From the arrays of a recording's `inputs`, to those of its `outputs` and of its `written`."""


class TimedRun(NamedTuple):
    outputs: Sequence[Any]
    written: Sequence[Any]
    times: NDArray[np.int64]
    """The nanoseconds at which the first of the timed steps began, and at which each one ended."""
    key_lengths: Mapping[int, Any]
    """The arrays of the values that `key_lengths` lists."""


class TimeableReplay(ABC):
    """A replay that can time its own steps. A profile runs any other kernel by kernel."""

    timed_steps: Sequence[int]
    """The numbers of those that take any time."""

    @abstractmethod
    def __call__(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]: ...

    @abstractmethod
    def run_timed(self, inputs: Sequence[Any]) -> TimedRun: ...


def key_lengths(recording: Recording) -> dict[int, int]:
    """By step, the value that says how much of a cache its attention reads."""
    return {
        number: step.operands[step.plan.call.names.index("key_length")]
        for number, step in enumerate(recording.steps)
        if "key_length" in step.plan.call.names
    }


def step_by_step(recording: Recording) -> Replay:
    """Each kernel is called from Python, but with no rule, dispatch or Tensor in between."""
    outputs, written = recording.outputs, [value for _, value in recording.written]
    steps = list(enumerate(recording.steps))
    last_use = {value: i for i, step in steps for value in step.results + step.operands}
    dying: list[list[int]] = [[] for _ in recording.steps]
    for value in last_use.keys() - {*outputs, *written}:
        dying[last_use[value]].append(value)

    def replay(inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        values = recording.constants | dict(zip(recording.inputs, inputs, strict=True))
        for (plan, operands, offsets, results, user), dead in zip(
            recording.steps, dying, strict=True
        ):
            arrays = (*[values[operand] for operand in operands], *offsets)
            made = plan.run(*arrays) if user is None else run_for(user, plan.run, arrays)
            if len(results) == 1:
                values[results[0]] = made
            else:
                values.update(zip(results, made, strict=True))
            for value in dead:
                del values[value]
        return [values[value] for value in outputs], [values[value] for value in written]

    return replay
