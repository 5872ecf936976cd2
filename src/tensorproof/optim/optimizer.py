"""What all optimizers share: groups, learning rates, state, and the update that calls a rule."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

from tensorproof import kernels as tp
from tensorproof.kernels import rules
from tensorproof.kernels.dtypes import accumulator
from tensorproof.kernels.state import Attributes
from tensorproof.kernels.tensor import Operand
from tensorproof.kernels.watching import unwatched
from tensorproof.nn import Module, arguments
from tensorproof.nn.linear import as_dtype_of
from tensorproof.nn.state import converted, refuse_faults

Schedule: TypeAlias = Callable[[Any], Any]
"""From the number of updates so far, as a 0-d float tensor, to the learning rate."""
Trained: TypeAlias = Module | Mapping[str, tp.Variable]
Params: TypeAlias = Iterable[tp.Variable] | Iterable[Mapping[str, Any]] | None
State: TypeAlias = dict[str, tp.Variable]

_UPDATES = "updates"


def moved(variable: tp.Variable, device: str, dtype: tp.DType) -> tp.Variable:
    """Itself, or a copy if it has another device or dtype."""
    if (variable.device, variable.dtype) == (device, dtype):
        return variable
    return unwatched(lambda: tp.Variable(tp.cast(variable.to(device), dtype)))


class Update(NamedTuple):
    """The numbers of one update, as 0-d float tensors."""

    lr: tp.Tensor
    step: tp.Tensor  # counts from 1
    scale: tp.Tensor | None  # for the gradient

    def widened(self, parameter: tp.Tensor, gradient: tp.Tensor) -> tuple[tp.Tensor, ...]:
        """The parameter, the scaled gradient and the learning rate, in float32 or wider."""
        wide = accumulator(parameter.dtype)
        weight, gradient, lr = (as_dtype_of(x, wide) for x in (parameter, gradient, self.lr))
        return (
            weight,
            gradient if self.scale is None else gradient * as_dtype_of(self.scale, wide),
            lr,
        )


class ParamGroup(Attributes):
    """Some parameters and their options, which are attributes and keys, as in `group["lr"]`."""

    def __init__(
        self,
        params: Sequence[tp.Variable] | None,
        updates: tp.Variable,
        dtype: tp.DType,
        **options: Any,
    ) -> None:
        self.params = params
        """None for all the model's."""
        self._updates = updates
        self._schedule: Schedule | None = None
        self._rate = tp.Variable(tp.zeros((), dtype, updates.device))
        for name, value in options.items():
            setattr(self, name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def lr(self) -> Any:
        """That of the next update. Setting a number writes a variable, so a replay serves on."""
        return float(str(self._next_rate().numpy()))  # the shortest number that it rounds from

    @lr.setter
    def lr(self, value: Operand | Schedule) -> None:
        if not callable(value):
            if not isinstance(value, tp.Tensor | tp.Variable):
                value = arguments.number("optimizer", "lr", value)
            self._rate.assign(self._as_rate(value))
        self._schedule = value if callable(value) else None

    def _as_rate(self, value: Operand) -> tp.Tensor:
        if isinstance(value, tp.Tensor | tp.Variable):
            with rules.errors_of("optimizer"):
                rules.require_shape(value._spec, (), "lr")
            return as_dtype_of(value.to(self._rate.device), self._rate.dtype)
        return tp.asarray(float(value), self._rate.dtype, self._rate.device)

    def _next_rate(self) -> tp.Tensor:
        if self._schedule is None:
            return self._rate.value
        return self._as_rate(self._schedule(tp.cast(self._updates, self._rate.dtype)))

    def __getitem__(self, name: str) -> Any:
        return getattr(self, self._known(name))

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self, self._known(name), value)

    def _known(self, name: str) -> str:
        if name != "lr" and (name not in vars(self) or name.startswith("_")):
            raise KeyError(name)
        return name

    def __repr__(self) -> str:
        options = {k: v for k, v in vars(self).items() if k != "params" and k[0] != "_"}
        return ", ".join(f"{name}={value!r}" for name, value in {"lr": self.lr, **options}.items())


