"""The `quantization_config` of a folder with float8 weights, as each of three tools writes it."""

from collections.abc import Callable
from typing import NamedTuple

from tensorproof.kernels.ops.block_formats import FLOAT8_GROUP
from tensorproof.models.config import Config

# The tensors show which layers are quantized, and in what dtype their scales are.
_OF_LAYERS = r"quant_method|modules_to_(not_)?convert|ignore(d_layers)?|targets|dequantize"


class Float8Scheme(NamedTuple):
    block: tuple[int, int] | None  # the weights that share a scale, if not a row or a matrix
    rounds_activations: bool  # or the KV cache, in the program that it was made for


def _block(section: Config, key: str) -> tuple[int, int] | None:
    if (block := section.get(key)) is None:
        return None
    is_pair = isinstance(block, list) and len(block) == 2
    if not (is_pair and all(type(n) is int and 0 < n < 2**31 for n in block)):
        raise section.invalid(key, "two positive integers")
    if block[1] % FLOAT8_GROUP:
        raise section.invalid(key, f"a block whose width is a multiple of {FLOAT8_GROUP}")
    return block[0], block[1]


def _one_of(section: Config, key: str, *known: str) -> str:
    """The first is the default, for null too."""
    if section.get(key) is None:
        return known[0]
    return section.choice(key, dict(zip(known, known, strict=True)))


def _fp8(section: Config) -> Float8Scheme:
    _one_of(section, "fmt", "e4m3")
    _one_of(section, "expert_dtype", "fp8")
    _one_of(section, "scale_fmt", "float", "ue8m0")
    _one_of(section, "activation_scheme", "dynamic", "static")
    block = _block(section, "weight_block_size")
    section.refuse_unheeded(_OF_LAYERS, "kv_cache_scheme|weight_per_tensor|act_per_tensor")
    return Float8Scheme(block, True)


def _fbgemm(section: Config) -> Float8Scheme:
    section.refuse_unheeded(_OF_LAYERS, "activation_scale_ub")
    return Float8Scheme(None, True)


def _compressed_weights(weights: Config) -> tuple[int, int] | None:
    weights.choice("type", {"float": None})
    if weights.size("num_bits") != 8:
        raise weights.invalid("num_bits", "8")
    if not weights.flag("symmetric", True):
        raise weights.invalid("symmetric", "true")
    strategy, block = _one_of(weights, "strategy", "tensor", "channel", "block", "group"), None
    if strategy == "block" and (block := _block(weights, "block_structure")) is None:
        raise weights.invalid("block_structure", "two positive integers")
    if strategy == "group" and (block := (1, weights.size("group_size")))[1] % FLOAT8_GROUP:
        raise weights.invalid("group_size", f"a multiple of {FLOAT8_GROUP}")
    # An order of columns that was kept would be a tensor, and be refused.
    weights.refuse_unheeded(r"observer\w*|actorder|group_size|scale_dtype|zp_dtype")
    return block


def _compressed(section: Config) -> Float8Scheme:
    formats = ("float-quantized", "naive-quantized", "mixed-precision")
    _one_of(section, "format", *formats)
    _one_of(section, "quantization_status", "compressed", "frozen")
    _one_of(section.section("sparsity_config"), "format", "dense")
    section.refuse("transform_config")
    groups, blocks = section.section("config_groups"), set[tuple[int, int] | None]()
    rounds = bool(section.get("kv_cache_scheme"))
    for group in map(groups.section, groups.values):
        _one_of(group, "format", *formats)
        if group.get("weights") is not None:
            blocks.add(_compressed_weights(group.section("weights")))
        rounds |= any([group.get("input_activations"), group.get("output_activations")])
        group.refuse_unheeded(_OF_LAYERS)
    if not blocks or len(blocks - {None}) > 1:
        raise section.invalid("config_groups", "of float8 weights, with one size of block at most")
    section.refuse_unheeded(_OF_LAYERS, "global_compression_ratio|version")
    return Float8Scheme(next(filter(None, blocks), None), rounds)


SCHEMES: dict[str, Callable[[Config], Float8Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "compressed-tensors": _compressed,
}
"""By the `quant_method`."""
