"""A window's queries in blocks, each with the keys that it can see, as rows of a larger batch.

So a body's cost follows the window and not the context.
"""

from tensorproof.kernels.ops.creation import arange, full, zeros
from tensorproof.kernels.ops.elementwise import maximum
from tensorproof.kernels.ops.indexing import index_add, index_select, take_along_axis
from tensorproof.kernels.ops.layout import broadcast_to, concat, permute, reshape
from tensorproof.kernels.tensor import Tensor

# A block's scores are wasted in proportion to its size, and its keys are copied once more.
_MOST_QUERIES = 128
_SWAPPED = (0, 2, 1, 3, 4)


def _sizes(queries: int, window: int) -> tuple[int, int, int]:
    """The number of blocks, and the queries and the keys of each."""
    count = max(-(-queries // _MOST_QUERIES), 1)
    size = -(-queries // count)
    return count, size, size + window - 1


def blocks_pay(queries: int, keys: int, window: int | None) -> bool:
    """Whether a block's keys are few enough to be worth copying. Never so for a block itself."""
    return window is not None and queries > 0 and 3 * _sizes(queries, window)[2] <= 2 * keys


def live_keys(k: Tensor, key_length: Tensor | None) -> Tensor:
    """As `[batch or 1, 1, 1, 1]`."""
    if key_length is None:
        return full((1, 1, 1, 1), k.shape[2], device=k.device)
    # Selecting, unlike casting, refuses a length that is out of range.
    return index_select(arange(k.shape[2] + 1, device=k.device), key_length)[:, None, None, None]


class Blocks:
    """The first block is filled up from the front with queries of zeros."""

    def __init__(self, q: Tensor, k: Tensor, key_length: Tensor | None, window: int) -> None:
        (batch, key_heads, keys, _), device = k.shape, k.device
        self._batch, self._queries = batch, q.shape[2]
        self._count, self._size, span = _sizes(self._queries, window)
        self._padding = self._count * self._size - self._queries
        live = broadcast_to(live_keys(k, key_length), (batch, 1, 1, 1))
        later = arange(self._count, device=device)[::-1, None, None] * self._size
        end = maximum(live - later, 0)
        start = maximum(end - span, 0)
        self.key_length = reshape(end - start, (batch * self._count,))
        # Only the padding would see a key before the first query's window, which may be NaN.
        first = live - (self._queries + window - 1)
        self._positions = maximum(start + arange(span, device=device), first)
        heads = reshape(arange(batch * key_heads, device=device), (batch, 1, key_heads, 1))
        self._rows = reshape(heads * keys + self._positions, (batch * self._count, key_heads, span))

    def of_queries(self, x: Tensor) -> Tensor:
        batch, heads, _, width = x.shape
        if self._padding:
            x = concat([zeros((batch, heads, self._padding, width), x.dtype, x.device), x], 2)
        blocks = permute(reshape(x, (batch, heads, self._count, self._size, width)), _SWAPPED)
        return reshape(blocks, (batch * self._count, heads, self._size, width))

    def to_queries(self, x: Tensor) -> Tensor:
        _, heads, size, width = x.shape
        blocks = permute(reshape(x, (self._batch, self._count, heads, size, width)), _SWAPPED)
        whole = reshape(blocks, (self._batch, heads, self._count * size, width))
        return whole[:, :, self._padding :]

    def of_keys(self, x: Tensor) -> Tensor:
        batch, heads, keys, width = x.shape
        return index_select(reshape(x, (batch * heads * keys, width)), self._rows)

    def to_keys(self, x: Tensor, like: Tensor) -> Tensor:
        """For each key, the sum over the blocks that hold it."""
        batch, heads, keys, width = like.shape
        none = zeros((batch * heads * keys, width), x.dtype, x.device)
        return reshape(index_add(none, self._rows, x), like.shape)

    def of_mask(self, mask: Tensor | None, keys: int) -> Tensor | None:
        if mask is None:
            return None
        mask = reshape(mask, (1,) * (4 - mask.ndim) + mask.shape)
        batch, count, heads, size = self._batch, self._count, mask.shape[1], 1
        if mask.shape[2] == 1:
            mask = mask[:, None]
        else:
            size = self._size
            rows = arange(-self._padding, self._queries, device=mask.device)
            mask = permute(
                index_select(mask, reshape(maximum(rows, 0), (count, size)), 2), _SWAPPED
            )
        shape, span = (batch, count, heads, size), self._positions.shape[3]
        positions = broadcast_to(self._positions[:, :, None], (*shape, span))
        taken = take_along_axis(broadcast_to(mask, (*shape, keys)), positions)
        return reshape(taken, (batch * count, heads, size, span))