class Optimizer(Attributes):
    """The base of the optimizers. A subclass names its state in `slots`, and defines `rule`.

    `model` is a module, or a dict of variables. `params` narrows it to some of its parameters, or
    lists groups of them with options of their own: `[{"params": [...], "weight_decay": 0}, ...]`.
    `lr` is a number or a schedule.
    """

    _entry_points: ClassVar[tuple[str, ...]] = ("rule",)

    def __init__(self, model: Trained, params: Params, **defaults: Any) -> None:
        self._model, user = model, type(self).__name__
        if not isinstance(model, Module) and not (
            isinstance(model, Mapping) and all(isinstance(v, tp.Variable) for v in model.values())
        ):
            raise TypeError(
                f"{user}: pass the model itself, or a dict of Variables, and not a "
                f"{type(model).__name__}; `params=` chooses among its parameters"
            )
        known = self._parameters()
        if (first := next((p for p in known.values() if p.dtype.is_float), None)) is None:
            raise ValueError(f"{user}: the model has no parameters")
        self._updates = tp.Variable(tp.zeros((), tp.int64, first.device))
        place = self._updates, accumulator(first.dtype)
        self.param_groups = tuple(
            ParamGroup(members, *place, **defaults | own)
            for members, own in _groups(user, params, set(known.values()), defaults)
        )
        self.state: dict[tp.Variable, State] = {}
        """For each parameter, its slots and its `step`, which counts its updates."""
        for group in self.param_groups:
            self.check(group)
        trained = {n: p for n, p in known.items() if getattr(p, "requires_grad", True)}
        self._prepare(self._members(trained))

    def check(self, group: ParamGroup) -> None:
        """Raise if an option of the group is out of range."""

    def slots(self, name: str, parameter: tp.Variable, group: ParamGroup) -> Sequence[str]:
        """The names of the tensors that it keeps for this parameter. Each starts as zeros."""
        return ()

    def rule(
        self,
        parameter: tp.Tensor,
        gradient: tp.Tensor,
        state: Mapping[str, tp.Tensor],
        group: ParamGroup,
        update: Update,
    ) -> Sequence[tp.Tensor]:
        """The new parameter, and then each new slot."""
        raise NotImplementedError

    @property
    def lr(self) -> Any:
        """The first group's learning rate for the next update. Setting it sets every group's."""
        return self.param_groups[0].lr

    @lr.setter
    def lr(self, value: Operand | Schedule) -> None:
        self._announce_use()
        for group in self.param_groups:
            group.lr = value

    def _parameters(self) -> dict[str, tp.Variable]:
        model = self._model
        return dict(model.named_parameters() if isinstance(model, Module) else model.items())

    def _members(
        self, parameters: Mapping[str, tp.Variable]
    ) -> dict[str, tuple[tp.Variable, ParamGroup]]:
        """Those of them that are its own, each with its group."""
        if self.param_groups[0].params is None:
            return {name: (p, self.param_groups[0]) for name, p in parameters.items()}
        groups = {p: group for group in self.param_groups for p in group.params or ()}
        return {name: (p, groups[p]) for name, p in parameters.items() if p in groups}

    def _prepare(self, members: Mapping[str, tuple[tp.Variable, ParamGroup]]) -> None:
        """Give each its state where it is now: it may be new, or have been unfrozen or moved.

        Parameters that have had the same updates share one count, which costs a step two ops.
        """
        own = {parameter for parameter, _ in members.values()}
        resting = {state["step"] for p, state in self.state.items() if p not in own}
        counts: dict[tp.Variable | None, tp.Variable] = {}
        changes = {}
        for name, (parameter, group) in members.items():
            parameter._make_writable()
            old, device, wide = (
                self.state.get(parameter, {}),
                parameter.device,
                accumulator(parameter.dtype),
            )
            if (count := old.get("step")) not in counts:
                is_kept = count is not None and count not in resting and count.device == device
                counts[count] = (
                    count
                    if is_kept and count is not None
                    else unwatched(partial(_new_count, count, device))
                )
            state = {"step": counts[count]}
            for slot in self.slots(name, parameter, group):
                state[slot] = (
                    moved(old[slot], device, wide)
                    if slot in old
                    else unwatched(partial(_zeros, parameter, wide))
                )
            if state.keys() != old.keys() or any(state[slot] is not old[slot] for slot in old):
                changes[parameter] = state
                self._follow(group, device, wide)
        if changes:
            present = set(self._parameters().values())
            self.state = {p: state for p, state in self.state.items() if p in present} | changes

    def _follow(self, group: ParamGroup, device: str, dtype: tp.DType) -> None:
        self._updates = moved(self._updates, device, tp.int64)
        group._rate = moved(group._rate, device, dtype)
        for each in self.param_groups:
            each._updates = self._updates

    def update(
        self,
        grads: Mapping[str, tp.Tensor],
        *,
        scale: Operand | None = None,
        skip: tp.Tensor | None = None,
    ) -> None:
        """Take one step, from gradients by name. A parameter that has none stays as it is.

        `scale` multiplies each gradient first. If the 0-d tensor `skip` is True, nothing changes.
        """
        self._announce_use()
        members = self._members(self._named_in(grads))
        if not members:
            raise ValueError(
                "update: none of the gradients is for one of this optimizer's parameters"
            )
        for group in self.param_groups:
            self.check(group)
        self._prepare(members)
        if scale is not None and not isinstance(scale, tp.Tensor | tp.Variable):
            scale = self.param_groups[0]._as_rate(scale)
        taken = 1 if skip is None else tp.cast(~skip, tp.int64)
        rates: dict[int, tp.Tensor] = {}
        steps: dict[tp.Variable, tp.Tensor] = {}
        for name, (parameter, group) in members.items():
            slots = dict(self.state[parameter])
            count = slots.pop("step")
            if id(group) not in rates:
                rates[id(group)] = group._next_rate()
            if count not in steps:
                steps[count] = tp.cast(count + 1, group._rate.dtype)
            gradient = as_dtype_of(grads[name], parameter.dtype)
            values = {slot: variable.value for slot, variable in slots.items()}
            update = Update(rates[id(group)], steps[count], scale)
            made = self.rule(parameter.value, gradient, values, group, update)
            for variable, new in zip((parameter, *slots.values()), made, strict=True):
                new = as_dtype_of(new, variable.dtype)
                variable.assign(new if skip is None else tp.where(skip, variable, new))
        for count in (*steps, self._updates):
            count.assign(count + taken)

    def _named_in(self, grads: Mapping[str, tp.Tensor]) -> dict[str, tp.Variable]:
        """The parameters that these gradients are for, unless they are frozen."""
        if not isinstance(grads, Mapping):
            raise TypeError(
                f"update: needs a dict of gradients by name, got {type(grads).__name__}"
            )
        known = self._parameters()
        with rules.errors_of("update"):
            for name, gradient in grads.items():
                if name not in known:
                    raise ValueError(f"the model has no parameter {name!r}")
                spec = rules.spec_of(gradient, name)
                rules.require_shape(spec, known[name].shape, name)
                if spec.device != known[name].device:
                    raise ValueError(
                        f"`{name}` is on {known[name].device}, and its gradient is not"
                    )
        return {n: p for n, p in known.items() if n in grads and getattr(p, "requires_grad", True)}

    def state_dict(self) -> dict[str, tp.Tensor]:
        """Copies of its state, by names such as "embed.weight.exp_avg". It has no options."""
        state = {_UPDATES: tp.asarray(self._updates)}
        for name, parameter in self._parameters().items():
            slots = self.state.get(parameter, {})
            state |= {f"{name}.{slot}": tp.asarray(variable) for slot, variable in slots.items()}
        return state

    def load_state_dict(self, state_dict: Mapping[str, tp.Tensor]) -> None:
        """Go on from there. Nothing changes unless all fits."""
        members = self._members(self._parameters())
        members = {
            name: member
            for name, member in members.items()
            if member[0] in self.state or f"{name}.step" in state_dict
        }
        shapes: dict[str, tuple[int, ...]] = {_UPDATES: ()}
        for name, (parameter, group) in members.items():
            shapes[f"{name}.step"] = ()
            shapes |= {f"{name}.{s}": parameter.shape for s in self.slots(name, parameter, group)}
        given = {name: tp.asarray(x) for name, x in state_dict.items() if name in shapes}
        faults = {
            "missing": [name for name in shapes if name not in given],
            "unexpected": [name for name in state_dict if name not in shapes],
            "misshapen": [name for name, x in given.items() if x.shape != shapes[name]],
        }
        refuse_faults(f"the state dict does not fit this {type(self).__name__}", faults)
        counts: dict[int, tp.Variable] = {}
        state = {}
        for name, (parameter, group) in members.items():
            device, wide = parameter.device, accumulator(parameter.dtype)
            if (step := int(given[f"{name}.step"])) not in counts:
                counts[step] = tp.Variable(tp.asarray(step, tp.int64, device))
            state[parameter] = {"step": counts[step]} | {
                slot: tp.Variable(converted(given[f"{name}.{slot}"].to(device), wide, name))
                for slot in self.slots(name, parameter, group)
            }
        self._updates.assign(tp.asarray(int(given[_UPDATES]), tp.int64, self._updates.device))
        self.state = state
        for parameter, group in members.values():
            self._follow(group, parameter.device, accumulator(parameter.dtype))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'; '.join(map(repr, self.param_groups))})"


