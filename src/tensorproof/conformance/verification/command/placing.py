"""Sending tensors to another device than the one that a user's code names."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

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
