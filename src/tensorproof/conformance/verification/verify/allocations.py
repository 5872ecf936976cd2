"""Watching the memory that a kernel allocates through torch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from tensorproof.conformance.verification.bounds.kinds import UNINITIALIZED
from tensorproof.conformance.verification.verify.layouts import Layout, extent

_ZEROED = ("zeros", "zeros_like", "new_zeros")
# Not the inputs' margin, which a kernel that reads too far would copy here unnoticed.
_MARGIN_BYTE = 0xA5
# Margins are kept until the call ends, so a loop of allocations cannot have them all.
_MOST_MARGINS = 64


class Allocations(TorchDispatchMode):
    """Fills each `torch.empty` with `fill`, and puts a margin after each new buffer.

    Without the first, an element that is never written may hold an earlier, right answer.
    """

    supports_higher_order_operators = True

    def __init__(self, margin: int, fill: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._margin, self._fill = margin, fill
        self._margins: list[tuple[Tensor, torch.Size]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a compiled kernel would silently run uncompiled."""
        return True

    def overrun(self) -> torch.Size | None:
        """The shape of a buffer past whose end the kernel wrote."""
        written = (shape for margin, shape in self._margins if (margin != _MARGIN_BYTE).any())
        return next(written, None)

    def _release(self, resized: object) -> None:
        """A buffer that has grown into its margin has none."""
        if isinstance(resized, Tensor) and resized.layout == torch.strided:
            layout = Layout(resized.stride(), int(resized.storage_offset()))
            end, storage = (
                extent(resized.shape, layout) * resized.element_size(),
                resized.untyped_storage(),
            )
            self._margins = [
                (margin, shape)
                for margin, shape in self._margins
                if margin.untyped_storage() is not storage or end <= margin.storage_offset()
            ]

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        if func.namespace not in ("aten", "prims") and (keys := _backend_keys(args, func)):
            with self:  # The body of a custom op allocates too.
                return func.redispatch(keys, *args, **kwargs)
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        if func._schema.is_mutable and (name.startswith("resize") or "out" in kwargs):
            self._release(result)
        is_new = (name in UNINITIALIZED or name in _ZEROED) and not func._schema.is_mutable
        if not is_new or type(result) is not Tensor or result.layout != torch.strided:
            return result
        if not result.numel() or result.is_meta or result.is_quantized or kwargs.get("pin_memory"):
            return result
        size = result.untyped_storage().nbytes()
        margin = self._margin if len(self._margins) < _MOST_MARGINS else 0
        storage = torch.empty(size + margin, dtype=torch.uint8, device=result.device)
        storage[:size] = 0 if name in _ZEROED else self._fill
        if margin:
            self._margins.append((storage[size:].fill_(_MARGIN_BYTE), result.shape))
        return result.set_(storage.untyped_storage(), 0, result.shape, result.stride())


def _backend_keys(args: Sequence[Any], func: OpOverload) -> torch._C.DispatchKeySet | None:
    """What takes a call straight to its device's kernel, past this mode."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not tensors or any(type(t) not in (Tensor, torch.nn.Parameter) for t in tensors):
        return None
    device = next((t.device.type for t in tensors if not t.is_cpu), "cpu")
    key = getattr(torch._C.DispatchKey, device.upper(), None)
    return None if key is None else torch._C.DispatchKeySet(key)
