"""Assembling one call's native program: its buffers, its steps, and the copies between layouts."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorproof.backends.cpu import _native
from tensorproof.backends.planning import (
    Planning,
    View,
    as_transposition,
    loops_over,
    memory_order,
    split_innermost,
)
from tensorproof.kernels import dtypes
from tensorproof.kernels.capturing.groups import TARGET
from tensorproof.kernels.dispatch import Call, Decline, Kernel, KernelTable
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.spec import Spec

TABLE = KernelTable()

# Below this, handing the interpreter's lock over and back costs more than the kernel.
_UNLOCKED_FROM_ELEMENTS = 4096
_SMALLEST_TRANSPOSE = 4
# These change a Variable's memory, AdamW in a replay, so Ctrl-C must not stop them halfway.
_IN_PLACE = ("write", "adamw")


def instruction_set_of(device: str) -> str:
    return device.partition(":")[2] or _native.instruction_sets()[0]


def is_delta_step(call: Call) -> bool:
    """One token after a state, which a replay may change where it lies."""
    return call.op == "gated_delta_rule" and "state" in call.names and call.output.shape[2] == 1


def rows_of(view: View) -> dict[str, object]:
    """The parameters of a kernel that works along the last axis."""
    spec = view.spec
    return {
        "dtype": spec.dtype,
        "rows": loops_over(spec.shape[:-1], spec),
        "length": spec.shape[-1],
    }


class Step(NamedTuple):
    kernel: str
    operands: Sequence[View | None]
    parameters: dict[str, Any]


class Assembled(NamedTuple):
    """A finished program, and what it takes to make it a part of a longer one."""

    native: _native.Program
    buffers: dict[int, Spec]
    """By slot. The operands have the slots before these."""
    results: list[int]
    steps: list[Step]


class Program(Planning):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        largest = max(spec.size for spec in (*call.operands, *call.outputs))
        self._native = _native.Program(
            instruction_set_of(call.output.device),
            len(self.inputs),
            largest >= _UNLOCKED_FROM_ELEMENTS,
        )
        self._steps: list[Step] = []
        self._buffers: dict[int, Spec] = {}
        self._bytes = 0

    def buffer(self, spec: Spec) -> View:
        self._bytes += spec.nbytes
        slot = self._native.add_buffer(spec.shape, spec.dtype.numpy)
        self._buffers[slot] = spec
        return View(slot, spec.like())

    def reserve(self, nbytes: int) -> None:
        """Count memory that a kernel takes for itself."""
        self._bytes += nbytes

    def step(self, kernel: str, operands: Sequence[View | None], **parameters: object) -> None:
        """Run a kernel. Its source says what its operands are; one that is None is never read."""
        places = [(v.slot, v.offset * v.spec.dtype.itemsize) if v else (0, 0) for v in operands]
        encoded = {name: _encoded(value) for name, value in parameters.items()}
        self._native.add_step(kernel, places, encoded)
        self._steps.append(Step(kernel, operands, parameters))

    def copy(self, source: View, target: View, at: View | None = None, shift: int = 0) -> None:
        """Copy between views of one shape. The int64 in `at` moves the target by `shift` a unit."""
        if source.spec.size == 0:
            return
        dtype = source.spec.dtype
        transposition = as_transposition(source.spec, target.spec, _SMALLEST_TRANSPOSE)
        if transposition and at is None:
            self.step("transpose", [source, target], dtype=dtype, **transposition._asdict())
            return
        # In the target's own order, so that it is written front to back.
        specs = [view.spec.permuted(memory_order(target.spec)) for view in (source, target)]
        rows, width, steps = split_innermost(loops_over(specs[0].shape, *specs), 2)
        self.step(
            "copy",
            [source, target, at] if at else [source, target],
            dtype=dtype,
            rows=rows,
            width=width,
            source_step=steps[0],
            target_step=steps[1],
            shift=shift,
        )

    def elementwise(self, op: str, inputs: list[View], out: View, cost: int = 1) -> None:
        """`cost` is the op's time for an element, in plain copies."""
        shape = out.spec.shape
        loops = loops_over(shape, *(view.spec.broadcast_to(shape) for view in inputs))
        rows, width, steps = split_innermost(loops, len(inputs))
        self.step(
            "elementwise",
            [*inputs, out],
            op=op,
            dtype=inputs[-1].spec.dtype,
            out_dtype=out.spec.dtype,
            arity=len(inputs),
            rows=rows,
            row=[(width, steps)],
            cost=float(cost),
        )

    def converted(self, view: View, dtype: DType) -> View:
        """`view`, or a dense copy in another dtype."""
        if view.spec.dtype is dtype:
            return view
        self.note(f"casts {view.spec} to {dtype}")
        copy = self.buffer(view.spec.like(dtype=dtype))
        self.elementwise("cast", [view], copy)
        return copy

    def indices(self, index: View, size: int, ignored: int | None = None) -> View:
        """Indices as dense int64, each of which is below `size` or equal to `ignored`.

        Always a copy: another thread could change the original between its check and its use.
        """
        wide = self.buffer(index.spec.like(dtype=dtypes.int64))
        self.elementwise("cast", [index], wide)
        self.step(
            "check_indices",
            [wide],
            length=index.spec.size,
            size=size,
            is_signed=index.spec.dtype in dtypes.SIGNED,
            ignored=ignored,
        )
        return wide

    def finish(self, *results: View) -> Kernel:
        slots = [view.slot for view in results]
        self._native.set_results(slots)
        if self.call.op in _IN_PLACE or TARGET in self.call.names or is_delta_step(self.call):
            self._native.keep_whole()
        return Kernel(
            "native." + "+".join(dict.fromkeys(step.kernel for step in self._steps)),
            self._native.run,
            tuple(self._notes),
            max(0, self._bytes - sum(spec.nbytes for spec in self.call.outputs)),
            program=Assembled(self._native, self._buffers, slots, self._steps),
        )


def _encoded(value: object) -> object:
    if isinstance(value, DType):
        return dtypes.ALL.index(value)
    return int(value) if isinstance(value, bool) else value


Planner: TypeAlias = Callable[[Program], Kernel | Decline]


def planner(ops: str | Iterable[str], served: Iterable[DType]) -> Callable[[Planner], Planner]:
    """Register a function that fills in the program for these ops, unless a tensor is empty."""

    def register(plan: Planner) -> Planner:
        @TABLE.register(ops, served)
        def build(call: Call) -> Kernel | Decline:
            involved = call.outputs if call.op == "concat" else (*call.operands, *call.outputs)
            if any(spec.size == 0 for spec in involved):
                return Decline("an empty tensor needs no native kernel")
            return plan(Program(call))

        return plan

    return register
