"""What all optimizers share: the update that calls a rule, and state dicts."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from tensorproof import kernels as tp
from tensorproof.kernels import rules
from tensorproof.kernels.dtypes import accumulator
from tensorproof.kernels.hints import add_hints
from tensorproof.kernels.state import Attributes
from tensorproof.kernels.tensor import Operand
from tensorproof.nn import Module
from tensorproof.nn.linear import as_dtype_of
from tensorproof.nn.state import refuse_faults, require_state_dict
from tensorproof.optim.groups import ParamGroup, Params, split_into_groups
from tensorproof.optim.slots import State, changed_states, loaded_states, moved

Trained: TypeAlias = Module | Mapping[str, tp.Variable]
Members: TypeAlias = dict[str, tuple[tp.Variable, ParamGroup]]

_UPDATES, _MASTER = "updates", "master"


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


class Optimizer(Attributes):
    """The base of the optimizers. A subclass names its state in `slots`, and defines `rule`.

    `model` is a module, or a dict of variables. `params` narrows it to some of its parameters, or
    lists groups of them with options of their own: `[{"params": [...], "weight_decay": 0}, ...]`.
    `lr` is a number or a schedule. Each option is an attribute too: reading it gives the first
    group's, and setting it sets every group's.
    """

    _entry_points: ClassVar[tuple[str, ...]] = ("check", "slots", "rule")
    param_groups: tuple[ParamGroup, ...] = ()

    def __init__(self, model: Trained, params: Params, **defaults: object) -> None:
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
        self.param_groups = tuple(
            ParamGroup(members, self._updates, accumulator(first.dtype), **defaults | own)
            for members, own in split_into_groups(user, params, set(known.values()), defaults)
        )
        self.state: dict[tp.Variable, State] = {}
        """For each parameter, its slots and its `step`, which counts its updates."""
        for group in self.param_groups:
            self.check(group)
        trained = {n: p for n, p in known.items() if _is_trained(p)}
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

    def _is_option(self, name: str) -> bool:
        return bool(self.param_groups) and name in self.param_groups[0]._options

    def __getattr__(self, name: str) -> Any:
        if not self._is_option(name):
            return object.__getattribute__(self, name)
        self._announce_use()
        return self.param_groups[0][name]

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_option(name):
            self._announce_use()
            for group in self.param_groups:
                group[name] = value
        elif name == "learning_rate":
            raise AttributeError("the learning rate is `lr`")
        else:
            super().__setattr__(name, value)

    def _parameters(self) -> dict[str, tp.Variable]:
        model = self._model
        return dict(model.named_parameters() if isinstance(model, Module) else model.items())

    def _members(self, parameters: Mapping[str, tp.Variable]) -> Members:
        """Those of them that are its own, each with its group."""
        # A dict may hold one variable under two names, and each has the whole gradient.
        first_names = {p: name for name, p in reversed(list(parameters.items()))}
        parameters = {name: p for name, p in parameters.items() if first_names[p] == name}
        if self.param_groups[0].params is None:
            return {name: (p, self.param_groups[0]) for name, p in parameters.items()}
        groups = {p: group for group in self.param_groups for p in group.params or ()}
        return {name: (p, groups[p]) for name, p in parameters.items() if p in groups}

    def _all_slots(self, name: str, parameter: tp.Variable, group: ParamGroup) -> Sequence[str]:
        slots = self.slots(name, parameter, group)
        return (*slots, _MASTER) if parameter.dtype.itemsize == 2 else slots

    def _prepare(self, members: Members) -> None:
        """Give each its state, where it is now."""
        slots = {p: self._all_slots(name, p, group) for name, (p, group) in members.items()}
        for parameter in slots:
            parameter._make_writable()
        if changes := changed_states(self.state, slots):
            present = set(self._parameters().values())
            self.state = {p: state for p, state in self.state.items() if p in present} | changes
        self._follow(members)

    def _follow(self, members: Members) -> None:
        """Keep the count of updates and the rates on the parameters' device."""
        if members:
            self._updates = moved(self._updates, next(iter(members.values()))[0].device, tp.int64)
        for group in self.param_groups:
            is_wide = any(p.dtype is tp.float64 for p, own in members.values() if own is group)
            dtype = tp.float64 if is_wide else group._rate.dtype
            group._updates = self._updates
            group._rate = moved(group._rate, self._updates.device, dtype)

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
        if skip is not None:
            with rules.errors_of("update"):
                if (spec := rules.spec_of(skip, "skip")).shape or spec.dtype is not tp.bool:
                    raise TypeError(f"`skip` must be a 0-d bool tensor, got {spec}")
        self._prepare(members)
        if scale is not None:
            scale = self.param_groups[0]._as_rate(scale, "scale")
        taken = 1 if skip is None else tp.cast(~skip, tp.int64)
        rates: dict[int, tp.Tensor] = {}
        steps: dict[tp.Variable, tp.Tensor] = {}
        for name, (parameter, group) in members.items():
            slots = dict(self.state[parameter])
            count, master = slots.pop("step"), slots.pop(_MASTER, None)
            if id(group) not in rates:
                rates[id(group)] = group._next_rate()
            if count not in steps:
                steps[count] = tp.cast(count + 1, group._rate.dtype)
            weight = parameter.value if master is None else _unrounded(parameter, master)
            gradient = as_dtype_of(grads[name], weight.dtype)
            values = {slot: variable.value for slot, variable in slots.items()}
            update = Update(rates[id(group)], steps[count], scale)
            made = self.rule(weight, gradient, values, group, update)
            writes = list(zip((parameter, *slots.values()), made, strict=True))
            for variable, new in writes if master is None else [*writes, (master, made[0])]:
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
                    raise ValueError(
                        f"the model has no parameter {name!r}; give the optimizer and "
                        "nn.value_and_grad the same module"
                    )
                spec = rules.spec_of(gradient, name)
                rules.require_shape(spec, known[name].shape, name)
                if spec.device != known[name].device:
                    raise ValueError(
                        f"`{name}` is on {known[name].device}, and its gradient is not"
                    )
        return {n: p for n, p in known.items() if n in grads and _is_trained(p)}

    def state_dict(self) -> dict[str, tp.Tensor]:
        """Copies of its state, by names such as "embed.weight.exp_avg". It has no options."""
        state = {_UPDATES: tp.asarray(self._updates)}
        for name, (parameter, _) in self._members(self._parameters()).items():
            slots = self.state.get(parameter, {})
            state |= {f"{name}.{slot}": tp.asarray(variable) for slot, variable in slots.items()}
        return state

    def load_state_dict(self, state_dict: Mapping[str, tp.Tensor]) -> None:
        """Go on from there. Nothing changes unless all fits."""
        require_state_dict(state_dict)
        members = {
            name: (p, group)
            for name, (p, group) in self._members(self._parameters()).items()
            if (p in self.state and _is_trained(p)) or f"{name}.step" in state_dict
        }
        slots = {n: (p, self._all_slots(n, p, group)) for n, (p, group) in members.items()}
        # The state may be from parameters of another dtype.
        state_dict = dict(state_dict)
        for name, (parameter, names) in slots.items():
            if _MASTER in names:
                state_dict.setdefault(f"{name}.{_MASTER}", parameter.value)
            else:
                state_dict.pop(f"{name}.{_MASTER}", None)
        shapes: dict[str, tuple[int, ...]] = {_UPDATES: ()}
        for name, (parameter, names) in slots.items():
            shapes |= {f"{name}.step": ()} | {f"{name}.{slot}": parameter.shape for slot in names}
        given = {name: tp.asarray(x) for name, x in state_dict.items() if name in shapes}
        faults = {
            "missing": [name for name in shapes if name not in given],
            "unexpected": [name for name in state_dict if name not in shapes],
            "misshapen": [name for name, x in given.items() if x.shape != shapes[name]],
        }
        refuse_faults(f"the state dict does not fit this {type(self).__name__}", faults)
        state = loaded_states(given, slots)
        self._updates.assign(tp.asarray(int(given[_UPDATES]), tp.int64, self._updates.device))
        self.state = state
        self._follow(members)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'; '.join(map(repr, self.param_groups))})"


def _unrounded(parameter: tp.Variable, master: tp.Variable) -> tp.Tensor:
    """A 16-bit parameter with the updates that were too small to show in it yet.

    Where the master weight does not round to the parameter, something else has written that.
    """
    is_current = tp.cast(master, parameter.dtype) == parameter
    return tp.where(is_current, master, tp.cast(parameter, master.dtype))


def _is_trained(parameter: tp.Variable) -> bool:
    return getattr(parameter, "requires_grad", parameter.dtype.is_float)


add_hints(
    Optimizer,
    {
        "step": "use optimizer.update(grads), with the gradients that nn.value_and_grad gives",
        "zero_grad": "nn.value_and_grad gives new gradients on each call",
        "add_param_group": "make another optimizer for those parameters",
    },
)
