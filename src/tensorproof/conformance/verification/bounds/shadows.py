"""The float64 values that stand behind the tensors of a running reference."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from tensorproof.conformance.verification.bounds.noise import coarsest


class NoBound(Exception):
    """The reference does something from which no bound can be derived."""


def is_real_valued(value: object) -> bool:
    """Whether it is a tensor that can be rounded: a float or a complex one."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


@dataclass
class Shadow:
    """One storage in float64. Lane 0 is exact, and each other lane is one sample of rounding.

    A shadow has the layout of its storage, so views and aliases need no work.
    """

    dtype: torch.dtype
    lanes: list[Tensor]
    # The coarsest 16-bit dtype of the values from which this was computed.
    narrow: torch.dtype | None
    # The lanes before a cast. A cast that ends the reference is the result's one rounding.
    uncast: list[Tensor] | None = None
    is_shared: bool = False
    # It comes from float32 state, such as master weights, which no level rounds to 16 bits.
    is_wide: bool = False

    @property
    def is_exact(self) -> bool:
        return len(self.lanes) == 1

    def view(self, tensor: Tensor, lane: int) -> Tensor:
        return laid_out(self.lanes[0 if self.is_exact else lane], tensor)

    def make_writable(self, lanes: int) -> None:
        if self.is_shared:
            self.lanes = [lane.clone() for lane in self.lanes]
        self.lanes = self.lanes + [self.lanes[0].clone() for _ in range(lanes - len(self.lanes))]
        self.uncast, self.is_shared = None, False


def laid_out(flat: Tensor, tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        flat = flat[: len(flat) // 2 * 2].view(torch.complex128)
    view = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    if tensor.is_conj():
        view = view.conj()
    return torch._neg_view(view) if tensor.is_neg() else view


def stored_count(tensor: Tensor) -> int:
    """The real numbers in its storage."""
    return tensor.untyped_storage().nbytes() // tensor.dtype.to_real().itemsize


def flattened(values: Tensor, tensor: Tensor) -> Tensor:
    """A new result, as a lane of the storage of `tensor`."""
    count = stored_count(tensor)
    if (
        values.dtype == torch.float64
        and not tensor.is_complex()
        and not values.is_neg()
        and (values.stride(), values.storage_offset()) == (tensor.stride(), tensor.storage_offset())
        and stored_count(values) == count
    ):
        return values.as_strided((count,), (1,), 0)
    flat = torch.zeros(count, dtype=torch.float64, device=tensor.device)
    laid_out(flat, tensor).copy_(values)
    return flat


class Shadows:
    """The shadow of each storage, for as long as that storage lives."""

    def __init__(self) -> None:
        self._shadows: dict[int, tuple[weakref.ref[torch.UntypedStorage], Shadow, int]] = {}
        self._live = 0
        self.peak = 0
        self.total = 0

    def find(self, tensor: Tensor) -> Shadow | None:
        if tensor.layout != torch.strided:
            raise NoBound(f"the reference uses a tensor with the layout {tensor.layout}")
        entry = self._shadows.get(id(tensor.untyped_storage()))
        if entry is None:
            return None
        shadow = entry[1]
        if (missing := stored_count(tensor) - len(shadow.lanes[0])) > 0:  # It was resized.
            shadow.lanes = [torch.cat([lane, lane.new_zeros(missing)]) for lane in shadow.lanes]
        return shadow if shadow.dtype == tensor.dtype.to_real() else None

    def of(self, tensor: Tensor) -> Shadow:
        """A tensor that no op of the reference has made is exact."""
        if (shadow := self.find(tensor)) is not None:
            return shadow
        dtype = tensor.dtype.to_real()
        stored = torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())
        lane = stored.to(torch.float64, copy=True)
        return self.put(tensor, Shadow(dtype, [lane], coarsest([dtype])))

    def put(self, tensor: Tensor, shadow: Shadow) -> Shadow:
        storage, count = tensor.untyped_storage(), len(shadow.lanes[0])
        key = id(storage)
        self._forget(key)
        self._shadows[key] = (weakref.ref(storage, lambda _: self._forget(key)), shadow, count)
        self._live += count
        self.total += count
        self.peak = max(self.peak, self._live)
        return shadow

    def stored_under(self, tensor: Tensor) -> Shadow | None:
        """That of its storage, whichever dtype it reads that as."""
        entry = self._shadows.get(id(tensor.untyped_storage()))
        return entry[1] if entry else None

    def forget(self, tensor: Tensor) -> None:
        self._forget(id(tensor.untyped_storage()))

    def clear(self) -> None:
        self._shadows.clear()

    def _forget(self, key: int) -> None:
        if (entry := self._shadows.pop(key, None)) is not None:
            self._live -= entry[2]
