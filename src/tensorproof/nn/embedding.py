"""A table of vectors, looked up by id."""

from tensorproof import kernels as tp
from tensorproof.kernels import rules
from tensorproof.kernels.dtypes import INTEGERS, DTypeLike
from tensorproof.kernels.plan import run_for
from tensorproof.kernels.quantized_matrix import Quantized
from tensorproof.nn import arguments, init
from tensorproof.nn.linear import as_dtype_of, bits_text
from tensorproof.nn.module import Module
from tensorproof.nn.state import fill

_IDS = ("Embedding", "ids")  # as the error for an id outside the table names them


class Embedding(Module):
    """The row `padding_idx` starts as zeros, and gets no gradient."""

    out_dtype: tp.DType | None = None
    """That of its rows, if not the weight's. A loaded model keeps a narrow table and wide rows."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_embeddings = arguments.size("Embedding", "num_embeddings", num_embeddings)
        self.embedding_dim = arguments.size("Embedding", "embedding_dim", embedding_dim)
        self.padding_idx = None
        if padding_idx is not None:
            if (
                arguments.size("Embedding", "padding_idx", padding_idx, -num_embeddings)
                >= num_embeddings
            ):
                raise ValueError(f"Embedding: `padding_idx` must be below {num_embeddings}")
            self.padding_idx = padding_idx % num_embeddings
        self.weight = init.new_parameter(
            (num_embeddings, embedding_dim), dtype, device, init.normal_
        )
        if self.padding_idx is not None and not self.weight._is_empty:
            zeros = tp.zeros((1, embedding_dim), dtype, device)
            fill(self.weight, tp.slice_update(self.weight, zeros, self.padding_idx))

    def forward(self, ids: tp.Tensor) -> tp.Tensor:
        if type(ids) is not tp.Tensor or not ids.dtype.is_integer:
            with rules.errors_of("Embedding"):
                rules.require_dtype(rules.spec_of(ids, "ids"), INTEGERS, "ids")
        table, dtype = self.weight._stored(), self.out_dtype or self.weight.dtype
        if isinstance(table, Quantized):
            rows: tp.Tensor = run_for(_IDS, table.select, (ids, dtype))
            return rows
        rows = as_dtype_of(run_for(_IDS, tp.index_select, (table, ids)), dtype)
        if self.padding_idx is None:
            return rows
        is_padding = tp.cast(ids, tp.int64)[..., None] == self.padding_idx
        return tp.where(is_padding, tp.stop_gradient(rows), rows)

    def _move_own(self, device: str | None, dtype: tp.DType | None) -> None:
        super()._move_own(device, dtype)
        self.out_dtype = self.out_dtype and (dtype or self.out_dtype)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}{bits_text(self.weight)}"
