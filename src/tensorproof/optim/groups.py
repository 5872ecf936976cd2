"""Groups of parameters, each with its options and its learning rate."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorproof import kernels as tp
from tensorproof.kernels import rules
from tensorproof.kernels.interchange import to_numpy
from tensorproof.kernels.state import Attributes
from tensorproof.kernels.tensor import Operand
from tensorproof.nn import arguments
from tensorproof.nn.linear import as_dtype_of

Schedule: TypeAlias = Callable[[tp.Tensor], Operand]
"""From the number of updates so far, as a 0-d float tensor, to the learning rate."""
Params: TypeAlias = Iterable[tp.Variable] | Iterable[Mapping[str, object]] | None


def _present(rate: tp.Variable, updates: tp.Tensor) -> tp.Tensor:
    return rate.value


class ParamGroup(Attributes):
    """Some parameters and their options, which are attributes and keys, as in `group["lr"]`."""

    def __init__(
        self,
        params: Sequence[tp.Variable] | None,
        updates: tp.Variable,
        dtype: tp.DType,
        **options: object,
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
        return float(str(to_numpy(self._next_rate(), "lr")))  # the shortest that rounds to it

    @lr.setter
    def lr(self, value: Operand | Schedule) -> None:
        if isinstance(value, tp.Variable):
            self._as_rate(value)
            value = partial(_present, value)
        if not callable(value):
            if not isinstance(value, tp.Tensor):
                value = arguments.number("optimizer", "lr", value)
            self._rate.assign(self._as_rate(value))
        self._schedule = value if callable(value) else None

    def _as_rate(self, value: Operand, name: str = "lr") -> tp.Tensor:
        if isinstance(value, tp.Tensor | tp.Variable):
            with rules.errors_of("optimizer"):
                rules.require_shape(value._spec, (), name)
            return as_dtype_of(value.to(self._rate.device), self._rate.dtype)
        return tp.asarray(float(value), self._rate.dtype, self._rate.device)

    def _next_rate(self) -> tp.Tensor:
        if self._schedule is None:
            return self._rate.value
        return self._as_rate(self._schedule(tp.cast(self._updates, self._rate.dtype)))

    def __getitem__(self, name: str) -> Any:
        return getattr(self, self._known(name))

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self, self._known(name), value)

    @property
    def _options(self) -> list[str]:
        return ["lr", *(name for name in vars(self) if name != "params" and name[0] != "_")]

    def _known(self, name: str) -> str:
        if name != "params" and name not in self._options:
            raise KeyError(f"a group has no option {name!r}, only {', '.join(self._options)}")
        return name

    def __repr__(self) -> str:
        return ", ".join(f"{name}={self[name]!r}" for name in self._options)


def _listed(params: Any) -> list[Any]:
    if isinstance(params, Mapping):
        return [params] if "params" in params else list(params.values())
    return [params] if isinstance(params, tp.Variable) else list(params)


def split_into_groups(
    user: str, params: Params, known: set[tp.Variable], defaults: Mapping[str, object]
) -> list[tuple[tuple[tp.Variable, ...] | None, dict[str, object]]]:
    if params is None:
        return [(None, {})]
    listed = _listed(params)
    if not (listed and all(isinstance(entry, Mapping) for entry in listed)):
        listed = [{"params": listed}]
    groups: list[tuple[tuple[tp.Variable, ...] | None, dict[str, object]]] = []
    taken: set[tp.Variable] = set()
    for entry in listed:
        options = dict(entry)
        members = options.pop("params", None)
        if members is None or (unknown := options.keys() - defaults.keys()):
            lack = 'needs "params"' if members is None else f"has no option {min(unknown)!r}"
            raise ValueError(f"{user}: a group {lack}")
        members = tuple(_listed(members))
        if not all(isinstance(p, tp.Variable) and p in known for p in members):
            raise ValueError(f"{user}: `params` must hold parameters of the model")
        if not taken.isdisjoint(members):
            raise ValueError(f"{user}: a parameter is in two groups")
        taken.update(members)
        groups.append((members, options))
    if not taken:
        raise ValueError(f"{user}: `params` is empty")
    return groups
