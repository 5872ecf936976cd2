"""Calling the kernel or the reference on a case, forward and backward."""

import numbers
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorproof.conformance.verification.verify.allocations import Allocations
from tensorproof.conformance.verification.verify.arguments import Arguments
from tensorproof.conformance.verification.verify.case import Case, cotangent_name
from tensorproof.conformance.verification.verify.interpreter.errors import missing_gpu
from tensorproof.conformance.verification.verify.interpreter.session import Record, Session
from tensorproof.conformance.verification.verify.layouts import POISON, Placed, place, same_bits
from tensorproof.conformance.verification.verify.modules import holding
from tensorproof.conformance.verification.verify.widening import Widening

_SMALLEST_MARGIN = 1 << 18
DrawCotangents = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]


def gradient_name(name: str) -> str:
    return f"gradient of {name}"


def after_name(name: str) -> str:
    return f"{name} after the call"


class KernelRaised(Exception):
    """Its cause is the kernel's own exception, so that none of ours is taken for one."""

    def __init__(self, error: BaseException) -> None:
        lines = str(error).strip().splitlines()
        super().__init__(type(error).__name__ + (f": {lines[0]}" if lines else ""))


class Malformed(Exception):
    """What came back cannot be compared with the reference's results."""


@dataclass
class Outcome:
    # The outputs, the inputs that are meant to change, and the gradients.
    results: dict[str, Tensor]
    outputs: list[str]
    cotangents: Mapping[str, Tensor]
    changed: list[str] = field(default_factory=list)
    overrun: str | None = None


@dataclass(frozen=True)
class Fills:
    """The bytes in new memory, and around the inputs. A result may depend on neither."""

    allocated: int = POISON
    margins: int = POISON


class _Input(torch.autograd.Function):
    """Gives a tensor a gradient, and leaves it its layout and open to in-place ops."""

    @staticmethod
    def forward(ctx: object, handle: Tensor, hidden: list[Tensor]) -> Tensor:
        return hidden[0].detach()

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


