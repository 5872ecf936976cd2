"""Gemma 4's text model. Its last layers may share the keys of earlier ones, each layer may have an
embedding of its own, and experts may stand beside each MLP.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache as memoized
from functools import partial
from typing import ClassVar, NamedTuple

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.config import Config
from tensorproof.models.families import blocks, gemma3, mixtures
from tensorproof.models.families.blocks import FULL, SLIDING
from tensorproof.models.families.family import ACTIVATIONS, Family, Sizes
from tensorproof.models.families.gemma3 import ACTIVATION_KEY, PERIOD, Gemma
from tensorproof.models.families.gguf import USUAL_NAMES, Gguf, GgufOptions
from tensorproof.models.families.gguf_options import ROPE_FREQS
from tensorproof.models.families.multimodal import Multimodal
from tensorproof.models.families.rope import read_whole_rotary, share_of
from tensorproof.nn.kv_cache import Keys
from tensorproof.nn.roles import Roles

_DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
_UNIFIED_DEFAULTS = _DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
_STANDING = 1e30  # in a GGUF file, the divisor of a frequency of zero


class Heads(NamedTuple):
    width: int
    key_heads: int


class SharingAttention(nn.Module):
    """It has queries alone. `attend` is that of the earlier layer whose keys it is given."""

    def __init__(self, config: Config, sizes: Sizes, attend: nn.DotProductAttention) -> None:
        self.num_heads, bias = sizes.heads, config.flag("attention_bias", False)
        self.q_proj = nn.Linear(sizes.width, sizes.heads * attend.head_dim, bias)
        self.q_norm = blocks.read_norm(config)(attend.head_dim)
        self.o_proj = nn.Linear(sizes.heads * attend.head_dim, sizes.width, bias)
        self.attend = attend

    def _project(
        self, x: tp.Tensor, cache: nn.CacheStep, keys: Keys | None
    ) -> tuple[tp.Tensor, Keys]:
        assert keys is not None
        return self.q_proj(x), keys

    def forward(
        self, x: tp.Tensor, cache: nn.CacheStep, keys: Keys | None, last_only: bool
    ) -> tuple[tp.Tensor, Keys]:
        q, keys = self._project(x, cache, keys)
        q = self.q_norm(nn.split_heads(q, self.num_heads))
        return self.o_proj(self.attend.over(q, keys, cache, last_only=last_only)), keys


class KeysAsValuesAttention(SharingAttention):
    """Its keys and its values are two norms of one projection."""

    joined: ClassVar[tuple[str, ...]] = ("q_proj", "k_proj")

    def __init__(self, config: Config, sizes: Sizes, attend: nn.DotProductAttention) -> None:
        super().__init__(config, sizes, attend)
        features, has_bias = attend.num_kv_heads * attend.head_dim, self.q_proj.bias is not None
        for name in self.joined[1:]:
            setattr(self, name, nn.Linear(sizes.width, features, has_bias))
        self.k_norm = blocks.read_norm(config)(attend.head_dim)
        self.v_norm = nn.RMSNorm(attend.head_dim, self.k_norm.eps, elementwise_affine=False)

    def _project(
        self, x: tp.Tensor, cache: nn.CacheStep, keys: Keys | None
    ) -> tuple[tp.Tensor, Keys]:
        q, *others = nn.joined_linear(x, [getattr(self, name) for name in self.joined])
        heads = [nn.split_heads(part, self.attend.num_kv_heads) for part in others]
        return q, self.attend.extend(self.k_norm(heads[0]), self.v_norm(heads[-1]), cache)


class Attention(KeysAsValuesAttention):
    """With a projection for its values too."""

    joined = ("q_proj", "k_proj", "v_proj")


class Router(nn.Module):
    def __init__(self, config: Config, width: int) -> None:
        experts = config.size("num_experts", at_most=mixtures.MOST_EXPERTS)
        self.top_k = config.size("top_k_experts", at_most=experts)
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.proj = nn.Linear(width, experts, bias=False)
        self.scale = nn.init.new_parameter(width, None, None, nn.init.ones_)
        self.per_expert_scale = nn.init.new_parameter(experts, None, None, nn.init.ones_)

    def forward(self, x: tp.Tensor) -> nn.Routing:
        normed = tp.rms_norm(x, self.scale.value, self.eps) * x.shape[-1] ** -0.5
        weights, experts = nn.route(self.proj(normed), self.top_k)
        return nn.Routing(weights * tp.index_select(self.per_expert_scale.value, experts), experts)


class Block(nn.Module):
    router: Router | None = None

    def __init__(self, config: Config, sizes: Sizes, attention: SharingAttention) -> None:
        width, norm = sizes.width, blocks.read_norm(config)
        self.input_layernorm, self.self_attn = norm(width), attention
        self.post_attention_layernorm, self.pre_feedforward_layernorm = norm(width), norm(width)
        self.mlp = blocks.read_mlp(config, sizes, activation_key=ACTIVATION_KEY)
        self.post_feedforward_layernorm = norm(width)
        if config.flag("enable_moe_block", False):
            self.router = Router(config, width)
            self.experts = nn.GatedExperts(
                config.size("num_experts"),
                width,
                config.size("moe_intermediate_size"),
                activation=self.mlp.activation,
            )
            self.post_feedforward_layernorm_1 = norm(width)
            self.pre_feedforward_layernorm_2 = norm(width)
            self.post_feedforward_layernorm_2 = norm(width)
        if own_width := config.count("hidden_size_per_layer_input"):
            self.activation = config.choice(ACTIVATION_KEY, ACTIVATIONS)
            self.per_layer_input_gate = nn.Linear(width, own_width, bias=False)
            self.per_layer_projection = nn.Linear(own_width, width, bias=False)
            self.post_per_layer_input_norm = norm(width)
        self.layer_scalar = nn.Buffer(tp.ones(1))
        self.dropout = nn.Dropout(0)

    def forward(
        self,
        x: tp.Tensor,
        cache: nn.CacheStep,
        last_only: bool = False,
        own_input: tp.Tensor | None = None,
        keys: Keys | None = None,
        gives_keys: bool = False,
    ) -> tuple[tp.Tensor, Keys | None]:
        """Keys come and go as values, so that `tp.checkpoint` sees their gradients' way."""
        with tp.layer("attention"):
            attended, keys = self.self_attn(self.input_layernorm(x), cache, keys, last_only)
            attended = self.dropout(self.post_attention_layernorm(attended))
        x = (x[:, -1:] if last_only else x) + attended
        with tp.layer("mlp"):
            mixed = self.dropout(self.post_feedforward_layernorm(self._feed_forward(x)))
        x = x + mixed
        if own_input is not None:
            with tp.layer("per-layer input"):
                gated = self.activation(self.per_layer_input_gate(x)) * own_input
                added = self.post_per_layer_input_norm(self.per_layer_projection(gated))
            x = x + added
        return x * self.layer_scalar, keys if gives_keys else None

    def _feed_forward(self, x: tp.Tensor) -> tp.Tensor:
        mixed: tp.Tensor = self.mlp(self.pre_feedforward_layernorm(x))
        if self.router is not None:
            routed = self.experts(self.pre_feedforward_layernorm_2(x), self.router(x))
            mixed = self.post_feedforward_layernorm_1(mixed)
            mixed = mixed + self.post_feedforward_layernorm_2(routed)
        return mixed


