"""Judge the ops of a running function, each on the inputs that it really got.

An op's operands are taken as they are, whatever earlier ops did to them. So an error is blamed on
the op that made it, and on none that only passed it on.
"""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from types import FrameType
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np

from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.bounds import GROWTH, Exact, Expected, Growth, Measure
from tensorproof.conformance.contracts.common.dtypes import (
    Array,
    Shape,
    bits_of,
    flush_subnormals,
    is_float,
    name_of,
)
from tensorproof.conformance.matrix import describe
from tensorproof.conformance.matrix.actual_domains import may_overflow, stray_index, why_undefined
from tensorproof.conformance.matrix.actual_pieces import Piece, pieces
from tensorproof.conformance.matrix.actual_references import (
    Named,
    by_name,
    contract_name,
    reference,
)
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.dispatch import Call
from tensorproof.kernels.layers import current_layers
from tensorproof.kernels.op import Op
from tensorproof.kernels.plan import Outputs, Plan, intercept
from tensorproof.kernels.tensor import Tensor

_T = TypeVar("_T")

# On most data a sound sum errs by a few roundings of its terms' magnitudes, whatever its length.
# The growth for random data alone would let a TF32 product of depth 16,384 go unremarked.
_USUAL_GROWTH = Growth(lambda n: np.minimum(GROWTH["random"](n), 128))


class Element(NamedTuple):
    """The element of an op's results that lies farthest past its bound."""

    result: int
    position: Shape
    got: float
    wanted: float
    bound: float | None
    """None where the result must be exact."""


@dataclass(frozen=True)
class Ruling:
    """What the contract says of one call."""

    status: Literal["pass", "wrong", "raised", "missing", "not-judged"]
    error_ratio: float = 0.0
    """The largest error over its bound, and inf for any other fault."""
    reason: str = ""
    worst: Element | None = None
    usual_ratio: float = 0.0
    """The same over the error that is usual for a sum, which no contract promises."""

    @property
    def is_fault(self) -> bool:
        return self.status not in ("pass", "not-judged")


def read(x: Tensor) -> Array:
    """The values, unknown to any tape or recorder. They may share the tensor's memory."""
    return np.asarray(backend_for(x.device).to_numpy(x._array))


class ActualCall:
    """One call of an op. Make it before the op runs, since a kernel may write to an operand."""

    def __init__(self, plan: Plan, arguments: Sequence[object]) -> None:
        self.call = call = plan.call
        self._tensors = [x for x in arguments if type(x) is Tensor]
        is_harmless = plan.is_view and call.op != "write"
        self.operands = [read(x) if is_harmless else np.array(read(x)) for x in self._tensors]
        arrays = iter(self.operands)
        self.named = by_name(call, [next(arrays) if type(x) is Tensor else x for x in arguments])
        self._kept = () if is_harmless else range(call.op == "write", len(self.operands))

    def judge(self, result: Outputs) -> Ruling:
        call = self.call
        if stray := stray_index(call, self.named):
            return Ruling("wrong", inf, f"it raised no IndexError, though {stray}")
        try:
            outputs = [read(x) for x in (result if isinstance(result, tuple) else (result,))]
        except Exception as error:
            return Ruling("wrong", inf, f"its result cannot be read: {_spelt(error)}")
        got = ", ".join(map(describe.signature, outputs))
        if got != (wanted := ", ".join(map(str, call.outputs))):
            return Ruling("wrong", inf, f"it gave {got} in place of {wanted}")
        for n in self._kept:
            if not same_bits(read(self._tensors[n]), self.operands[n]):
                return Ruling("wrong", inf, f"it changed its operand `{call.names[n]}`")
        try:
            with np.errstate(all="ignore"):
                return _judge_values(call, self.named, outputs)
        except Exception as error:
            return Ruling("not-judged", reason=f"its reference raised {_spelt(error)}")

    def judge_error(self, error: Exception) -> Ruling:
        if isinstance(error, IndexError) and (stray := stray_index(self.call, self.named)):
            return Ruling("not-judged", reason=stray)
        return _ruling_on(error)


