"""Activation checkpointing: a function runs again in the backward pass, and keeps nothing."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial, wraps
from types import CellType, FunctionType
from typing import Any, TypeVar, cast

from tensorproof.kernels import tree
from tensorproof.kernels.autograd.boxes import Boxes
from tensorproof.kernels.autograd.enclosed import Enclosed
from tensorproof.kernels.autograd.tape import Deferral, following_tapes
from tensorproof.kernels.autograd.transforms import Traced, alias, require_function
from tensorproof.kernels.devices import chosen_device
from tensorproof.kernels.layers import has_named_layer, in_modules, module_names
from tensorproof.kernels.operators import Operators
from tensorproof.kernels.ops.layout import copy
from tensorproof.kernels.plan import Outputs, Plan
from tensorproof.kernels.scopes import run_with
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.state import Stateful
from tensorproof.kernels.tensor import Box, Lease, Tensor, as_tensor, boxed_like
from tensorproof.kernels.variable import Variable
from tensorproof.kernels.watching import Watcher

F = TypeVar("F", bound=Callable[..., object])
R = TypeVar("R")


class _FirstRun(Watcher):
    """Notes the state that a function finds, so that it can find the same again."""

    def __init__(self) -> None:
        self.overwritten: dict[Variable, Tensor] = {}
        self._leases: dict[Variable, Lease | None] = {}
        self._states: dict[int, tuple[Stateful, Sequence[object]]] = {}
        self._boxes = Boxes()
        self._device = chosen_device.get()
        self._module_names = None if has_named_layer() else module_names.get()

    def on_variable_read(self, variable: Any, contents: Tensor) -> Tensor:
        self._leases.setdefault(variable, contents._lease)
        return contents

    def before_variable_written(self, variable: Any) -> None:
        if variable not in self.overwritten:
            self.overwritten[variable] = copy(variable.value)

    def on_box_read(self, box: Box) -> None:
        self._boxes.note(box)

    def on_state_used(self, owner: object) -> None:
        if isinstance(owner, Stateful):
            self._states[id(owner)] = owner, ()

    def finish(self) -> None:
        self._boxes.forget_dead()
        self._states = {key: (owner, owner._state()) for key, (owner, _) in self._states.items()}

    def again(self, work: Callable[[], R]) -> R:
        """Run `work` on the variables as they were, such as a dropout's key, and leave no trace."""
        leases = (lease for v, lease in self._leases.items() if v not in self.overwritten)
        if any(lease and lease.expired for lease in leases) or not all(
            owner._has_state(state) for owner, state in self._states.values()
        ):
            raise RuntimeError(
                "checkpoint: a Variable or a module that the function uses has changed since it "
                "ran, so it cannot be run again for its gradient"
            )
        if self._module_names is not None:
            work = partial(in_modules, self._module_names, work)
        present = {variable: copy(variable.value) for variable in self.overwritten}
        try:
            for variable, contents in self.overwritten.items():
                variable.assign(contents)
            return run_with(chosen_device, self._device, partial(self._boxes.again, work))
        finally:
            for variable, contents in present.items():
                variable.assign(contents)


class _SecondRun(Watcher):
    """Notes which inputs of the first run go unused. Those would silently get no gradient."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.unused = set(map(id, inputs))

    def note(self, used: Iterable[object]) -> None:
        self.unused.difference_update(map(id, used))

    def __call__(
        self, plan: Plan, arguments: Sequence[object], proceed: Callable[[], Outputs]
    ) -> Outputs:
        self.note(arguments)
        return proceed()


def _as_of_now(fn: Callable[..., R]) -> Callable[..., R]:
    """`fn` with the present values of its enclosed names, which a loop over layers binds anew."""
    if type(fn) is not FunctionType or not fn.__closure__:
        return fn
    cells = list(fn.__closure__)
    for place, cell in enumerate(cells):
        with suppress(ValueError):  # It has no value yet.
            cells[place] = CellType(cell.cell_contents)
    twin = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, tuple(cells))
    twin.__kwdefaults__ = fn.__kwdefaults__
    return twin


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, Operators) and leaf.dtype.is_float


def checkpoint(fn: F) -> F:
    """`fn`, a function or a module, which keeps only its inputs for the backward pass.

    That pass runs it again, with the same dropout. The gradients are those without checkpointing,
    for the arguments and for the parameters and tensors that `fn` closes over.
    """
    require_function("checkpoint", fn)

    @wraps(fn, updated=())
    def checkpointed(*args: object, **kwargs: object) -> object:
        # A tape that is deferring already is inside another checkpoint, which covers this one.
        deferrals = {tape: Deferral() for tape in following_tapes() if tape.deferral is None}
        if not deferrals:
            return fn(*args, **kwargs)
        work, first = partial(_as_of_now(fn), *args, **kwargs), _FirstRun()
        enclosed = Enclosed(work)
        try:
            for tape, deferral in deferrals.items():
                tape.deferral = deferral
            returned = first.watch(partial(fn, *args, **kwargs))
            output = tree.map(lambda y: alias(y) if _is_float(y) else y, returned)
        finally:
            for tape in deferrals:
                tape.deferral = None
        first.finish()
        enclosed.finish()
        floats = list(filter(_is_float, tree.leaves(output)))
        specs = [y._spec for y in floats]
        for tape, deferral in deferrals.items():
            inputs, deferral.inputs = list(deferral.inputs.values()), {}
            pullback = partial(_pull_back, first, enclosed, work, inputs, specs)
            tape.follow("checkpoint", inputs, floats, pullback)
        return tree.map(boxed_like, returned, output)

    return cast(F, checkpointed)


def _pull_back(
    first: _FirstRun,
    enclosed: Enclosed,
    work: Callable[[], object],
    inputs: list[Tensor],
    specs: list[Spec],
    shares: list[Tensor | None],
) -> list[Tensor | None]:
    def recompute() -> list[Tensor | None]:
        second = _SecondRun(inputs)
        run = Traced(inputs, partial(second.watch, work))
        floats = [as_tensor(y) for y in tree.leaves(run.returned) if _is_float(y)]
        second.note(floats)
        if second.unused or [y._spec for y in floats] != specs:
            raise RuntimeError(
                "checkpoint: the function used other tensors, or gave other shapes, when it ran "
                "again; pass it what changes as arguments"
            )
        return run.pull_back(zip(map(run.tape.seed_of, floats), shares, strict=True))

    return first.again(partial(enclosed.again, recompute))
