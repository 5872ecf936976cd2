"""Checked access to the keys that a GGUF file has for its architecture."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

from tensorproof.kernels.spec import Shape
from tensorproof.models.config import MOST_LAYERS, Config

ROPE_FREQS = "rope_freqs.weight"
LONGROPE_FACTORS = {f"{end}_factor": f"rope_factors_{end}.weight" for end in ("long", "short")}

# Options that may be present, with the one value at which they do nothing.
_IDLE = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "nextn_predict_layers": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "tensor_data_layout": "Meta AI original pth",
}
_WITHOUT_EFFECT = (
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "pooling_type",  # of embeddings, which leaves the logits alone
    # The converter copies these from any config that has them. Each architecture reads one
    # epsilon, and the rest wait on experts or a sliding window.
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "expert_gating_func",
    "expert_group_count",
    "expert_group_used_count",
    "rope.freq_base_swa",
)
# The keys of YaRN, to transformers' names.
YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


class GgufOptions:
    """The keys of the architecture. One that is never asked for would go unheeded.

    A file that is written gets those that are asked for.
    """

    def __init__(
        self,
        metadata: Config,
        architecture: str,
        shapes: Mapping[str, Shape],
        numbers: Callable[[str], Sequence[float]],
    ) -> None:
        self.metadata = metadata
        self.shapes = shapes
        """The tensors', since only their presence tells of biases and of a tied head."""
        self.asked: set[str] = set()
        """The keys without their prefix, and the tensors that were read as part of the config."""
        self._numbers = numbers
        self._prefix = f"{architecture}."
        self._unused: list[str] = []

    def key(self, option: str) -> str:
        """Its name in `metadata`. From now on it counts as heeded."""
        self.asked.add(option)
        return self._prefix + option

    def has(self, option: str) -> bool:
        return self.key(option) in self.metadata.values

    def count(self, option: str, default: int = 0) -> int:
        """As `size`, but it may be zero."""
        value = self.metadata.get(self.key(option), default)
        if type(value) is not int or not 0 <= value <= 2**31:
            raise self.metadata.invalid(self.key(option), "an integer, zero or more")
        return value

    def number(self, option: str, default: float) -> float:
        return self.metadata.number(self.key(option), default)

    def flag(self, option: str, default: bool) -> bool:
        return self.metadata.flag(self.key(option), default)

    def layers(self) -> int:
        return self.size("block_count", at_most=MOST_LAYERS)

    def per_layer(self, option: str, default: int | None = None) -> list[int]:
        """An integer or a flag for each layer. The file may have one for all."""
        value, layers = self.metadata.get(self.key(option), default), self.layers()
        values = value if isinstance(value, list) else [value] * layers
        if len(values) != layers or not all(isinstance(v, int) and v >= 0 for v in values):
            raise self.metadata.invalid(self.key(option), f"an integer, or {layers} of them")
        return values

    def layer_types(self, period: int) -> list[str]:
        """As in transformers. Unless the file says otherwise, every `period`th has no window."""
        option = "attention.sliding_window_pattern"
        if isinstance(self.metadata.get(self.key(option)), list):
            slides = self.per_layer(option)
        else:
            period = self.count(option, period)
            slides = [not period or (i + 1) % period for i in range(self.layers())]
        return ["sliding_attention" if does else "full_attention" for does in slides]

    def factors(self, tensor: str, pairs: int | None = None) -> list[float] | None:
        """A vector of positive numbers, such as rope_freqs.weight, if the file has it."""
        self.asked.add(tensor)
        if (shape := self.shapes.get(tensor)) is None:
            return None
        fits = len(shape) == 1 and pairs in (None, shape[0]) and shape[0] <= 2**16
        found = list(self._numbers(tensor)) if fits else []
        if not found or not all(1e-10 < factor < math.inf for factor in found):
            count = f"{pairs} " if pairs else ""
            raise ValueError(f"{self.metadata.path}: {tensor} must hold {count}positive numbers")
        return found

    def pass_over(self, pattern: str) -> None:
        """The file may hold tensors of these names, which leave the logits alone."""
        self._unused.append(pattern)

    def is_for_module(self, tensor: str) -> bool:
        return tensor not in self.asked and not any(re.fullmatch(p, tensor) for p in self._unused)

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
            option = key.removeprefix(self._prefix)
            is_heeded = option == key or option in self.asked or option in _WITHOUT_EFFECT
            if not is_heeded and value != _IDLE.get(option):
                raise ValueError(f"{self.metadata.path}: {key} is not supported")

    def epsilon(self, norm: str) -> float:
        return self.metadata.positive(self.key(f"attention.{norm}_epsilon"))

    def sizes(self, mlp_varies: bool = False) -> dict[str, int]:
        """Those that every architecture has, by transformers' usual keys."""
        widths = self.metadata.get(self.key("feed_forward_length"))
        return {
            "hidden_size": self.size("embedding_length"),
            # Where the layers differ, the family must look at the others.
            "intermediate_size": self.per_layer("feed_forward_length")[0]
            if isinstance(widths, list) and mlp_varies
            else self.size("feed_forward_length"),
            "max_position_embeddings": self.size("context_length"),
            "num_attention_heads": self.size("attention.head_count"),
            "num_hidden_layers": self.layers(),
        }

    def plain_head_width(self) -> int:
        """For an architecture whose heads share its width, and are not grouped."""
        heads = self.size("attention.head_count")
        width = max(self.size("embedding_length") // heads, 1)
        self.require("attention.head_count_kv", heads, "as the heads")
        for option in ("attention.key_length", "attention.value_length"):
            self.require(option, width, "the width of a head")
        return width

    def rope_parameters(self, base: float = 10_000.0) -> dict[str, object]:
        """As in transformers, with the file's linear scaling, YaRN or LongRoPE."""
        metadata, key = self.metadata, self.key
        rope: dict[str, object] = {"rope_theta": metadata.positive(key("rope.freq_base"), base)}
        lists = {name: self.factors(tensor) for name, tensor in LONGROPE_FACTORS.items()}
        if any(lists.values()):
            return rope | self._longrope(lists)
        kinds = {kind: kind for kind in ("none", "linear", "yarn")}
        kind = metadata.choice(key("rope.scaling.type"), kinds, "linear")
        # To llama.cpp, a factor of 0 means none.
        factor = self.number("rope.scaling.factor", self.number("rope.scale_linear", 0)) or 1
        if kind == "none" or factor == 1:
            return rope | {"rope_type": "default"}
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            rope["original_max_position_embeddings"] = self._first_context()
            for ours, theirs in YARN_KEYS.items():
                if self.has(option := f"rope.scaling.{ours}"):
                    rope[theirs] = metadata.positive(key(option))
            if self.has("rope.scaling.yarn_truncate"):
                rope["truncate"] = self.flag("rope.scaling.yarn_truncate", True)
            if (more := metadata.positive(key("rope.scaling.attn_factor"), 1)) != 1:
                usual = 1 + 0.1 * math.log(max(factor, 1))
                given = self.number("rope.scaling.yarn_attn_factor", usual)
                rope["attention_factor"] = more * given
        return rope

    def _first_context(self) -> int:
        return self.size("rope.scaling.original_context_length", self.size("context_length"))

    def _longrope(self, lists: Mapping[str, list[float] | None]) -> dict[str, object]:
        for name, factors in lists.items():
            if factors is None:
                raise ValueError(f"{self.metadata.path} lacks {LONGROPE_FACTORS[name]}")
        self.metadata.choice(self.key("rope.scaling.type"), {"longrope": None}, "longrope")
        return {
            "rope_type": "longrope",
            **lists,
            "original_max_position_embeddings": self._first_context(),
            "factor": max(self.size("context_length") / self._first_context(), 1.0),
            "attention_factor": self.metadata.positive(self.key("rope.scaling.attn_factor"), 1),
        }
