"""Rows in groups of one size, each of one expert, so that batched products can serve any routing.

Every shape follows from the operands' shapes, so nothing is read back to the host. Padding at most
doubles the rows, and there are at most twice as many groups as experts in use can be.
"""

from collections.abc import Callable
from typing import NamedTuple

from tensorproof.kernels import dtypes
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.ops import elementwise
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.creation import iota, ones, zeros
from tensorproof.kernels.ops.indexing import index_add, index_select
from tensorproof.kernels.ops.layout import concat, reshape
from tensorproof.kernels.ops.linalg import matmul
from tensorproof.kernels.ops.order import argsort
from tensorproof.kernels.ops.quantized import widest
from tensorproof.kernels.ops.reductions import cumsum
from tensorproof.kernels.tensor import Tensor

WEIGHTS_AT_ONCE = 1 << 22
"""How many weights are gathered at a time, unless one matrix has more."""


class Groups(NamedTuple):
    """A choice is one element of `experts`. They count in row-major order."""

    owners: Tensor  # [groups]: each one's expert, which is always one in use
    choices: Tensor  # [groups, rows]: what each place holds, or -1
    places: Tensor | None  # [choices]: where each lies, or None if they are in order

    @classmethod
    def of(cls, experts: Tensor, num_experts: int) -> "Groups":
        count, device = experts.size, experts.device
        # Looking the experts up is what refuses those out of range, on the device.
        chosen = reshape(index_select(iota(num_experts, device), experts), (count,))
        in_order = iota(count, device)
        rows = count // max(num_experts, 1)
        if rows < 2:
            return cls(chosen, reshape(in_order, (count, 1)), None)

        def scattered(size: int, at: Tensor, values: Tensor) -> Tensor:
            return index_add(zeros(size, dtypes.int64, device), at, values)

        loads = scattered(num_experts, chosen, ones(count, dtypes.int64, device))
        padding = -loads % rows
        order = argsort(chosen)
        ahead = index_select(cumsum(padding, 0) - padding, chosen)
        places = scattered(count, order, in_order) + ahead
        groups = (count + num_experts * (rows - 1)) // rows
        choices = reshape(scattered(groups * rows, places, in_order + 1) - 1, (groups, rows))
        return cls(index_select(chosen, elementwise.maximum(choices[:, 0], 0)), choices, places)

    def gathered(self, x: Tensor, *, padded_with_zeros: bool = False) -> Tensor:
        """[groups, rows, K] from [rows of x, K], of which each serves as many choices."""
        count = self.choices.size if self.places is None else self.places.size
        at = elementwise.maximum(self.choices, 0) // max(count // max(x.shape[0], 1), 1)
        rows = index_select(x, at)
        if self.places is None or not padded_with_zeros:
            return rows
        return elementwise.where(self.choices[..., None] < 0, 0, rows)

    def product(
        self, x: Tensor, matrices_of: Callable[[Tensor], Tensor], width: int, dtype: DType
    ) -> Tensor:
        """[choices, width]. `matrices_of` gives [n, K, width] for n experts."""
        rows, (groups, per_group) = self.gathered(x), self.choices.shape
        step = max(WEIGHTS_AT_ONCE // max(x.shape[1] * width, 1), 1)
        parts = [
            matmul(
                rows[first : first + step], matrices_of(self.owners[first : first + step]), dtype
            )
            for first in range(0, max(groups, 1), step)
        ]
        y = reshape(parts[0] if len(parts) == 1 else concat(parts), (groups * per_group, width))
        return y if self.places is None else index_select(y, self.places)

    def outer_products(self, g: Tensor, x: Tensor, num_experts: int, dtype: DType) -> Tensor:
        """[experts, N, K]: for each, the sum over its choices of `g`'s row times `x`'s."""
        # Both, since zero times another row's infinity is NaN.
        left, right = (self.gathered(side, padded_with_zeros=True) for side in (g, x))
        groups, width, wide = self.owners.size, x.shape[1], widest(g.dtype, x.dtype, dtype)
        step = max(4 * WEIGHTS_AT_ONCE // max(groups * width, 1), 1)
        parts = []
        for first in range(0, max(g.shape[1], 1), step):
            sums = matmul(left[..., first : first + step].mT, right, wide)
            total = zeros((num_experts, *sums.shape[1:]), wide, x.device)
            parts.append(cast(index_add(total, self.owners, sums), dtype))
        return parts[0] if len(parts) == 1 else concat(parts, 1)
