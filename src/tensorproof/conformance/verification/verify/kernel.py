"""Calling the kernel, and seeing what it does to memory that is not its to change."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tensorproof.conformance.verification.bounds.shadows import NoBound
from tensorproof.conformance.verification.verify.allocations import Allocations
from tensorproof.conformance.verification.verify.calls import (
    Function,
    Malformed,
    OtherShape,
    Outcome,
    after_name,
    gradients_of,
    named_tensors,
    placed_cotangents,
)
from tensorproof.conformance.verification.verify.case import Case, cotangent_name
from tensorproof.conformance.verification.verify.interpreter.errors import missing_gpu
from tensorproof.conformance.verification.verify.interpreter.record import Record
from tensorproof.conformance.verification.verify.interpreter.session import Session
from tensorproof.conformance.verification.verify.layouts import POISON, Placed, same_bits
from tensorproof.conformance.verification.verify.modules import attributes_kept, holding, state_of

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
    # Its own names for the reference's parameters and buffers.
    pairs: Mapping[str, str] = field(default_factory=dict)
    # Those that have no pair. A function may use those very tensors, or not.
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
        meanwhile: Case | None = None,
    ) -> Outcome:
        """Its results, under the names of the reference's in `plain`.

        It is called on `meanwhile` too, before its outputs are read and its backward pass is run.
        """
        margin = self.margin(case)
        placed = dict(placed or self.place(case, margin, fills.margins))
        allocations = Allocations(margin, fills.allocated)
        session = Session(self.interpreter, fills.margins)
        values = {n: v for n, v in {**self.own_state, **case.state}.items() if n in self.state}
        with (
            torch.set_grad_enabled(self._differentiates(case)),
            holding(self.state, values) as state,
            attributes_kept(self.function, only_state=True),
        ):
            inputs, handles = self._inputs(case, placed)
            before = {name: item.storage.clone() for name, item in placed.items()}
            forms = {name: _form(tensor) for name, tensor in inputs.items()}
            with self._calling(case, allocations, session):
                returned = self._forward(inputs)
            if reshaped := [name for name, form in forms.items() if _form(inputs[name]) != form]:
                if reshaped[0] not in plain.changed:
                    raise Malformed(f"it changes the shape or the strides of `{reshaped[0]}`")
                placed = {name: item for name, item in placed.items() if name not in reshaped}
            outputs = _like(plain, named_tensors(returned))
            outputs |= {after_name(name): inputs[name] for name in plain.changed if name in inputs}
            updated = self._updated(state) if set(plain.changed) - set(inputs) else {}
            if meanwhile is not None:
                others, _ = self._inputs(meanwhile, self.place(meanwhile, margin))
                with self._calling(case, allocations, session):
                    self._forward(others)
            outputs |= {
                after_name(name): updated[name] for name in plain.changed if name in updated
            }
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
            learnt = [n for n in self.state if isinstance(self.state[n], torch.nn.Parameter)]
            changed = [name for name in learnt if not same_bits(self.state[name], state[name])]
        outcome = Outcome(results, plain.outputs, plain.cotangents, changed)
        outcome.overrun = session.overrun
        _note_writes(outcome, placed, before)
        if (shape := allocations.overrun()) is not None:
            outcome.overrun = f"a buffer of shape {tuple(shape)} that it allocated"
        if outcome.overrun is None:
            self._fitting.add(_shapes(case))
        return outcome

    def _updated(self, before: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Its state if it has changed any. One that keeps no running means is not held to them."""
        own = state_of(self.function)
        now = {
            name: own[self.pairs[name]] if name in self.pairs else t
            for name, t in self.state.items()
        }
        if all(same_bits(tensor, before[name]) for name, tensor in now.items()):
            now = {n: t for n, t in now.items() if isinstance(t, torch.nn.Parameter)}
        return {
            name: tensor.detach().clone()
            for name, tensor in now.items()
            if name not in self.borrowed or not same_bits(tensor, before[name])
        }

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
                if "use_reentrant=True" in str(error) and isinstance(error, RuntimeError):
                    raise NoBound(
                        "autograd.grad cannot go through the kernel's reentrant checkpoint; "
                        "give it use_reentrant=False"
                    ) from error
                raise missing_gpu(error) or KernelRaised(error) from error


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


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
    if not plain.outputs:  # The reference only fills its arguments.
        return {}
    if all(name.startswith("output['") for name in (*outputs, *plain.outputs)) and outputs:
        raise Malformed(
            f"it returns {', '.join(outputs)}, and the reference {', '.join(plain.outputs)}"
        )
    if len(outputs) != len(plain.outputs):
        counts = f"{len(outputs)} tensor{'s' * (len(outputs) != 1)}"
        raise Malformed(f"it returns {counts}, and the reference {len(plain.outputs)}")
    return dict(zip(plain.outputs, outputs.values(), strict=True))


def _require_comparable(plain: Outcome, outputs: Mapping[str, Tensor]) -> None:
    for name, output in outputs.items():
        if output.shape != (wanted := plain.results[name].shape):
            shapes = f"{tuple(output.shape)}, and the reference's {tuple(wanted)}"
            raise OtherShape(f"{name} has the shape {shapes}")
        if name in plain.cotangents and not output.requires_grad:
            raise Malformed(
                f"{name} has no gradient, and the reference's has; if it needs none, pass None "
                "for it in grad_outputs"
            )
