"""Sending tensors to another device than the one that a user's code names."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LIBRARIES = ("torch", "triton", "tensorproof")
_MOVES = {Tensor.cuda: "cuda", Tensor.cpu: "cpu"}


class Redirected(TorchFunctionMode):
    """Within it, a tensor that is meant for a device of one of `kinds` goes to `target`."""

    def __init__(self, target: str, *kinds: str) -> None:
        self._target, self._kinds = torch.device(target), kinds
        self.was_needed = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = dict(kwargs or {})
        if _MOVES.get(func) in self._kinds:
            self.was_needed = True
            return args[0].to(self._target)
        if "device" in kwargs:
            kwargs["device"] = self._device(kwargs["device"])
        if func is Tensor.to or func is torch._C._nn._parse_to:
            args = [self._device(argument) for argument in args]
        return func(*args, **kwargs)

    def _device(self, named: object) -> object:
        if isinstance(named, str | torch.device) and str(named).partition(":")[0] in self._kinds:
            self.was_needed = True
            return self._target
        return named


class AsIfOnCuda(Redirected):
    """For a Triton kernel's launcher, which asks for a GPU that the interpreter does without."""

    def __init__(self) -> None:
        super().__init__("cpu", "cuda")

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func == Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            # The frames between are other modes. The libraries' own code must get the truth.
            frame = sys._getframe(1)
            while frame.f_code.co_name == "__torch_function__" and frame.f_back:
                frame = frame.f_back
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
                return True
        return super().__torch_function__(func, types, args, kwargs)


def as_if_on_cuda(kernel: Callable[..., object]) -> Callable[..., object]:
    if isinstance(kernel, torch.nn.Module):
        kernel.forward = as_if_on_cuda(kernel.forward)
        return kernel

    @wraps(kernel, updated=())
    def launch(*args: object, **kwargs: object) -> object:
        with AsIfOnCuda():
            return kernel(*args, **kwargs)

    return launch
