"""The frame that decoder-only transformers share."""

from collections.abc import Sequence

from tensorproof import kernels as tp
from tensorproof import nn


class Transformer(nn.Module):
    """Embeds, runs its blocks, and gives logits. A subclass defines those three parts.

    Any module that takes ids and a cache is a language model. One with this frame also spares a
    prompt the logits of all but its last token, and training holds its logits a few rows at a time.
    """

    _entry_points = ("forward", "hidden", "embed", "blocks", "head")

    def embed(self, ids: tp.Tensor, cache: nn.CacheStep) -> tp.Tensor:
        """The residual stream [batch, time, width] before the first block."""
        raise NotImplementedError

    def blocks(self) -> Sequence[nn.Module]:
        """Each takes `(x, cache, last_only)`. `last_only` lets it drop all but the last token."""
        raise NotImplementedError

    def head(self, hidden: tp.Tensor) -> tp.Tensor:
        """The logits of each row of the stream after the last block."""
        raise NotImplementedError

    def hidden(
        self, ids: tp.Tensor, cache: nn.CacheStep | None = None, *, last_only: bool = False
    ) -> tp.Tensor:
        with tp.layer("embedding"):
            step = nn.CacheStep(ids.shape[1], ids.device) if cache is None else cache
            x = self.embed(ids, step)
        blocks, is_cut = self.blocks(), last_only and ids.shape[1] > 1
        for number, block in enumerate(blocks):
            # The earlier positions are done once they have given their last keys and values.
            with tp.layer(f"block {number}"):
                x = block(x, step, is_cut and number == len(blocks) - 1)
        return x[:, -1:] if is_cut and x.shape[1] > 1 else x

    def logits(self, hidden: tp.Tensor) -> tp.Tensor:
        with tp.layer("head"):
            return self.head(hidden)

    def forward(self, ids: tp.Tensor, cache: nn.CacheStep | None = None) -> tp.Tensor:
        """Logits [batch, time, vocabulary] for ids [batch, time] that follow those in `cache`."""
        return self.logits(self.hidden(ids, cache))
