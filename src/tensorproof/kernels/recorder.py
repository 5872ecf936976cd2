"""Watches a function run, and notes which kernels lead from its inputs to its results."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from weakref import ref

from tensorproof.kernels.op import OPS
from tensorproof.kernels.plan import Plan, index_user
from tensorproof.kernels.recording import Recording, Step
from tensorproof.kernels.tensor import Lease, Tensor

if TYPE_CHECKING:
    from tensorproof.kernels.variable import Variable

# What depends on no input is computed once and kept, up to this much in all. A body that widens
# a whole model's weights must not leave the copies behind.
_MOST_KEPT_BYTES = 1 << 22

current_recorder: ContextVar["Recorder | None"] = ContextVar("recorder", default=None)


class Recorder:
    """An interceptor. It keeps no result alive, so recording takes no more memory than running."""

    def __init__(self) -> None:
        self.variables: dict[Variable, int] = {}
        self.leases: set[Lease] = set()
        """Of the constants that were read from a Variable before the function began."""
        self._values: dict[int, tuple[ref[Tensor], int]] = {}
        self._roots: list[int] = []
        self._steps: list[Step] = []
        self._inputs: list[int] = []
        self._constants: dict[int, Any] = {}
        self._written: dict[int, int] = {}
        self._kept_bytes = 0

    def _name(self, tensor: Tensor, value: int) -> None:
        self._values[id(tensor)] = (ref(tensor), value)

    def _new_value(self, tensor: Tensor, view_of: int | None = None) -> int:
        value = len(self._roots)
        self._roots.append(value if view_of is None else self._roots[view_of])
        self._name(tensor, value)
        return value

    def _known(self, tensor: Tensor) -> int | None:
        entry = self._values.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else None

    def _value_of(self, tensor: Tensor) -> int:
        value = self._known(tensor)
        if value is None:
            value = self._new_value(tensor)
            self._constants[value] = tensor._array
            if tensor._lease is not None:
                self.leases.add(tensor._lease)
        return value

    def varies(self, tensor: Tensor) -> bool:
        value = self._known(tensor)
        return value is not None and value not in self._constants

    def argument(self, tensor: Tensor) -> Tensor:
        """With an identity of its own, since the function may reach the same tensor otherwise."""
        alias = Tensor(tensor._spec, tensor._array, tensor._lease)
        self._inputs.append(self._new_value(alias))
        return alias

    def read(self, variable: "Variable", contents: Tensor) -> None:
        if variable not in self.variables:
            self.variables[variable] = len(self._inputs)
            self._inputs.append(self._new_value(contents))

    def wrote(self, variable: "Variable", result: Tensor, contents: Tensor) -> None:
        value = self._written[self.variables[variable]] = self._value_of(result)
        self._name(contents, value)

    def __call__(self, plan: Plan, arguments: Sequence[Any], proceed: Callable[[], Any]) -> Any:
        made = proceed()
        if plan.kernel is None:
            return made
        call, tensors = plan.call, [a for a in arguments if type(a) is Tensor]
        # A copy may be about to be written into, so each run needs its own.
        if call.op != "copy" and not any(map(self.varies, tensors)):
            nbytes = 0 if plan.is_view else sum(spec.nbytes for spec in call.outputs)
            if self._kept_bytes + nbytes <= _MOST_KEPT_BYTES:
                self._kept_bytes += nbytes
                self.leases.update(t._lease for t in tensors if t._lease is not None)
                return made
        operands = tuple(map(self._value_of, tensors))
        view_of = operands[0] if plan.is_view else None
        results = [self._new_value(t, view_of) for t in (made if type(made) is tuple else [made])]
        offsets = tuple(arguments[position] for position in OPS[call.op].offsets)
        user = index_user(call) if call.index_parameter else None
        self._steps.append(Step(plan, operands, offsets, tuple(results), user))
        return made

    def finish(self, outputs: Sequence[Tensor]) -> Recording:
        return Recording(
            self._steps,
            self._inputs,
            self._constants,
            [self._value_of(tensor) for tensor in outputs],
            list(self._written.items()),
            self._roots,
            len(self._inputs) - len(self.variables),
        )


def refuse_if_recorded(tensor: Tensor, user: str) -> None:
    recorder = current_recorder.get()
    if recorder is not None and recorder.varies(tensor):
        raise RuntimeError(
            f"{user}: a captured function cannot read a value, since its Python runs only once; "
            "return the tensor and read it outside, or choose with tp.where"
        )
