"""What calls of the kernel and of the reference share: inputs, named results and gradients."""

import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tensorproof.conformance.verification.verify.arguments import Arguments
from tensorproof.conformance.verification.verify.case import Case, cotangent_name
from tensorproof.conformance.verification.verify.layouts import POISON, Placed, place


def gradient_name(name: str) -> str:
    return f"gradient of {name}"


def after_name(name: str) -> str:
    return f"{name} after the call"


class Malformed(Exception):
    """What came back cannot be compared with the reference's results."""


class OtherShape(Malformed):
    """Which may be no fault, where a threshold decides the shape."""


@dataclass
class Outcome:
    # The outputs, the inputs that are meant to change, and the gradients.
    results: dict[str, Tensor]
    outputs: list[str]
    cotangents: Mapping[str, Tensor]
    # The inputs and parameters that it has changed. For a reference, the buffers too.
    changed: list[str] = field(default_factory=list)
    overrun: str | None = None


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


def gradients_of(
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
        gradient_name(name): torch.zeros_like(handle) if gradient is None else gradient.to_dense()
        for (name, handle), gradient in zip(handles.items(), found, strict=True)
        if gradient is not None or name not in optional
    }


def placed_cotangents(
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


def named_tensors(returned: object, name: str = "output") -> dict[str, Tensor]:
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
    return {n: t for part, value in parts.items() for n, t in named_tensors(value, part).items()}