def _zeros(parameter: tp.Variable, dtype: tp.DType) -> tp.Variable:
    return tp.Variable(tp.broadcast_to(tp.zeros((), dtype, parameter.device), parameter.shape))


def _new_count(old: tp.Variable | None, device: str) -> tp.Variable:
    return tp.Variable(tp.zeros((), tp.int64, device) if old is None else old.to(device))


def _groups(
    user: str, params: Params, known: set[tp.Variable], defaults: Mapping[str, Any]
) -> list[tuple[tuple[tp.Variable, ...] | None, dict[str, Any]]]:
    if params is None:
        return [(None, {})]
    listed: list[Any] = [params] if isinstance(params, tp.Variable) else list(params)
    if not (listed and all(isinstance(entry, Mapping) for entry in listed)):
        listed = [{"params": listed}]
    groups: list[tuple[tuple[tp.Variable, ...] | None, dict[str, Any]]] = []
    taken: set[tp.Variable] = set()
    for entry in listed:
        options = dict(entry)
        members = options.pop("params", None)
        if members is None or (unknown := options.keys() - defaults.keys()):
            lack = 'needs "params"' if members is None else f"has no option {min(unknown)!r}"
            raise ValueError(f"{user}: a group {lack}")
        members = (members,) if isinstance(members, tp.Variable) else tuple(members)
        if not all(isinstance(p, tp.Variable) and p in known for p in members):
            raise ValueError(f"{user}: `params` must hold parameters of the model")
        if not taken.isdisjoint(members):
            raise ValueError(f"{user}: a parameter is in two groups")
        taken.update(members)
        groups.append((members, options))
    if not taken:
        raise ValueError(f"{user}: `params` is empty")
    return groups
