"""The memory that a launch may touch. A stray pointer would otherwise end the process."""

import numpy as np
import torch
from numpy.typing import NDArray

Addresses = NDArray[np.uint64]
Mask = NDArray[np.bool_]


class Memory:
    def __init__(self, kernel: str, fill: int) -> None:
        self._kernel, self.fill = kernel, fill
        # By the address of each argument's storage: that storage, and the same on the host.
        self._storages: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._spans: list[tuple[int, int]] = []
        # A kernel that makes pointers from integers may reach tensors that it was not given.
        self.is_known = True
        self.overrun: str | None = None
        self.accesses = 0

    def add(self, tensor: torch.Tensor) -> int:
        """The address of its first element, on the host."""
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._storages:
            host = storage.cpu()  # type: ignore[no-untyped-call]
            self._storages[storage.data_ptr()] = storage, host
            self._spans.append((host.data_ptr(), host.data_ptr() + host.nbytes()))
        start = self._storages[storage.data_ptr()][1].data_ptr()
        return start + int(tensor.storage_offset()) * tensor.element_size()

    def copy_back(self) -> None:
        for storage, host in self._storages.values():
            if storage.device.type != "cpu":
                storage.copy_(host)

    def strays(self, addresses: Addresses, mask: Mask, size: int) -> Mask | None:
        """The accesses of `size` bytes that lie in no argument, if there are any."""
        self.accesses += 1
        if not self.is_known:
            return None
        low, high = int(addresses.min()), int(addresses.max()) + size
        if any(start <= low and high <= end for start, end in self._spans):
            return None
        outside = np.broadcast_to(mask, addresses.shape).copy()
        for start, end in self._spans:
            outside &= (addresses < start) | (addresses > max(end - size, 0))
        return outside if outside.any() else None

    def writable(self, addresses: Addresses, mask: Mask, size: int) -> Mask:
        """`mask` without the stray stores, which are noted."""
        if (strays := self.strays(addresses, mask, size)) is None:
            return mask
        self.overrun = f"the tensors that it gives {self._kernel}"
        return mask & ~strays