class Body(blocks.Body):
    def __init__(self, config: Config, sizes: Sizes, layers: Sequence[Block]) -> None:
        norm: Callable[[int], nn.Module] = blocks.read_norm(config)
        super().__init__(sizes, layers, norm(sizes.width))
        self.own_width = config.count("hidden_size_per_layer_input")
        if self.own_width:
            rows, features = (
                config.size("vocab_size_per_layer_input", 262144),
                self.own_width * len(layers),
            )
            if rows < sizes.vocab_size:
                raise config.invalid("vocab_size_per_layer_input", "vocab_size at least")
            self.embed_tokens_per_layer = nn.Embedding(rows, features)
            self.per_layer_model_projection = nn.Linear(sizes.width, features, bias=False)
            self.per_layer_projection_norm = norm(self.own_width)

    def own_inputs(self, ids: tp.Tensor, x: tp.Tensor) -> Sequence[tp.Tensor | None]:
        """What each layer gets of the tokens, beside the residual stream."""
        if not self.own_width:
            return [None] * len(self.layers)
        shape = (*ids.shape, len(self.layers), self.own_width)
        looked_up = tp.reshape(self.embed_tokens_per_layer(ids), shape) * math.sqrt(self.own_width)
        projected = tp.reshape(self.per_layer_model_projection(x), shape) * x.shape[-1] ** -0.5
        both = (self.per_layer_projection_norm(projected) + looked_up) * math.sqrt(0.5)
        return [both[:, :, layer] for layer in range(len(self.layers))]


