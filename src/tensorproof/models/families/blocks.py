"""The parts of a Llama, under its names, from which most later families are put together."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.config import MOST_LAYERS, Config
from tensorproof.models.families.family import ACTIVATIONS, Sizes, initialize_normal, usual_config
from tensorproof.models.families.gguf import GgufOptions
from tensorproof.models.families.rope import extended_context, share_of
from tensorproof.models.transformer import Transformer

FULL, SLIDING = "full_attention", "sliding_attention"
STORED_FREQUENCIES = r".*rotary_emb\.inv_freq"  # which older transformers saved

initialize = partial(initialize_normal, residual=["o_proj", "down_proj"])


def read_sizes(config: Config) -> Sizes:
    """From Llama's keys. A family brings its defaults by `config.with_defaults`."""
    heads = config.size("num_attention_heads")
    return Sizes(
        vocab_size=config.size("vocab_size"),
        context=config.size("max_position_embeddings"),
        width=config.size("hidden_size"),
        layers=config.size("num_hidden_layers", at_most=MOST_LAYERS),
        heads=heads,
        key_heads=config.divisor("num_key_value_heads", heads, "the heads", heads),
        mlp_width=config.size("intermediate_size"),
    )


def read_head_dim(config: Config, sizes: Sizes) -> int:
    if config.values.get("head_dim") is None:
        config.divisor("num_attention_heads", sizes.heads, "the width", sizes.width)
    return config.size("head_dim", sizes.width // sizes.heads)


def read_layer_types(
    config: Config, default: Sequence[str], known: Collection[str] = (FULL, SLIDING)
) -> list[str]:
    """One for each layer, as `default` has."""
    if (types := config.get("layer_types")) is None:
        return list(default)
    is_list = isinstance(types, list) and len(types) == len(default)
    if not (is_list and all(isinstance(kind, str) and kind in known for kind in types)):
        raise config.invalid("layer_types", f"{' or '.join(known)} for {len(default)} layers")
    return list(types)


def every_nth_full(layers: int, period: int, others: str = SLIDING) -> list[str]:
    return [others if (layer + 1) % period else FULL for layer in range(layers)]


def read_windows(config: Config, layer_types: Sequence[str]) -> list[int | None]:
    config.get("sliding_window")  # which is idle if no layer slides
    return [config.size("sliding_window") if kind == SLIDING else None for kind in layer_types]


def read_window(config: Config, sizes: Sizes) -> int | None:
    """That of a family without types of layers. One that holds the whole context is none."""
    window = config.optional("sliding_window", config.size)
    return window if window and window < extended_context(config, sizes.context) else None


def read_norm(config: Config, *, zero_centered: bool = False) -> Callable[[int], nn.RMSNorm]:
    """What makes the family's norm of a given width."""
    eps = config.number("rms_norm_eps", 1e-6)
    return partial(nn.RMSNorm, eps=eps, zero_centered=zero_centered)


def read_mlp(
    config: Config, sizes: Sizes, *, bias: bool = False, activation_key: str = "hidden_act"
) -> nn.GatedMLP:
    activation = config.choice(activation_key, ACTIVATIONS, "silu")
    return nn.GatedMLP(sizes.width, sizes.mlp_width or 4 * sizes.width, bias, activation)


def soft_capped(x: tp.Tensor, cap: float | None) -> tp.Tensor:
    return x if cap is None else tp.tanh(x / cap) * cap


class Block(nn.Module):
    """A layer that mixes tokens, then an MLP, each after a norm and beside the residual stream.

    The first is called as `mixer(x, cache, last_only=...)`, and is the attribute `mixer_name`.
    """

    def __init__(
        self,
        width: int,
        norm: Callable[[int], nn.Module],
        mixer: nn.Module,
        mlp: nn.Module,
        mixer_name: str = "self_attn",
    ) -> None:
        self.input_layernorm, self._mixer_name = norm(width), mixer_name
        setattr(self, mixer_name, mixer)
        self.post_attention_layernorm, self.mlp = norm(width), mlp
        self.dropout = nn.Dropout(0)

    def forward(self, x: tp.Tensor, cache: nn.CacheStep, last_only: bool = False) -> tp.Tensor:
        with tp.layer("attention"):
            mixer, normed = getattr(self, self._mixer_name), self.input_layernorm(x)
            attended = self.dropout(mixer(normed, cache, last_only=last_only))
        x = (x[:, -1:] if last_only else x) + attended
        with tp.layer("mlp"):
            mixed = self.dropout(self.mlp(self.post_attention_layernorm(x)))
        y: tp.Tensor = x + mixed
        return y


class Body(nn.Module):
    def __init__(self, sizes: Sizes, layers: Sequence[nn.Module], norm: nn.Module) -> None:
        self.embed_tokens, self.dropout = nn.Embedding(sizes.vocab_size, sizes.width), nn.Dropout(0)
        self.layers, self.norm = list(layers), norm


class CausalLM(Transformer):
    """A body and a head, which the config may tie to the embedding."""

    def __init__(self, config: Config, sizes: Sizes, body: Body) -> None:
        self.sizes, self.vocab_size = sizes, sizes.vocab_size
        self.context = extended_context(config, sizes.context)
        self.model = body
        self.lm_head = nn.Linear(sizes.width, sizes.vocab_size, bias=False)
        if config.flag("tie_word_embeddings", False):
            self.lm_head.weight = body.embed_tokens.weight

    def embed(self, ids: tp.Tensor, cache: nn.CacheStep) -> tp.Tensor:
        x: tp.Tensor = self.model.dropout(self.model.embed_tokens(ids))
        return x

    def blocks(self) -> Sequence[nn.Module]:
        return self.model.layers

    def head(self, hidden: tp.Tensor) -> tp.Tensor:
        logits: tp.Tensor = self.lm_head(self.model.norm(hidden))
        return logits


def new_config(family: str, sizes: Sizes) -> dict[str, object]:
    sizes.require_head_multiple(family, 2)  # Rotary positions turn pairs.
    return usual_config(sizes) | {
        # A gated MLP has three matrices, and at 8/3 of the width as many weights as two at 4.
        "intermediate_size": sizes.mlp_width or 32 * -(-sizes.width // 12),
        "head_dim": sizes.width // sizes.heads,
        "tie_word_embeddings": True,
    }


def config_of_gguf(options: GgufOptions, *, turns_all: bool = True) -> dict[str, object]:
    """Llama's keys, but for its biases. `turns_all` refuses partial rotary positions."""
    sizes = options.sizes()
    heads = sizes["num_attention_heads"]
    head_dim = options.size("attention.key_length", sizes["hidden_size"] // heads)
    options.require("attention.value_length", head_dim, "the width of a key")
    rope = options.rope_parameters()
    if turns_all:
        options.require("rope.dimension_count", head_dim, "the width of a key")
    else:
        turned = options.size("rope.dimension_count", head_dim, at_most=head_dim)
        rope["partial_rotary_factor"] = share_of(turned, head_dim)
    return sizes | {
        "num_key_value_heads": options.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rope_parameters": rope,
        "rms_norm_eps": options.epsilon("layer_norm_rms"),
    }


def refuse_windows_in_gguf(module: nn.Module) -> dict[str, object]:
    """The `metadata` of an architecture in which no layer of llama.cpp's slides."""
    for layer in module.modules():
        if isinstance(layer, nn.DotProductAttention) and layer.window:
            raise ValueError(
                f"llama.cpp would ignore its sliding_window of {layer.window}, and give other "
                "logits past that"
            )
    return {}
