"""SmolLM3: a Llama in which some layers have no positions (NoPE)."""

from tensorproof import nn
from tensorproof.models.config import Config
from tensorproof.models.families import blocks
from tensorproof.models.families.blocks import FULL, SLIDING, Block, Body, CausalLM
from tensorproof.models.families.family import Family, Sizes
from tensorproof.models.families.gguf import PAIRED_NAMES, Gguf, GgufOptions
from tensorproof.models.families.rope import read_whole_rotary

_INTERVAL = 4
_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}


def _all_but_every(interval: int, layers: int) -> list[bool]:
    return [(layer + 1) % interval != 0 for layer in range(layers)]


def _read_turning(config: Config, layers: int) -> list[bool]:
    """Despite its name, `no_rope_layers` has 1 for a layer that has rotary positions."""
    interval = config.size("no_rope_layer_interval", _INTERVAL)
    if (flags := config.get("no_rope_layers")) is None:
        return _all_but_every(interval, layers)
    if not (isinstance(flags, list) and len(flags) >= layers and all(f in (0, 1) for f in flags)):
        raise config.invalid("no_rope_layers", f"0 or 1 for each of {layers} layers")
    return [bool(flag) for flag in flags[:layers]]


class SmolLM3(CausalLM):
    def __init__(self, config: Config) -> None:
        config = config.with_defaults(_DEFAULTS)
        sizes, norm = blocks.read_sizes(config), blocks.read_norm(config)
        head_dim = blocks.read_head_dim(config, sizes)
        rotary = read_whole_rotary(config, head_dim, sizes.context, base=2e6)
        self.turning = _read_turning(config, sizes.layers)
        slides = config.flag("use_sliding_window", False) and config.get("sliding_window")
        types = [SLIDING if slides and not turns else FULL for turns in self.turning]
        windows = blocks.read_windows(config, blocks.read_layer_types(config, types))

        def block(turns: bool, window: int | None) -> Block:
            attention = nn.Attention(
                sizes.width,
                sizes.heads,
                sizes.key_heads,
                head_dim,
                bias=config.flag("attention_bias", False),
                rotary=rotary if turns else None,
                window=window,
            )
            mlp = blocks.read_mlp(config, sizes, bias=config.flag("mlp_bias", False))
            return Block(sizes.width, norm, attention, mlp)

        layers = [*map(block, self.turning, windows)]
        super().__init__(config, sizes, Body(sizes, layers, norm(sizes.width)))


# transformers' default is past the end of a smaller vocabulary.
_NO_PADDING = {"pad_token_id": None}


def _new_config(sizes: Sizes) -> dict[str, object]:
    return blocks.new_config("smollm3", sizes) | _NO_PADDING


def _config_of_gguf(options: GgufOptions) -> dict[str, object]:
    config = blocks.config_of_gguf(options) | _NO_PADDING
    if options.has("attention.rope_pattern"):
        config["no_rope_layers"] = [*map(int, options.per_layer("attention.rope_pattern"))]
    return config


def _gguf_metadata(module: SmolLM3) -> dict[str, object]:
    if module.turning != _all_but_every(_INTERVAL, len(module.turning)):
        raise ValueError(
            f"llama.cpp heeds no no_rope_layers but those of every {_INTERVAL}th layer"
        )
    return blocks.refuse_windows_in_gguf(module)


FAMILIES = [
    Family(
        "smollm3",
        SmolLM3,
        _new_config,
        blocks.initialize,
        "SmolLM3ForCausalLM",
        prefix="model.",
        default_bos=(128000,),
        default_eos=(128001,),
        without_effect=("max_window_layers",),  # Qwen's, which the published configs still have
        gguf=Gguf("smollm3", _config_of_gguf, PAIRED_NAMES, _gguf_metadata),
    )
]
