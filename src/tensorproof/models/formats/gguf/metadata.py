"""From a model to the keys of its architecture in a GGUF file.

They are read back as a file's would be, and whatever the model then lacks is refused.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.kernels.spec import Shape
from tensorproof.models.config import Config
from tensorproof.models.families.family import Family, Sizes
from tensorproof.models.families.gguf import Gguf
from tensorproof.models.families.gguf_options import LONGROPE_FACTORS, ROPE_FREQS, GgufOptions
from tensorproof.models.formats.checkpoint import HOST, Checkpoint
from tensorproof.models.formats.gguf.config import config_of
from tensorproof.nn.init import seeded
from tensorproof.nn.rotary import geometric_frequencies

UNTURNED = 1e30  # as a divisor of a frequency
# Where llama.cpp reads these tensors. A family may also ask for rope_freqs.weight itself.
_TAKES_ROPE_FREQS, _TAKES_LONGROPE = ("llama",), ("phi3",)
# Attributes that tell how a module is run, and not what it computes.
_OF_A_RUN = ("training", "compute", "out_dtype", "cache_dtype")


class Description(NamedTuple):
    keys: dict[str, object]  # by their whole names
    vectors: dict[str, Sequence[float]]  # the tensors that are part of the config
    module: nn.Module  # without weights, as a reader builds it


def _rope_section(config: Config) -> Mapping[str, Any]:
    rope = config.values.get("rope_scaling") or config.values.get("rope_parameters") or {}
    own: Mapping[str, Any] = rope.get("full_attention") or rope
    first = config.values.get("original_max_position_embeddings")
    return {"original_max_position_embeddings": first, **own} if first else own


def _rope_keys(rotary: nn.RotaryEmbedding, rope: Mapping[str, Any], context: int) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "rope.dimension_count": rotary.dim,
        "rope.freq_base": float(rotary.base),
    }
    kind = rope.get("rope_type", rope.get("type"))
    first = rope.get("original_max_position_embeddings") or context
    plain, scaling = geometric_frequencies(rotary.dim, rotary.base), {}
    divisors = [p / f if f else UNTURNED for p, f in zip(plain, rotary.frequencies, strict=True)]
    magnitude = rotary.magnitude
    if kind == "linear":
        scaling = {"type": kind, "factor": float(rope["factor"])}
    elif kind == "yarn":
        factor = float(rope.get("factor") or context / first)
        scaling = {"type": kind, "factor": factor, "original_context_length": first}
        if rope.get("truncate") is False:
            scaling["yarn_truncate"] = False
        # llama.cpp works out the usual magnitude itself.
        magnitude /= 1 + 0.1 * math.log(max(factor, 1))
    elif rotary.frequencies != plain or rope.get("long_factor"):
        keys[ROPE_FREQS] = divisors
        if rope.get("long_factor"):
            keys |= {tensor: rope[name] for name, tensor in LONGROPE_FACTORS.items()}
            scaling = {"original_context_length": first}
    if not math.isclose(magnitude, 1):
        scaling["attn_factor"] = magnitude
    return keys | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _one_or_each(values: list[int]) -> object:
    return values[0] if len({*values}) == 1 else values


def _attention_keys(module: nn.Module, config: Config, sizes: Sizes) -> dict[str, Any]:
    layers = [m for m in module.modules() if isinstance(m, nn.DotProductAttention)]
    local = [layer for layer in layers if layer.window]
    whole = [layer for layer in layers if not layer.window] or local
    if not whole:
        return {}
    keys: dict[str, Any] = {
        "attention.head_count_kv": _one_or_each([layer.num_kv_heads for layer in layers])
    }
    for ending, group in (("", whole), ("_swa", local)):
        for part in ("key", "value") if group else ():
            keys[f"attention.{part}_length{ending}"] = group[0].head_dim
    if local:
        keys["attention.sliding_window"] = local[0].window
        keys["attention.sliding_window_pattern"] = [bool(layer.window) for layer in layers]
        if rotary := local[0].rotary:
            keys |= {"rope.dimension_count_swa": rotary.dim}
            keys |= {"rope.freq_base_swa": float(rotary.base)}
    if rotary := next((layer.rotary for layer in whole if layer.rotary), None):
        keys |= _rope_keys(rotary, _rope_section(config), sizes.context)
    return keys


def _shown_by(module: nn.Module, config: Config) -> dict[str, Any]:
    """The keys that follow from the layers which every family is made of."""
    if not isinstance(sizes := getattr(module, "sizes", None), Sizes):
        return {}
    keys: dict[str, Any] = {
        "vocab_size": sizes.vocab_size,
        "context_length": sizes.context,
        "embedding_length": sizes.width,
        "block_count": sizes.layers,
        "feed_forward_length": sizes.mlp_width,
        "attention.head_count": sizes.heads,
    }
    for layer in module.modules():
        if type(eps := getattr(layer, "eps", None)) in (int, float):
            norm = "layer_norm" if isinstance(layer, nn.LayerNorm) else "layer_norm_rms"
            keys.setdefault(f"attention.{norm}_epsilon", float(eps or 0))
    return keys | _attention_keys(module, config, sizes)


def _plain(value: object) -> object:
    """An attribute as numbers and text, or None for one that holds neither."""
    if isinstance(value, partial):
        return _plain(value.func), _plain(value.args), _plain(value.keywords)
    if isinstance(value, Sizes):
        return _plain(asdict(value))
    if isinstance(value, dict):
        return _plain(sorted(value.items(), key=str))
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, int | float | str):
        return value
    return getattr(value, "__name__", None)


def _agree(ours: object, theirs: object) -> bool:
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        return len(ours) == len(theirs) and all(map(_agree, ours, theirs))
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        # The file holds float32, and UNTURNED for a frequency of zero.
        return math.isclose(ours, theirs, rel_tol=3e-6, abs_tol=1e-25)
    return ours == theirs


def _differences(ours: nn.Module, theirs: nn.Module, context: int) -> Iterator[str]:
    def attributes(module: nn.Module) -> dict[str, object]:
        return {
            f"{path}.{name}".lstrip("."): _plain(value)
            for path, layer in module.named_modules(remove_duplicate=False)
            if not isinstance(layer, nn.Dropout)
            for name, value in vars(layer).items()
            if not (name.startswith("_") or name in _OF_A_RUN)
            and not (name == "window" and value and value >= context)
        }

    first, second = attributes(ours), attributes(theirs)
    return (name for name in first | second if not _agree(first.get(name), second.get(name)))


def _built(family: Family, config: Config) -> nn.Module:
    with tp.default_device(HOST), nn.without_weights(), seeded(0):
        return family.built(config)


def _keys_to_blame(checkpoint: Checkpoint, read: Config) -> Iterator[str]:
    """Those of the model's config that would change what the file's builds."""
    family, module = checkpoint.family, _built(checkpoint.family, read)
    for key, value in checkpoint.config.values.items():
        if value != read.values.get(key):
            try:
                mended = _built(family, Config(read.path, {**read.values, key: value}))
            except ValueError:
                continue
            if any(_differences(mended, module, checkpoint.context)):
                yield key


def _is_tensor(key: str) -> bool:
    return key.endswith(".weight")


class _Reader:
    """Reads keys that have no prefix yet, and no file."""

    def __init__(self, checkpoint: Checkpoint, layout: Gguf, shapes: Mapping[str, Shape]) -> None:
        self._family, self._layout, self._shapes = checkpoint.family, layout, shapes
        self._path = checkpoint.config.path

    def prefixed(self, keys: Mapping[str, Any]) -> dict[str, object]:
        prefix = f"{self._layout.architecture}."
        return {prefix + key: value for key, value in keys.items() if not _is_tensor(key)}

    def _options(self, keys: Mapping[str, Any]) -> GgufOptions:
        vectors = {key: (len(value),) for key, value in keys.items() if _is_tensor(key)}
        metadata, shapes = Config(self._path, self.prefixed(keys)), {**self._shapes, **vectors}
        return GgufOptions(metadata, self._layout.architecture, shapes, keys.__getitem__)

    def asks_for(self, keys: Mapping[str, Any]) -> set[str]:
        self._layout.config(options := self._options(keys))
        return options.asked

    def config(self, keys: Mapping[str, Any]) -> Config:
        return config_of(self._family, self._options(keys))

    def has_gelu(self, keys: Mapping[str, Any]) -> bool:
        usual = _built(self._family, self.config(keys))
        others = (self.config({**keys, "hidden_activation": name}) for name in ("gelu", "gelu_new"))
        return not all(any(_differences(usual, _built(self._family, c), 0)) for c in others)


def _keys(module: nn.Module, config: Config, layout: Gguf, reader: _Reader) -> dict[str, Any]:
    own = layout.metadata(module)
    keys = _shown_by(module, config) | dict(own)
    unread = () if layout.architecture in _TAKES_LONGROPE else LONGROPE_FACTORS.values()
    keys = {key: value for key, value in keys.items() if value is not None and key not in unread}
    wanted = {"vocab_size", *own, *reader.asks_for(keys)}
    if layout.architecture in _TAKES_ROPE_FREQS:
        wanted |= {ROPE_FREQS, "rope.scaling.attn_factor"}
    keys = {key: value for key, value in keys.items() if key in wanted}
    # llama.cpp has one GELU, which its converter takes for every kind. The key is for our reader.
    activation = config.values.get(layout.activation_key)
    if str(activation).startswith("gelu") and reader.has_gelu(keys):
        keys["hidden_activation"] = activation
    return keys


def describe(checkpoint: Checkpoint, layout: Gguf, shapes: Mapping[str, Shape]) -> Description:
    """`shapes` are those of the module's tensors, by llama.cpp's names."""
    family, config = checkpoint.family, checkpoint.config
    module, reader = _built(family, config), _Reader(checkpoint, layout, shapes)
    keys = _keys(module, config, layout, reader)
    read = reader.config(keys)
    theirs = _built(family, read)
    if lost := list(_differences(module, theirs, checkpoint.context)):
        named = ", ".join(_keys_to_blame(checkpoint, read)) or lost[0]
        raise ValueError(f"llama.cpp's {layout.architecture} cannot follow its {named}")
    vectors = {key: value for key, value in keys.items() if _is_tensor(key)}
    return Description(reader.prefixed(keys), vectors, theirs)
