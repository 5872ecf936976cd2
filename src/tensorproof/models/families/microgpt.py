"""microgpt: no biases, no gains, a norm after the embedding and none before the head."""

from collections.abc import Sequence
from functools import partial

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.config import MOST_LAYERS, Config
from tensorproof.models.families.family import Family, Sizes, initialize_normal
from tensorproof.models.transformer import Transformer

_EPS = 1e-5


class Block(nn.Module):
    joined = ("attn_wq", "attn_wk", "attn_wv")

    def __init__(self, width: int, heads: int) -> None:
        self.attn_wq, self.attn_wk, self.attn_wv, self.attn_wo = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.attend = nn.DotProductAttention(heads, width // heads)
        self.mlp_fc1 = nn.Linear(width, 4 * width, bias=False)
        self.mlp_fc2 = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(0)

    def forward(self, x: tp.Tensor, cache: nn.CacheStep, last_only: bool = False) -> tp.Tensor:
        with tp.layer("attention"):
            projections = (self.attn_wq, self.attn_wk, self.attn_wv)
            qkv = nn.joined_linear(tp.rms_norm(x, eps=_EPS), projections)
            q, k, v = (nn.split_heads(part, self.attend.num_kv_heads) for part in qkv)
            attended = self.dropout(self.attn_wo(self.attend(q, k, v, cache, last_only=last_only)))
        x = (x[:, -1:] if last_only else x) + attended
        with tp.layer("mlp"):
            hidden = tp.relu(self.mlp_fc1(tp.rms_norm(x, eps=_EPS)))
            mixed = self.dropout(self.mlp_fc2(hidden))
        y: tp.Tensor = x + mixed
        return y


class MicroGPT(Transformer):
    def __init__(self, config: Config) -> None:
        # Its first versions had one size, and did not write it down.
        width = config.size("n_embd", 16)
        if "n_embd" in config.values and config.values.get("n_head") is None:
            raise config.invalid("n_head", "an integer")  # which no shape would show
        self.sizes = sizes = Sizes(
            vocab_size=config.size("vocab_size"),
            context=config.size("block_size", 16),
            width=width,
            layers=config.size("n_layer", 1, at_most=MOST_LAYERS),
            heads=config.divisor("n_head", 4, "the width", width),
        )
        self.vocab_size, self.context = sizes.vocab_size, sizes.context
        self.wte, self.wpe = (
            nn.Embedding(sizes.vocab_size, width),
            nn.Embedding(sizes.context, width),
        )
        for number in range(sizes.layers):
            setattr(self, f"layer{number}", Block(width, sizes.heads))
        self.lm_head = nn.Linear(width, sizes.vocab_size, bias=False)

    def embed(self, ids: tp.Tensor, cache: nn.CacheStep) -> tp.Tensor:
        return tp.rms_norm(self.wte(ids) + self.wpe(cache.positions), eps=_EPS)

    def blocks(self) -> Sequence[nn.Module]:
        return [getattr(self, f"layer{number}") for number in range(self.sizes.layers)]

    def head(self, hidden: tp.Tensor) -> tp.Tensor:
        logits: tp.Tensor = self.lm_head(hidden)
        return logits


def _new_config(sizes: Sizes) -> dict[str, object]:
    sizes.require_plain_heads("microgpt")
    if sizes.mlp_width not in (None, 4 * sizes.width):
        raise ValueError("microgpt's MLP is always four times as wide as the model")
    return {
        "vocab_size": sizes.vocab_size,
        "n_embd": sizes.width,
        "n_head": sizes.heads,
        "n_layer": sizes.layers,
        "block_size": sizes.context,
    }


MICROGPT = Family(
    "microgpt",
    MicroGPT,
    _new_config,
    partial(initialize_normal, std=0.08),
    without_effect=("chars", "special_tokens"),  # which its tokenizer is made of
)
FAMILIES = [MICROGPT]
