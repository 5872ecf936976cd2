"""How an input lies in memory, with bytes around it that show a stray read or write."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Every float dtype reads these bytes as NaN.
POISON = 0xFF
# An example's own offset is kept up to this alignment, past which no kernel can tell.
_ALIGNMENT = 256


class Layout(NamedTuple):
    strides: tuple[int, ...]
    offset: int = 0


# A layout for any shape, so that it outlives a change of size.
Arrangement = Callable[[Sequence[int]], Layout]


def _in_order(shape: Sequence[int], outermost_first: Sequence[int]) -> Layout:
    strides, step = [0] * len(shape), 1
    for axis in reversed(outermost_first):
        strides[axis], step = step, step * max(shape[axis], 1)
    return Layout(tuple(strides))


def contiguous(shape: Sequence[int]) -> Layout:
    return _in_order(shape, range(len(shape)))


def _transposed(shape: Sequence[int]) -> Layout:
    axes = list(range(len(shape)))
    return _in_order(shape, axes[:-2] + axes[-2:][::-1])


def _permuted(shape: Sequence[int]) -> Layout:
    """Heads inside time, as attention's operands come, or time outside the batch."""
    axes = list(range(len(shape)))
    return _in_order(shape, axes[:-3] + axes[-3:-1][::-1] + axes[-1:])


def _channels_last(shape: Sequence[int]) -> Layout:
    return _in_order(shape, [0, *range(2, len(shape)), 1]) if len(shape) > 3 else contiguous(shape)


def _sliced(shape: Sequence[int]) -> Layout:
    """The second half of wider rows, as from `chunk`."""
    return Layout(contiguous([*shape[:-1], 2 * shape[-1]]).strides, shape[-1])


def _stepped(shape: Sequence[int]) -> Layout:
    return Layout(tuple(2 * stride for stride in contiguous(shape).strides))


def _unaligned(shape: Sequence[int]) -> Layout:
    return Layout(contiguous(shape).strides, 1)


def broadcast(shape: Sequence[int]) -> Layout:
    return Layout((0, *contiguous(shape[1:]).strides))


def constant(shape: Sequence[int]) -> Layout:
    """The gradient that `sum().backward()` passes on."""
    return Layout((0,) * len(shape))


ARRANGEMENTS: dict[str, Arrangement] = {
    "contiguous": contiguous,
    "transposed": _transposed,
    "sliced": _sliced,
    "stepped": _stepped,
    "permuted": _permuted,
    "channels-last": _channels_last,
    "unaligned": _unaligned,
}


def arrangement_of(example: Tensor) -> Arrangement:
    """Its own layout at its own shape, and otherwise its order of axes."""
    offset = int(example.storage_offset()) % (_ALIGNMENT // example.element_size())
    own_shape, own = tuple(example.shape), Layout(example.stride(), offset)
    order = sorted(range(example.dim()), key=lambda axis: -own.strides[axis])
    if example.is_contiguous():
        order = list(range(example.dim()))
    return lambda shape: own if tuple(shape) == own_shape else _in_order(shape, order)


def extent(shape: Sequence[int], layout: Layout) -> int:
    """The elements of storage that it needs."""
    spans = ((size - 1) * stride for size, stride in zip(shape, layout.strides, strict=True))
    return layout.offset + (0 if 0 in shape else 1 + sum(spans))


class Placed(NamedTuple):
    tensor: Tensor
    storage: Tensor  # as bytes

    def write(self, values: Tensor) -> None:
        """Along an axis of stride 0, the first values stand for all."""
        first = tuple(slice(None if stride else 1) for stride in self.tensor.stride())
        self.tensor[first].copy_(values[first])


def place(values: Tensor, layout: Layout, device: torch.device, margin: int, fill: int) -> Placed:
    """A copy of `values`, with `fill` in its gaps and in `margin` bytes after it."""
    size = values.element_size()
    count = extent(values.shape, layout) + margin // size
    storage = torch.full((count * size,), fill, dtype=torch.uint8, device=device)
    tensor = torch.empty(0, dtype=values.dtype, device=device)
    tensor.set_(storage.untyped_storage(), layout.offset, values.shape, layout.strides)
    placed = Placed(tensor, storage)
    placed.write(values)
    return placed


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    dense = (t.detach().clone(memory_format=torch.contiguous_format).view(-1) for t in (a, b))
    return torch.equal(*(t.view(torch.uint8).to(a.device) for t in dense))
