"""Calling the kernel, and seeing what it does to memory that is not its to change."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tensorproof.conformance.verification.verify.allocations import Allocations
from tensorproof.conformance.verification.verify.calls import (
    Function,
    Malformed,
    Outcome,
    after_name,
    gradients_of,
    named_tensors,
    placed_cotangents,
)
from tensorproof.conformance.verification.verify.case import Case, cotangent_name
from tensorproof.conformance.verification.verify.interpreter.errors import missing_gpu
from tensorproof.conformance.verification.verify.interpreter.session import Record, Session
from tensorproof.conformance.verification.verify.layouts import POISON, Placed, same_bits
from tensorproof.conformance.verification.verify.modules import holding

_SMALLEST_MARGIN = 1 << 18


class KernelRaised(Exception):
    """Its cause is the kernel's own exception, so that none of ours is taken for one."""

    def __init__(self, error: BaseException) -> None:
        lines = str(error).strip().splitlines()
        super().__init__(type(error).__name__ + (f": {lines[0]}" if lines else ""))


@dataclass(frozen=True)
class Fills:
    """The bytes in new memory, and around the inputs. A result may depend on neither."""

    allocated: int = POISON
    margins: int = POISON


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
            outputs = _like(plain, named_tensors(returned))
            outputs |= {after_name(name): inputs[name] for name in plain.changed}
            results = {name: output.detach().clone() for name, output in outputs.items()}
            _require_comparable(plain, outputs)
            incoming = placed_cotangents(case, plain.cotangents, outputs, margin, fills.margins)
            for name, item in incoming.items():
                placed[cotangent_name(name)] = item
                before[cotangent_name(name)] = item.storage.clone()
            if incoming:
                with self._calling(case, allocations, session):
                    cotangents = {name: item.tensor for name, item in incoming.items()}
                    found = gradients_of(outputs, handles, cotangents, self.borrowed)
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
