"""The cases that follow the example: other layouts, other values and other sizes."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from tensorproof.conformance.verification.verify import layouts
from tensorproof.conformance.verification.verify.case import Case
from tensorproof.conformance.verification.verify.sizes import (
    Axis,
    require_valid,
    resized,
    sharing_axis,
)
from tensorproof.conformance.verification.verify.values import Planned, Values

# These run with other parameters. The rest keep the module's own, which its author chose.
_WITH_OTHER_STATE = ("values/signs", "values/outliers", "values/rows", "values/positive")
# A size is tried if its float64 values are expected to be no more than the example's, or this.
_CHEAP = 1 << 22
_AT_LEAST_ROWS = 32


def other_layouts(case: Case) -> Iterator[tuple[Case, bool]]:
    """One tensor at a time, so that refusing one hides nothing of another.

    With each comes whether it has the values of `case`, and so its bounds.
    """
    tensors = {name: t for name, t in case.operands.items() if t.numel() > 1}

    def arranged(kind: str, label: str, changes: Mapping[str, layouts.Arrangement]) -> Case:
        arrangements = {**case.arrangements, **changes}
        return replace(case, name=f"layout/{kind}/{label}", arrangements=arrangements)

    for name, values in tensors.items():
        tried = {_essence(values, case.layout(name, values))}
        for kind, arrangement in layouts.ARRANGEMENTS.items():
            layout = _essence(values, arrangement(values.shape))
            if layout not in tried:
                tried.add(layout)
                yield arranged(kind, name, {name: arrangement}), True
        if name not in case.tensors:
            yield arranged("broadcast", name, {name: layouts.constant}), False
        elif values.is_floating_point() and values.dim() > 1 and len(values) > 1:
            yield arranged("broadcast", name, {name: layouts.broadcast}), False
    matrices = [name for name, values in tensors.items() if values.dim() > 1]
    if len(matrices) > 1:
        changes = dict.fromkeys(matrices, layouts.ARRANGEMENTS["transposed"])
        yield arranged("transposed", "all", changes), True


def _essence(values: Tensor, layout: layouts.Layout) -> layouts.Layout:
    """Without the strides of axes of length 1, which mean nothing."""
    strides = (
        stride for stride, size in zip(layout.strides, values.shape, strict=True) if size > 1
    )
    return layouts.Layout(tuple(strides), layout.offset)


def with_state(plan: Planned, state: Mapping[str, Tensor]) -> Planned:
    if plan.name == "values/small":  # A bias of its usual size would swamp those inputs.
        state = {name: values / 1024 for name, values in state.items() if name.endswith("bias")}
    elif plan.name not in _WITH_OTHER_STATE:
        return plan
    if not state:
        return plan
    varied = [lambda attempt=attempt: replace(attempt(), state=state) for attempt in plan.attempts]
    return Planned(plan.name, [*varied, *plan.attempts])


def with_fewer_rows(example: Case, work: int, accepts: Callable[[Case], bool]) -> Case:
    """A costly example with its batch axes halved. Those that are summed over keep their length."""
    case = example
    first = next(iter(example.tensors))
    rank = example.tensors[first].dim()
    for position in range(1 if rank == 2 else rank - 2):
        length = shorter = case.tensors[first].shape[position]
        shortest = _AT_LEAST_ROWS if rank == 2 else 2
        while work * shorter > _CHEAP * length and shorter % 2 == 0 and shorter >= 2 * shortest:
            shorter //= 2
        axes = sharing_axis(case, first, position) if shorter < length else []
        if fewer := next(filter(accepts, (resized(case, axis, shorter) for axis in axes)), None):
            case, work = fewer, work * shorter // length
    return case


def at_rest(example: Case, axes: list[Axis]) -> Case:
    """Every named axis at a size that is cheap, from which each is then varied."""
    case = example
    for axis in axes:
        case = resized(case, axis, axis.at_rest)
    return replace(case, name="size/" + "+".join(f"{axis.name}={axis.at_rest}" for axis in axes))


class SizeSweep:
    """The sizes of one axis, from the smallest, for as long as they stay cheap."""

    def __init__(
        self, example: Case, axis: Axis, resting: list[Axis], values: Values, budget: int
    ) -> None:
        self._example = example
        self._start = at_rest(example, [other for other in resting if other is not axis])
        self._axis, self._values, self._budget = axis, values, max(budget, _CHEAP)
        self._costs: list[tuple[int, int]] = []

    def plans(self, asked_for: Collection[str]) -> Iterator[tuple[int, Planned]]:
        axis = self._axis
        for position, length in enumerate(axis.candidates()):
            name, is_negative = f"size/{axis.name}={length}", position % 2 == 1
            is_due = axis.sizes or name in asked_for or length <= axis.length + 1
            if is_due or self._expected(length) <= self._budget:
                yield length, Planned(name, [partial(self._case, name, length, is_negative)])

    def note(self, length: int, work: int) -> None:
        self._costs.append((length, max(work, 1)))

    def _expected(self, length: int) -> float:
        """By the growth between the last size and one well below it."""
        if not self._costs:
            return math.inf
        last, work = self._costs[-1]
        below = [(size, cost) for size, cost in self._costs if 0 < size <= last * 0.6]
        power = math.log(work / below[-1][1]) / math.log(last / below[-1][0]) if below else 2
        return float(work * (length / max(last, 1)) ** max(power, 1))

    def _case(self, name: str, length: int, is_negative: bool) -> Case:
        case = resized(self._start, self._axis, length)
        require_valid(self._example, case)
        return self._values.at_size(name, case, is_negative)