def _spelt(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _ruling_on(error: Exception) -> Ruling:
    if isinstance(error, MemoryError):
        return Ruling("not-judged", reason="the memory ran out")
    if isinstance(error, NotImplementedError):
        return Ruling("missing", inf, str(error) or "no kernel")
    return Ruling("raised", inf, f"it raised {_spelt(error)}")


def _judge_values(call: Call, named: Named, outputs: Sequence[Array]) -> Ruling:
    # A program's rounding errors may all lean one way, so only the growth for any data holds.
    ruling = _measure(call, named, outputs, GROWTH["any"])
    if not ruling.is_fault:
        return ruling
    if reason := why_undefined(call, named):
        return Ruling("not-judged", reason=reason)
    if may_overflow(call, named):
        ruling = _measure(call, named, outputs, GROWTH["past-the-range"])
        if not ruling.is_fault:
            return Ruling("not-judged", reason="a value on the way may overflow")
    return ruling


def _measure(call: Call, named: Named, outputs: Sequence[Array], growth: Growth) -> Ruling:
    flushes = backend_for(call.output.device).flushes_subnormals
    largest, if_usual, wrong, worst = 0.0, 0.0, [0] * len(outputs), None
    for piece in pieces(call, named, outputs):
        for n, (expected, (ratio, bound)) in enumerate(_measures(call, piece, growth, flushes)):
            got = piece.outputs[n]
            wrong[n] += int(np.count_nonzero(ratio > 1))
            if (most := float(ratio.max(initial=0))) > max(largest, 1):
                at = tuple(map(int, np.unravel_index(ratio.argmax(), ratio.shape)))
                limit = None if bound is None else float(np.broadcast_to(bound, ratio.shape)[at])
                values = got[at].item(), expected.value[at].item()
                worst = Element(n, piece.in_whole(n, at), *values, limit)
            elif 0 < most <= 1 and not CONTRACTS[contract_name(call.op)].pointwise:
                tight = expected.measure(got, _USUAL_GROWTH, flushes).ratio
                if_usual = max(if_usual, float(tight.max(initial=0, where=np.isfinite(tight))))
            largest = max(largest, most)
    if worst is None:
        return Ruling("pass", largest, usual_ratio=if_usual)
    n = worst.result
    part = f" of result {n}" * (len(outputs) > 1)
    reason = f"{wrong[n]:,} of {outputs[n].size:,} elements{part} are wrong"
    return Ruling("wrong", largest, reason, worst)


def _measures(
    call: Call, piece: Piece, growth: Growth, flushes: bool
) -> Iterator[tuple[Expected, Measure]]:
    """For each result, its reference and its error over the bound."""
    pairs = zip(piece.outputs, reference(call, piece.named), strict=True)
    for n, (got, expected) in enumerate(pairs):
        if (name_of(got), got.shape) != (expected.dtype, expected.value.shape):
            raise ValueError(f"its result is {expected.dtype}{list(expected.value.shape)}")
        if isinstance(expected, Exact) and same_bits(got, expected.value):
            yield expected, Measure(np.zeros(()), None)
            continue
        ratio, bound = expected.measure(got, growth, flushes)
        moves_bits = isinstance(expected, Exact) and expected.match == "bits"
        if flushes and not moves_bits and (ratio > 1).any():
            flushed = {
                name: flush_subnormals(x) if isinstance(x, np.ndarray) else x
                for name, x in piece.named.items()
            }
            other = reference(call, flushed)[n].measure(got, growth, flushes)
            ratio = np.asarray(np.minimum(ratio, other.ratio))
        if growth.may_overflow and is_float(got):  # The reference's own steps may overflow too.
            is_finite = np.isfinite(got) & np.isfinite(expected.value)
            ratio = np.where(is_finite & np.isfinite(0 if bound is None else bound), ratio, 0.0)
        yield expected, Measure(ratio, bound)


def same_bits(a: Array, b: Array) -> bool:
    return np.array_equal(bits_of(a), bits_of(b))


@dataclass(frozen=True)
class Fault:
    """An op that raised, had no kernel, or broke its bound."""

    call: Call
    ruling: Ruling
    kernel: str | None
    """Its name, or "decomposed" for a body whose own ops were all sound. None if there is none."""
    inside: tuple[str, ...]
    """The composites whose bodies it ran in, outermost first."""
    layers: tuple[str, ...]
    stack: traceback.StackSummary
    named: Named | None = None
    """Its arguments. None if it failed before it got them, while its kernel was chosen."""
    error: Exception | None = None

    @property
    def op(self) -> str:
        """As the matrix names it."""
        return contract_name(self.call.op)


@dataclass
class Inspection(Generic[_T]):
    """One run of a function: what it returned or raised, and how its ops fared."""

    result: _T | None = None
    error: Exception | None = None
    fault: Fault | None = None
    """The first to finish, so a primitive comes before the composite that it spoils."""
    judged: Counter[str] = field(default_factory=Counter)
    error_ratios: dict[str, float] = field(default_factory=dict)
    """For each op, the largest of any call."""
    suspects: dict[str, float] = field(default_factory=dict)
    """The ops that met their bounds but passed the usual error, with the largest ratio to it."""
    not_judged: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Calls by op and reason."""


class _Inspector:
    """An interceptor. It judges until the first fault, and then lets the function finish."""

    def __init__(self, inspection: Inspection[_T], on_finding: Callable[[str], None]) -> None:
        self._found, self._on_finding = inspection, on_finding
        self._inside: list[str] = []

    def __call__(
        self, plan: Plan, arguments: Sequence[object], proceed: Callable[[], Outputs]
    ) -> Outputs:
        is_explained = any(type(x) is Tensor and x._array is None for x in arguments)
        if self._found.fault or is_explained:
            return proceed()
        actual = ActualCall(plan, arguments)
        try:
            result = self._run(plan, proceed)
        except Exception as error:
            self.note_planning(error, plan.call.op)
            # What else a body raises comes from another interceptor, such as a gradient's.
            if plan.kernel or isinstance(error, NotImplementedError):
                self._note(plan, actual, actual.judge_error(error), error)
            raise
        first = result[0] if isinstance(result, tuple) else result
        if self._found.fault is None and first._array is not None:
            self._note(plan, actual, actual.judge(result))
        return result

    def _run(self, plan: Plan, proceed: Callable[[], Outputs]) -> Outputs:
        self._inside.append(plan.call.op)
        try:
            result = proceed()
            # A device that works ahead would raise at some later op.
            backend_for(plan.output.device).synchronize()
            return result
        finally:
            self._inside.pop()

    def _note(
        self, plan: Plan, actual: ActualCall, ruling: Ruling, error: Exception | None = None
    ) -> None:
        found, op = self._found, contract_name(plan.call.op)
        if found.fault:
            return
        if ruling.status == "not-judged":
            found.not_judged[op, ruling.reason] += 1
            return
        found.judged[op] += 1
        found.error_ratios[op] = max(found.error_ratios.get(op, 0.0), ruling.error_ratio)
        if ruling.usual_ratio > max(found.suspects.get(op, 0.0), 1):
            found.suspects[op] = ruling.usual_ratio
            self._on_finding(op)
        if ruling.is_fault:
            kernel = plan.kernel.name if plan.kernel else "decomposed"
            where = (tuple(self._inside), current_layers(), traceback.extract_stack())
            found.fault = Fault(plan.call, ruling, kernel, *where, actual.named, error)
            self._on_finding(found.fault.op)

    def note_planning(self, error: Exception, *inside: str) -> None:
        """A kernel that is missing, or whose builder raises, leaves no plan to intercept."""
        found, choosing = self._found, planning_frame(error)
        if choosing and found.fault is None and (ruling := _ruling_on(error)).is_fault:
            stack = traceback.extract_stack(choosing)
            where = ((*self._inside, *inside), current_layers(), stack)
            found.fault = Fault(choosing.f_locals["call"], ruling, None, *where, error=error)
            self._on_finding(found.fault.op)


def planning_frame(error: Exception) -> FrameType | None:
    """Where a kernel was being chosen for its local `call`, if that is what raised."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((f for f in reversed(frames) if f.f_code is Op._choose.__code__), None)


def inspect(
    work: Callable[[], _T], on_finding: Callable[[str], None] = lambda op: None
) -> Inspection[_T]:
    """Run `work`, and judge each of this thread's ops. What it raises is kept, and not raised.

    `on_finding` gets the name of an op as it turns out to be at fault, or more suspect than before.
    """
    found: Inspection[_T] = Inspection()
    inspector = _Inspector(found, on_finding)
    try:
        with intercept(inspector):
            found.result = work()
    except Exception as error:
        found.error = error
        inspector.note_planning(error)
    return found
