"""GPT-2. A missing config key has the default that transformers gives it."""

from collections.abc import Sequence

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.config import MOST_LAYERS, Config
from tensorproof.models.families.family import ACTIVATIONS, Family, Sizes, initialize_normal
from tensorproof.models.families.gguf import Gguf, GgufOptions
from tensorproof.models.transformer import Transformer

END_OF_TEXT = 50256


class Conv1D(nn.Linear):
    """A linear layer whose weight the checkpoints hold as [in, out]."""

    transposed = ("weight",)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, scale: float) -> None:
        self.c_attn, self.c_proj = Conv1D(width, 3 * width), Conv1D(width, width)
        self.attend = nn.DotProductAttention(heads, width // heads, scale=scale)

    def forward(self, x: tp.Tensor, cache: nn.CacheStep, last_only: bool = False) -> tp.Tensor:
        heads = self.attend.num_kv_heads
        qkv = nn.split_heads(self.c_attn(x), 3 * heads)
        q, k, v = (tp.slice(qkv, at, at + heads, axis=1) for at in (0, heads, 2 * heads))
        y: tp.Tensor = self.c_proj(self.attend(q, k, v, cache, last_only=last_only))
        return y


class MLP(nn.Module):
    def __init__(self, config: Config, sizes: Sizes) -> None:
        hidden = sizes.mlp_width or 4 * sizes.width
        self.c_fc, self.c_proj = Conv1D(sizes.width, hidden), Conv1D(hidden, sizes.width)
        self.activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")

    def forward(self, x: tp.Tensor) -> tp.Tensor:
        y: tp.Tensor = self.c_proj(self.activation(self.c_fc(x)))
        return y


def _norm(config: Config, sizes: Sizes) -> nn.LayerNorm:
    return nn.LayerNorm(sizes.width, config.number("layer_norm_epsilon", 1e-5))


class Block(nn.Module):
    def __init__(self, config: Config, sizes: Sizes, number: int) -> None:
        is_scaled = config.flag("scale_attn_weights", True)
        scale = (sizes.width // sizes.heads) ** -0.5 if is_scaled else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx", False):
            scale /= number + 1
        self.ln_1, self.attn = _norm(config, sizes), Attention(sizes.width, sizes.heads, scale)
        self.ln_2, self.mlp = _norm(config, sizes), MLP(config, sizes)
        self.dropout = nn.Dropout(0)

    def forward(self, x: tp.Tensor, cache: nn.CacheStep, last_only: bool = False) -> tp.Tensor:
        with tp.layer("attention"):
            attended = self.dropout(self.attn(self.ln_1(x), cache, last_only))
        x = (x[:, -1:] if last_only else x) + attended
        with tp.layer("mlp"):
            mixed = self.dropout(self.mlp(self.ln_2(x)))
        y: tp.Tensor = x + mixed
        return y


class Body(nn.Module):
    def __init__(self, config: Config, sizes: Sizes) -> None:
        self.wte = nn.Embedding(sizes.vocab_size, sizes.width)
        self.wpe = nn.Embedding(sizes.context, sizes.width)
        self.drop = nn.Dropout(0)
        self.h = [Block(config, sizes, number) for number in range(sizes.layers)]
        self.ln_f = _norm(config, sizes)


class GPT2(Transformer):
    def __init__(self, config: Config) -> None:
        config.refuse("add_cross_attention", "pruned_heads")

        def key(own: str, common: str) -> str:
            """transformers also takes the name that most of its models use, and prefers it."""
            config.get(own)
            return common if common in config.values else own

        width = config.size(key("n_embd", "hidden_size"), 768)
        self.sizes = sizes = Sizes(
            vocab_size=config.size("vocab_size", 50257),
            context=config.size(key("n_positions", "max_position_embeddings"), 1024),
            width=width,
            layers=config.size(key("n_layer", "num_hidden_layers"), 12, at_most=MOST_LAYERS),
            heads=config.divisor(key("n_head", "num_attention_heads"), 12, "the width", width),
            mlp_width=config.size("n_inner", 4 * width),
        )
        self.vocab_size, self.context = sizes.vocab_size, sizes.context
        self.transformer = Body(config, sizes)
        self.lm_head = nn.Linear(width, sizes.vocab_size, bias=False)
        if config.flag("tie_word_embeddings", True):
            self.lm_head.weight = self.transformer.wte.weight

    def embed(self, ids: tp.Tensor, cache: nn.CacheStep) -> tp.Tensor:
        body = self.transformer
        x: tp.Tensor = body.drop(body.wte(ids) + body.wpe(cache.positions))
        return x

    def blocks(self) -> Sequence[nn.Module]:
        return self.transformer.h

    def head(self, hidden: tp.Tensor) -> tp.Tensor:
        logits: tp.Tensor = self.lm_head(self.transformer.ln_f(hidden))
        return logits


def _new_config(sizes: Sizes) -> dict[str, object]:
    sizes.require_plain_heads("gpt2")
    return {
        "vocab_size": sizes.vocab_size,
        "n_embd": sizes.width,
        "n_head": sizes.heads,
        "n_layer": sizes.layers,
        "n_positions": sizes.context,
        "n_inner": sizes.mlp_width,
        "activation_function": "gelu",
        "tie_word_embeddings": True,
        "attn_pdrop": 0.0,  # The fused attention has no dropout.
        **dict.fromkeys(("embd_pdrop", "resid_pdrop"), float(sizes.dropout)),
    }


def _initialize(module: nn.Module, key: tp.Tensor) -> None:
    """Without biases, as nanoGPT. The folder gets zeros for them, since GPT-2 cannot lack them."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.LayerNorm):
            layer.bias = None
    initialize_normal(module, key, residual=["c_proj"])


def _config_of_gguf(options: GgufOptions) -> dict[str, object]:
    sizes = options.sizes()
    options.plain_head_width()
    return {
        "n_embd": sizes["hidden_size"],
        "n_head": sizes["num_attention_heads"],
        "n_layer": sizes["num_hidden_layers"],
        "n_positions": sizes["max_position_embeddings"],
        "n_inner": sizes["intermediate_size"],
        "layer_norm_epsilon": options.epsilon("layer_norm"),
    }


_GGUF_NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_1": "attn_norm",
    "c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
    "ln_f": "output_norm",
    "lm_head": "output",
}

FAMILIES = [
    Family(
        "gpt2",
        GPT2,
        _new_config,
        _initialize,
        architecture="GPT2LMHeadModel",
        prefix="transformer.",
        unused_tensors=r"h\.\d+\.attn\.(masked_)?bias|multiple_choice_head\..*",
        default_bos=(END_OF_TEXT,),
        default_eos=(END_OF_TEXT,),
        # The first asks for float32 scores, which every run here has.
        without_effect=("reorder_and_upcast_attn", "n_ctx", "summary_.*", "predict_special_tokens"),
        gguf=Gguf("gpt2", _config_of_gguf, _GGUF_NAMES, activation_key="activation_function"),
    )
]