@dataclass
class Function:
    """What the kernel and the reference share."""

    function: Callable[..., object]
    arguments: Arguments
    # Its parameters and buffers, by the reference's names where they have a pair.
    state: Mapping[str, Tensor]
    # The inputs and parameters whose gradients count.
    differentiated: Sequence[str]
    device: torch.device | None = None

    def place(self, case: Case, margin: int = 0, fill: int = POISON) -> dict[str, Placed]:
        return {
            name: place(values, case.layout(name, values), self._device(name), margin, fill)
            for name, values in case.tensors.items()
        }

    def _device(self, name: str) -> torch.device:
        return self.device or self.arguments.examples[name].device

    def _differentiates(self, case: Case) -> bool:
        return bool(self.differentiated) and not case.is_kind("no-grad")

    def _inputs(
        self, case: Case, placed: Mapping[str, Placed]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """What to pass, and the tensors with respect to which to differentiate."""
        inputs, handles = {name: item.tensor for name, item in placed.items()}, {}
        for name in self.differentiated if self._differentiates(case) else ():
            if name in inputs:
                tensor = inputs[name]
                handles[name] = tensor.new_zeros(()).expand(tensor.shape).requires_grad_()
                inputs[name] = _Input.apply(handles[name], [tensor])  # type: ignore[no-untyped-call]
            elif name in self.state and self.state[name].requires_grad:
                handles[name] = self.state[name]
        return inputs, handles

    def _forward(self, inputs: Mapping[str, Tensor]) -> object:
        args, kwargs = self.arguments.with_tensors(inputs)
        return self.function(*args, **kwargs)


def _backward(
    outputs: Mapping[str, Tensor],
    handles: Mapping[str, Tensor],
    cotangents: Mapping[str, Tensor],
    optional: Collection[str] = (),
) -> dict[str, Tensor]:
    """An input that no output depends on has a gradient of zero, or none if it is `optional`."""
    if not cotangents or not handles:
        return {}
    found = torch.autograd.grad(
        [outputs[name] for name in cotangents],
        list(handles.values()),
        list(cotangents.values()),
        allow_unused=True,
    )
    return {
        gradient_name(name): torch.zeros_like(handle) if gradient is None else gradient
        for (name, handle), gradient in zip(handles.items(), found, strict=True)
        if gradient is not None or name not in optional
    }


def _placed_cotangents(
    case: Case, values: Mapping[str, Tensor], outputs: Mapping[str, Tensor], margin: int, fill: int
) -> dict[str, Placed]:
    return {
        name: place(
            tensor.to(outputs[name].dtype),
            case.layout(cotangent_name(name), tensor),
            outputs[name].device,
            margin,
            fill,
        )
        for name, tensor in values.items()
    }


class Reference(Function):
    # Only once it is needed, since a mode slows every op and changes the path of some.
    _widening: Callable[[], AbstractContextManager[object]] = nullcontext

    def run_plainly(self, case: Case, draw: DrawCotangents) -> Outcome:
        """In its own dtypes, as its author would."""
        try:
            with self._widening():
                return self._run_plainly(case, draw)
        except NotImplementedError:
            if self._widening is Widening:
                raise
        self._widening = Widening
        return self.run_plainly(case, draw)

    def _run_plainly(self, case: Case, draw: DrawCotangents) -> Outcome:
        with (
            torch.set_grad_enabled(self._differentiates(case)),
            holding(self.state, case.state),
            _full_float32(),
        ):
            inputs, handles = self._inputs(case, self.place(case))
            versions = {name: tensor._version for name, tensor in inputs.items()}
            outputs = _named_tensors(self._forward(inputs))
            changed = [name for name, tensor in inputs.items() if tensor._version != versions[name]]
            results = outputs | {after_name(name): inputs[name] for name in changed}
            wanting = {name: output for name, output in results.items() if output.requires_grad}
            cotangents = draw(wanting) if case.cotangents is None else case.cotangents
            placed = _placed_cotangents(case, cotangents, results, 0, POISON)
            results |= _backward(results, handles, {n: item.tensor for n, item in placed.items()})
            copies = {name: result.detach().clone() for name, result in results.items()}
        return Outcome(copies, list(outputs), cotangents, changed)

    def run_within(
        self, case: Case, plain: Outcome, context: AbstractContextManager[None]
    ) -> dict[str, Tensor]:
        with torch.set_grad_enabled(self._differentiates(case)), holding(self.state, case.state):
            inputs, handles = self._inputs(case, self.place(case))
            placed = _placed_cotangents(case, plain.cotangents, plain.results, 0, POISON)
            with self._widening(), context:
                results = _named_tensors(self._forward(inputs))
                results |= {after_name(name): inputs[name] for name in plain.changed}
                results |= _backward(results, handles, {n: p.tensor for n, p in placed.items()})
                # A result may be a view of a parameter, which is about to be set back.
                stored = {id(tensor.untyped_storage()) for tensor in self.state.values()}
                return {
                    name: result.clone() if id(result.untyped_storage()) in stored else result
                    for name, result in results.items()
                }


@dataclass
class Kernel(Function):
    # The reference's values for the parameters in which the two differ.
    own_state: Mapping[str, Tensor] = field(default_factory=dict)
    # The reference's parameters that have no pair. A function may use those very tensors, or not.
    borrowed: Collection[str] = ()
    # The shapes of the inputs on which it has kept within its buffers.
    _fitting: set[tuple[torch.Size, ...]] = field(default_factory=set, init=False)
    # Entered around each call, with the name of its case.
    watch: Callable[[str], AbstractContextManager[object]] = nullcontext
    interpreter: Record = field(default_factory=Record)

    def margin(self, case: Case) -> int:
        """At new shapes, enough that a kernel which takes them for the example's harms nothing."""
        if _shapes(case) in self._fitting:
            return _SMALLEST_MARGIN
        largest = max(t.numel() * t.element_size() for t in self.arguments.examples.values())
        return max(1 << (largest - 1).bit_length(), _SMALLEST_MARGIN)

    def run(
        self,
        case: Case,
        plain: Outcome,
        fills: Fills = Fills(),
        placed: Mapping[str, Placed] | None = None,
    ) -> Outcome:
        """Its results, under the names of the reference's in `plain`."""
        margin = self.margin(case)
        placed = dict(placed or self.place(case, margin, fills.margins))
        allocations = Allocations(margin, fills.allocated)
        session = Session(self.interpreter, fills.margins)
        values = {n: v for n, v in {**self.own_state, **case.state}.items() if n in self.state}
        with torch.set_grad_enabled(self._differentiates(case)), holding(self.state, values):
            inputs, handles = self._inputs(case, placed)
            before = {name: item.storage.clone() for name, item in placed.items()}
            parameters = {
                name: tensor.detach().clone()
                for name, tensor in self.state.items()
                if isinstance(tensor, torch.nn.Parameter)
            }
            with self._calling(case, allocations, session):
                returned = self._forward(inputs)
            outputs = _like(plain, _named_tensors(returned))
            outputs |= {after_name(name): inputs[name] for name in plain.changed}
            results = {name: output.detach().clone() for name, output in outputs.items()}
            _require_comparable(plain, outputs)
            incoming = _placed_cotangents(case, plain.cotangents, outputs, margin, fills.margins)
            for name, item in incoming.items():
                placed[cotangent_name(name)] = item
                before[cotangent_name(name)] = item.storage.clone()
            if incoming:
                with self._calling(case, allocations, session):
                    cotangents = {name: item.tensor for name, item in incoming.items()}
                    found = _backward(outputs, handles, cotangents, self.borrowed)
                results |= {name: gradient.detach().clone() for name, gradient in found.items()}
            outcome = Outcome(results, plain.outputs, plain.cotangents)
            outcome.changed = [
                n for n, old in parameters.items() if not same_bits(self.state[n], old)
            ]
        outcome.overrun = session.overrun
        _note_writes(outcome, placed, before)
        if (shape := allocations.overrun()) is not None:
            outcome.overrun = f"a buffer of shape {tuple(shape)} that it allocated"
        if outcome.overrun is None:
            self._fitting.add(_shapes(case))
        return outcome

    @contextmanager
    def _calling(self, case: Case, allocations: Allocations, session: Session) -> Iterator[None]:
        with self.watch(case.name), session.active():
            try:
                with allocations:
                    yield
                for device in {self._device(name) for name in case.tensors}:
                    if device.type != "cpu":
                        torch.accelerator.synchronize(device)
            except (Exception, SystemExit) as error:
                raise missing_gpu(error) or KernelRaised(error) from error


def _shapes(case: Case) -> tuple[torch.Size, ...]:
    return tuple(values.shape for values in case.tensors.values())


def _note_writes(
    outcome: Outcome, placed: Mapping[str, Placed], before: Mapping[str, Tensor]
) -> None:
    for name, (tensor, storage) in placed.items():
        if torch.equal(storage, before[name]):
            continue
        old = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        old.set_(
            before[name].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        if not same_bits(tensor, old):
            outcome.changed.append(name)
            Placed(old, before[name]).write(tensor)
        if not torch.equal(storage, before[name]):
            outcome.overrun = f"`{name}`"


def _named_tensors(returned: object, name: str = "output") -> dict[str, Tensor]:
    if returned is None:
        return {}
    if isinstance(returned, Mapping):
        parts = {f"{name}[{key!r}]": value for key, value in returned.items()}
    elif isinstance(returned, list | tuple):
        parts = {f"{name}[{position}]": value for position, value in enumerate(returned)}
    elif isinstance(returned, Tensor):
        if returned.layout != torch.strided or returned.is_nested or returned.is_meta:
            raise Malformed(f"{name} is sparse, nested or without data")
        return {name: returned}
    elif isinstance(returned, numbers.Number | np.generic):
        return {name: torch.tensor(np.asarray(returned))}
    elif hasattr(returned, "__dlpack__"):
        return {name: torch.utils.dlpack.from_dlpack(returned)}
    else:
        raise Malformed(f"{name} is a {type(returned).__name__}, and not a tensor")
    return {n: t for part, value in parts.items() for n, t in _named_tensors(value, part).items()}


def _like(plain: Outcome, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Paired by name where the names agree, and otherwise in order."""
    if set(outputs) == set(plain.outputs):
        return {name: outputs[name] for name in plain.outputs}
    if len(outputs) != len(plain.outputs):
        counts = f"{len(outputs)} tensor{'s' * (len(outputs) != 1)}"
        raise Malformed(f"it returns {counts}, and the reference {len(plain.outputs)}")
    return dict(zip(plain.outputs, outputs.values(), strict=True))


def _require_comparable(plain: Outcome, outputs: Mapping[str, Tensor]) -> None:
    for name, output in outputs.items():
        if output.shape != (wanted := plain.results[name].shape):
            shapes = f"{tuple(output.shape)}, and the reference's {tuple(wanted)}"
            raise Malformed(f"{name} has the shape {shapes}")
        if name in plain.cotangents and not output.requires_grad:
            raise Malformed(
                f"{name} has no gradient, and the reference's has; if it needs none, pass None "
                "for it in grad_outputs"
            )


@contextmanager
def _full_float32() -> Iterator[None]:
    """A reference's own errors excuse a kernel's, so a global switch to TF32 must not reach it."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        for ops in (
            backends.cuda.matmul,
            *(getattr(backends.cudnn, name) for name in ("conv", "rnn")),
            *(getattr(backends.mkldnn, name) for name in ("matmul", "conv", "rnn")),
        ):
            if ops.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, ops, "fp32_precision", ops.fp32_precision)
                ops.fp32_precision = "ieee"
        yield