def _read_heads(config: Config, sizes: Sizes, types: Sequence[str]) -> list[Heads]:
    """Those of the full layers have keys of their own, or else each layer may."""
    usual = Heads(config.size("head_dim"), sizes.key_heads or sizes.heads)
    key_heads = config.divisor("num_global_key_value_heads", usual[1], "the heads", sizes.heads)
    full = Heads(
        config.size("global_head_dim", 512),
        key_heads if config.flag("attention_k_eq_v", False) else usual.key_heads,
    )
    if "per_layer_config" not in config.values:
        return [full if kind == FULL else usual for kind in types]
    heads, by_layer = [usual] * sizes.layers, config.section("per_layer_config")
    for key in by_layer.values:
        if not (key.isdecimal() and len(key) < 9 and int(key) < sizes.layers):
            raise config.invalid("per_layer_config", f"by the numbers of the {sizes.layers} layers")
        own = by_layer.section(key)
        heads[int(key)] = Heads(
            own.size("head_dim", usual.width),
            own.divisor("num_key_value_heads", usual.key_heads, "the heads", sizes.heads),
        )
        own.refuse(*own.values.keys() - {"head_dim", "num_key_value_heads"})
    return heads


def _read_sources(config: Config, types: Sequence[str]) -> list[int]:
    """Whose keys each layer takes: its own, or those of the last of its type that has some."""
    first = len(types) - config.count("num_kv_shared_layers")
    lasts = {kind: layer for layer, kind in enumerate(types[: max(first, 0)])}
    if lasts.keys() != set(types):
        raise config.invalid("num_kv_shared_layers", "so few that each type of layer has keys")
    return [layer if layer < first else lasts[kind] for layer, kind in enumerate(types)]


class Gemma4(Gemma):
    model: Body

    def __init__(self, config: Config, defaults: dict[str, object] = _DEFAULTS) -> None:
        config = config.with_defaults(defaults)
        config.refuse("rope_scaling")
        if config.get("use_bidirectional_attention") not in (None, False, "vision"):
            raise config.invalid("use_bidirectional_attention", 'null or "vision"')
        sizes, ropes = blocks.read_sizes(config), gemma3.read_rope_sections(config)
        usual = [*blocks.every_nth_full(sizes.layers - 1, PERIOD), FULL]
        self.layer_types = types = blocks.read_layer_types(config, usual)
        if types[-1] != FULL:
            raise config.invalid("layer_types", f"a list that ends in {FULL}")
        self.sources, heads = _read_sources(config, types), _read_heads(config, sizes, types)
        widening = 2 if config.flag("use_double_wide_mlp", False) else 1
        wide = replace(sizes, mlp_width=widening * config.size("intermediate_size"))

        @memoized
        def rotary(kind: str, width: int) -> nn.RotaryEmbedding:
            return read_whole_rotary(config, width, sizes.context, rope=ropes[kind])

        layers: list[Block] = []
        for layer, window in enumerate(blocks.read_windows(config, types)):
            kind, source, (width, key_heads) = types[layer], self.sources[layer], heads[layer]
            if source == layer:
                attend = nn.DotProductAttention(
                    key_heads, width, rotary=rotary(kind, width), scale=1.0, window=window
                )
                has_values = kind == SLIDING or not config.flag("attention_k_eq_v", False)
                make = Attention if has_values else KeysAsValuesAttention
                layers.append(Block(config, sizes, make(config, sizes, attend)))
            elif heads[layer] == heads[source]:
                attention = SharingAttention(config, sizes, layers[source].self_attn.attend)
                layers.append(Block(config, wide, attention))
            else:
                raise config.invalid("per_layer_config", f"alike for layers {source} and {layer}")
        super().__init__(config, sizes, Body(config, sizes, layers))

    def hidden(
        self, ids: tp.Tensor, cache: nn.CacheStep | None = None, *, last_only: bool = False
    ) -> tp.Tensor:
        with tp.layer("embedding"):
            step = nn.CacheStep(ids.shape[1], ids.device) if cache is None else cache
            x = self.embed(ids, step)
            own_inputs = self.model.own_inputs(ids, x)
        keys: dict[int, Keys | None] = {}
        is_cut, last_with_keys = last_only and ids.shape[1] > 1, max(self.sources)
        for layer, (block, own) in enumerate(zip(self.blocks(), own_inputs, strict=True)):
            # The earlier positions are done once they have given their last keys and values.
            is_last = is_cut and layer >= last_with_keys
            with tp.layer(f"block {layer}"):
                own = own[:, -1:] if is_last and own is not None else own
                shared, gives_keys = keys.get(self.sources[layer]), self.sources.count(layer) > 1
                x, keys[layer] = block(x, step, is_last, own, shared, gives_keys)
        return x


