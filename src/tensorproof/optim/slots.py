"""The variables that an optimizer keeps for each parameter."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeAlias

from tensorproof import kernels as tp
from tensorproof.kernels.dtypes import accumulator
from tensorproof.kernels.watching import unwatched
from tensorproof.nn.state import converted

State: TypeAlias = dict[str, tp.Variable]
"""One parameter's slots, and its `step`, which counts its updates."""


def moved(variable: tp.Variable, device: str, dtype: tp.DType) -> tp.Variable:
    """Itself, or a copy if it has another device or dtype."""
    if (variable.device, variable.dtype) == (device, dtype):
        return variable
    return unwatched(lambda: tp.Variable(tp.cast(variable.to(device), dtype)))


def _zeros(parameter: tp.Variable, dtype: tp.DType) -> tp.Variable:
    return tp.Variable(tp.broadcast_to(tp.zeros((), dtype, parameter.device), parameter.shape))


def _new_count(old: tp.Variable | None, device: str) -> tp.Variable:
    return tp.Variable(tp.zeros((), tp.int64, device) if old is None else old.to(device))


def changed_states(
    states: Mapping[tp.Variable, State], slots: Mapping[tp.Variable, Sequence[str]]
) -> dict[tp.Variable, State]:
    """What must change before these parameters step: one may be new, unfrozen or moved.

    Parameters that have had the same updates share one count, which costs a step two ops. They
    part when only some of them step.
    """
    resting = {state["step"] for p, state in states.items() if p not in slots}
    counts: dict[tp.Variable | None, tp.Variable] = {}
    changes = {}
    for parameter, names in slots.items():
        old, device, wide = (
            states.get(parameter, {}),
            parameter.device,
            accumulator(parameter.dtype),
        )
        if (count := old.get("step")) not in counts:
            if count is None or count in resting or count.device != device:
                counts[count] = unwatched(partial(_new_count, count, device))
            else:
                counts[count] = count
        state = {"step": counts[count]}
        for name in names:
            if name in old:
                state[name] = moved(old[name], device, wide)
            else:
                state[name] = unwatched(partial(_zeros, parameter, wide))
        if state.keys() != old.keys() or any(state[name] is not old[name] for name in old):
            changes[parameter] = state
    return changes


def loaded_states(
    given: Mapping[str, tp.Tensor], slots: Mapping[str, tuple[tp.Variable, Sequence[str]]]
) -> dict[tp.Variable, State]:
    """From a state dict that has each parameter's slots."""
    counts: dict[int, tp.Variable] = {}
    states = {}
    for name, (parameter, names) in slots.items():
        device, wide = parameter.device, accumulator(parameter.dtype)
        if (step := int(given[f"{name}.step"])) not in counts:
            counts[step] = tp.Variable(tp.asarray(step, tp.int64, device))
        states[parameter] = {"step": counts[step]} | {
            slot: tp.Variable(converted(given[f"{name}.{slot}"].to(device), wide, name))
            for slot in names
        }
    return states
