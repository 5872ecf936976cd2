"""What a family needs to say how llama.cpp stores it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorproof.kernels.spec import Shape
from tensorproof.models.config import MOST_LAYERS, Config

# Options that may be present, with the one value at which they do nothing.
_IDLE = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "tensor_data_layout": "Meta AI original pth",
}
_WITHOUT_EFFECT = (
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "pooling_type",  # of embeddings, which leaves the logits alone
    # The converter copies these from any config that has them. Each architecture reads one
    # epsilon, and the rest wait on experts or a sliding window, which are refused.
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "expert_gating_func",
    "expert_group_count",
    "expert_group_used_count",
    "rope.freq_base_swa",
)
# The keys of YaRN, to transformers' names.
_YARN = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


class GgufOptions:
    """The keys of the architecture. One that is never asked for would go unheeded."""

    def __init__(self, metadata: Config, architecture: str, shapes: Mapping[str, Shape]) -> None:
        self.metadata = metadata
        self.shapes = shapes
        """The tensors', since only their presence tells of biases and of a tied head."""
        self._prefix = f"{architecture}."
        self._heeded = {self._prefix + key for key in _WITHOUT_EFFECT}

    def key(self, option: str) -> str:
        self._heeded.add(self._prefix + option)
        return self._prefix + option

    def size(self, option: str, default: int = 0, at_most: int = 2**31) -> int:
        value = self.metadata.size(self.key(option), default, at_most=at_most)
        if not value:
            raise self.metadata.invalid(self.key(option), "an integer")
        return value

    def require(self, option: str, value: int, meaning: str) -> None:
        if self.size(option, value) != value:
            raise self.metadata.invalid(self.key(option), f"{value}, {meaning}")

    def refuse_the_rest(self) -> None:
        for key, value in self.metadata.values.items():
            unheeded = key.startswith(self._prefix) and key not in self._heeded
            if unheeded and value != _IDLE.get(key.removeprefix(self._prefix)):
                raise ValueError(f"{self.metadata.path}: {key} is not supported")

    def epsilon(self, norm: str) -> float:
        return self.metadata.positive(self.key(f"attention.{norm}_epsilon"))

    def sizes(self) -> dict[str, int]:
        """Those that every architecture has, by transformers' usual keys."""
        return {
            "hidden_size": self.size("embedding_length"),
            "intermediate_size": self.size("feed_forward_length"),
            "max_position_embeddings": self.size("context_length"),
            "num_attention_heads": self.size("attention.head_count"),
            "num_hidden_layers": self.size("block_count", at_most=MOST_LAYERS),
        }

    def plain_head_width(self) -> int:
        """For an architecture whose heads share its width, and are not grouped."""
        heads = self.size("attention.head_count")
        width = max(self.size("embedding_length") // heads, 1)
        self.require("attention.head_count_kv", heads, "as the heads")
        for option in ("attention.key_length", "attention.value_length"):
            self.require(option, width, "the width of a head")
        return width

    def rope_parameters(self) -> dict[str, object]:
        metadata, key = self.metadata, self.key
        kinds = {kind: kind for kind in ("none", "linear", "yarn")}
        kind = metadata.choice(key("rope.scaling.type"), kinds, "linear")
        # To llama.cpp, a factor of 0 means none.
        older = metadata.number(key("rope.scale_linear"), 0)
        factor = metadata.number(key("rope.scaling.factor"), older) or 1
        base = {"rope_theta": metadata.positive(key("rope.freq_base"), 10_000.0)}
        if kind == "none" or factor == 1:
            return base | {"rope_type": "default"}
        rope: dict[str, object] = base | {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            first = self.size("rope.scaling.original_context_length", self.size("context_length"))
            rope["original_max_position_embeddings"] = first
            for ours, theirs in _YARN.items():
                if (name := key(f"rope.scaling.{ours}")) in metadata.values:
                    rope[theirs] = metadata.positive(name)
        return rope


def _as_they_are(module: object, layer: str) -> None:
    return None


@dataclass(frozen=True)
class Gguf:
    """How llama.cpp stores a family.

    Attributes:
        architecture: llama.cpp's name for it.
        config: The values of config.json, from the file's metadata.
        names: From the end of a layer's name to llama.cpp's, which in a block follows "blk.N.".
        row_order: For a layer whose rows llama.cpp has reordered, by the module and its name there:
            their first three axes in the file, of which the last two are to be swapped.
        activation_key: The config's key for the activation function.
    """

    architecture: str
    config: Callable[[GgufOptions], Mapping[str, object]]
    names: Mapping[str, str]
    row_order: Callable[[Any, str], tuple[int, int, int] | None] = _as_they_are
    activation_key: str = "hidden_act"

    def name_of(self, tensor: str) -> str:
        layer, _, kind = tensor.rpartition(".")
        own = next(new for end, new in self.names.items() if f".{layer}".endswith(f".{end}"))
        block = next((f"blk.{part}." for part in layer.split(".") if part.isdigit()), "")
        return f"{block}{own}.{kind}"