def _sharing_layers(module: Gemma4) -> list[int]:
    return [layer for layer, source in enumerate(module.sources) if source != layer]


def _unused_tensors(module: Gemma4) -> str:
    """Published checkpoints have keys and values for the layers that take another's."""
    layers = "|".join(map(str, _sharing_layers(module)))
    return rf"layers\.({layers})\.self_attn\.[kv]_(proj|norm)\..*"


def _initialize(module: nn.Module, key: tp.Tensor) -> None:
    blocks.initialize(module, key)
    for name, slot in module._slots().items():
        if name.endswith(("scale", "layer_scalar")):
            nn.init.ones_(slot.parameter)


def _new_config(kind: str, sizes: Sizes) -> dict[str, object]:
    own = {"global_head_dim": sizes.width // sizes.heads, "hidden_size_per_layer_input": 0}
    return blocks.new_config(kind, sizes) | own


def _turning_share(options: GgufOptions, width: int) -> float:
    """A file holds a divisor of each frequency, which is 1, or so large that the pair stands."""
    divisors = options.factors(ROPE_FREQS, width // 2) or [1.0] * (width // 2)
    turning = divisors.count(1)
    if not turning or any(divisor < _STANDING / 2 for divisor in divisors[turning:]):
        raise ValueError(f"{options.metadata.path}: {ROPE_FREQS} is not of proportional RoPE")
    return share_of(turning, len(divisors))


def _heads_of_gguf(options: GgufOptions, types: Sequence[str]) -> dict[str, object]:
    """One layer of each type is read. The tensors' shapes hold the others to it."""
    widths: dict[str, int] = {}
    for kind, end in ((FULL, ""), (SLIDING, "_swa")):
        widths[kind] = options.size(f"attention.key_length{end}", widths.get(FULL, 0))
        for option in ("attention.value_length", "rope.dimension_count"):
            options.require(option + end, widths[kind], "the width of a key")
    counts = options.per_layer("attention.head_count_kv", options.size("attention.head_count"))
    key_heads = dict(zip(types, counts, strict=True))
    first_full = f"blk.{types.index(FULL)}"
    values = {f"{first_full}.attn_{name}.weight" for name in ("v", "qkv")}
    return {
        "head_dim": widths[SLIDING],
        "global_head_dim": widths[FULL],
        "num_key_value_heads": key_heads.get(SLIDING, key_heads[FULL]),
        "num_global_key_value_heads": key_heads[FULL],
        "attention_k_eq_v": values.isdisjoint(options.shapes),
    }


def _config_of_gguf(options: GgufOptions) -> dict[str, object]:
    types, shared = options.layer_types(PERIOD), options.count("attention.shared_kv_layers")
    if types[-1] != FULL:
        raise ValueError(f"{options.metadata.path}: the last layer of a Gemma 4 has no window")
    sharing = "|".join(map(str, range(max(len(types) - shared, 0), len(types))))
    options.pass_over(rf"blk\.({sharing})\.attn_[kv](_norm)?\.(weight|bias)")
    rope = {
        "rope_type": "proportional",
        "rope_theta": options.number("rope.freq_base", 1e4),
        "partial_rotary_factor": _turning_share(options, options.size("attention.key_length")),
    }
    config = {
        **options.sizes(mlp_varies=True),
        **gemma3.ends_of_gguf(options, types, rope),
        **_heads_of_gguf(options, types),
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": len(set(options.per_layer("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": options.count("embedding_length_per_layer_input"),
        "rms_norm_eps": options.epsilon("layer_norm_rms"),
    }
    if table := options.shapes.get("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = table[0]
    if experts := options.count("expert_count"):
        config |= {"enable_moe_block": True, "num_experts": experts}
        config["top_k_experts"] = options.size("expert_used_count")
        config["moe_intermediate_size"] = options.size("expert_feed_forward_length")
    return config


def _gguf_metadata(module: Gemma4) -> dict[str, object]:
    layers = [layer for layer in module.modules() if isinstance(layer, Block)]
    attends, sharing = [layer.self_attn.attend for layer in layers], _sharing_layers(module)
    # Whatever the types are, llama.cpp takes the last two layers with keys for the sources.
    first = len(layers) - len(sharing)
    if first < 2 or any(module.sources[n] != first - 1 - bool(attends[n].window) for n in sharing):
        raise ValueError("llama.cpp needs the layers with keys to end in a sliding and a full one")
    tables = {module.vocab_size, *(t.num_embeddings for t in Roles.of(module).tables)}
    if len(tables) > 1:
        raise ValueError("llama.cpp needs vocab_size_per_layer_input to be vocab_size")
    full, local = attends[-1], next((attend for attend in attends if attend.window), attends[-1])
    assert full.rotary is not None
    keys = gemma3.gguf_metadata(module) | {
        "attention.shared_kv_layers": len(sharing),
        "attention.sliding_window": local.window or module.context,
        "attention.sliding_window_pattern": [bool(attend.window) for attend in attends],
        "attention.head_count_kv": [attend.num_kv_heads for attend in attends],
        "attention.key_length_swa": local.head_dim,
        "attention.value_length_swa": local.head_dim,
        "feed_forward_length": [layer.mlp.down_proj.in_features for layer in layers],
        "embedding_length_per_layer_input": module.model.own_width,
        ROPE_FREQS: [1.0 if frequency else _STANDING for frequency in full.rotary.frequencies],
    }
    if router := layers[0].router:
        keys |= {"expert_count": router.proj.out_features, "expert_used_count": router.top_k}
        keys["expert_feed_forward_length"] = layers[0].experts.down_proj.in_features
    return keys


_GGUF_NAMES = {
    **USUAL_NAMES,
    **gemma3.GGUF_NORMS,
    "layer_scalar": "layer_output_scale.weight",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_proj": "ffn_gate_exps",
    "experts.up_proj": "ffn_up_exps",
    "experts.down_proj": "ffn_down_exps",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
_GGUF = Gguf("gemma4", _config_of_gguf, _GGUF_NAMES, _gguf_metadata, ACTIVATION_KEY)
_OTHER_MODELS = r"(vision|audio)_\w+|embed_(vision|audio)"
_GEMMA4 = Family(
    "gemma4_text",
    Gemma4,
    partial(_new_config, "gemma4_text"),
    _initialize,
    "Gemma4ForCausalLM",
    prefix="model.",
    unused_tensors=_unused_tensors,
    default_bos=(2,),
    default_eos=(1,),
    # These wait on hidden_size_per_layer_input and enable_moe_block.
    without_effect=("vocab_size_per_layer_input", "(num|top_k)_experts", "moe_intermediate_size"),
    gguf=_GGUF,
    layouts=mixtures.STACKED + mixtures.APART,  # Float8 folders have the second.
    multimodal=Multimodal("gemma4", _OTHER_MODELS),
)

FAMILIES = [
    _GEMMA4,
    replace(
        _GEMMA4,
        model_type="gemma4_unified_text",
        build=partial(Gemma4, defaults=_UNIFIED_DEFAULTS),
        new_config=partial(_new_config, "gemma4_unified_text"),
        architecture="Gemma4UnifiedForCausalLM",
        gguf=replace(_GGUF, claims=lambda _: False),
        multimodal=Multimodal("gemma4_unified", _OTHER_MODELS),
    ),
]
