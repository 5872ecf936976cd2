"""PEFT's adapter_config.json: which modules an adapter changes, at what rank and scale."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from tensorproof.models.config import is_note
from tensorproof.models.formats.source import read_config, split_revision

CONFIG_FILE = "adapter_config.json"

_HONOURED = {"peft_type", "task_type", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights"}
_HONOURED |= {"rank_pattern", "alpha_pattern", "target_modules", "exclude_modules"}
_HONOURED |= {"layers_to_transform", "ensure_weight_tying"}
_WITHOUT_EFFECT = {
    # The base's family already says how its weights lie, and where a block's number stands. PEFT
    # too overrules a `fan_in_fan_out` that contradicts the base.
    "fan_in_fan_out",
    "layers_pattern",
    # These describe the training.
    "auto_mapping",
    "base_model_name_or_path",
    "dtype",
    "inference_mode",
    "lora_dropout",
    "peft_version",
    "revision",
    "runtime_config",
    "torch_dtype",
    # Only `init_lora_weights` sets these to work.
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    # These have values even when their features are off.
    "megatron_core",
    "qalora_group_size",
}
# The others, such as PiSSA and LoftQ, also change the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

T = TypeVar("T")


class _Endings(Generic[T]):
    """Values by patterns for the last parts of a module's name. The first that fits counts.

    A file may name each of thousands of modules, so plain names are looked up and not matched.
    """

    def __init__(self, values: Mapping[str, T], compile: Callable[[str], re.Pattern[str]]) -> None:
        self._plain: dict[str, tuple[int, T]] = {}
        self._patterns: list[tuple[re.Pattern[str], tuple[int, T]]] = []
        for place, (pattern, value) in enumerate(values.items()):
            if re.fullmatch(r"\^?\w+(\\?\.\w+)*", pattern):
                self._plain.setdefault(pattern.replace("\\", ""), (place, value))
            else:
                self._patterns.append((compile(rf"(.*\.)?({pattern})"), (place, value)))

    def get(self, module: str, default: T) -> T:
        parts = module.split(".")
        endings = [f"^{module}", *(".".join(parts[i:]) for i in range(len(parts)))]
        found = [self._plain[ending] for ending in endings if ending in self._plain]
        found += [entry for pattern, entry in self._patterns if pattern.fullmatch(module)]
        return min(found)[1] if found else default


class AdapterConfig:
    """Any option that is on and not known here is refused, so a newer variant is never misread."""

    def __init__(self, path: Path) -> None:
        self._settings = settings = read_config(path)
        settings.choice("peft_type", {"LORA": None}, "LORA")
        settings.choice("bias", {"none": None}, "none")
        if settings.values.get("task_type") not in (None, "CAUSAL_LM", "FEATURE_EXTRACTION"):
            raise settings.invalid("task_type", "CAUSAL_LM")
        if settings.values.get("init_lora_weights", True) not in _PLAIN_STARTS:
            raise settings.invalid("init_lora_weights", "one that leaves the base's weights alone")
        settings.refuse("target_parameters")  # a list of names, which would pass for a note
        others = sorted(settings.values.keys() - _HONOURED - _WITHOUT_EFFECT)
        settings.refuse(*(key for key in others if not is_note(key, settings.values[key])))

        self.values = settings.values
        self.ties_weights = bool(settings.get("ensure_weight_tying"))
        self.base = settings.values.get("base_model_name_or_path")
        self._rank, self._alpha = settings.size("r", 8), settings.number("lora_alpha", 8)
        self._rank_stabilized = settings.flag("use_rslora", False)
        ranks, alphas = settings.section("rank_pattern"), settings.section("alpha_pattern")
        self._ranks = self._endings(
            "rank_pattern", {key: ranks.size(key, self._rank) for key in ranks.values}
        )
        self._alphas = self._endings(
            "alpha_pattern", {key: alphas.number(key, 0) for key in alphas.values}
        )
        self._included = self._modules("target_modules")
        self._excluded = self._modules("exclude_modules")
        targets = settings.values.get("target_modules")
        self._named = frozenset(targets if isinstance(targets, list) else ())
        blocks = settings.values.get("layers_to_transform")
        listed = [] if blocks is None else blocks if isinstance(blocks, list) else [blocks]
        if any(type(block) is not int for block in listed):
            raise settings.invalid("layers_to_transform", "a block's number or a list of them")
        self._blocks = frozenset(listed)

    def _compiled(self, key: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise self._settings.invalid(key, "made of valid regular expressions") from error

    def _endings(self, key: str, values: Mapping[str, T]) -> _Endings[T]:
        return _Endings(values, partial(self._compiled, key))

    def _modules(self, key: str) -> Callable[[str], object] | None:
        """A string is a pattern for whole names, and a list holds their last parts."""
        value = self._settings.values.get(key)
        if not value or value == "all-linear":
            return None
        if isinstance(value, str):
            return self._compiled(key, value).fullmatch
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise self._settings.invalid(key, "a regular expression or a list of names")
        endings = self._endings(key, dict.fromkeys(map(re.escape, value), True))
        return partial(endings.get, default=False)

    def targets(self, module: str) -> bool | None:
        """Whether the module should have weights, or None if the file does not say."""
        if self._included is None:
            return None
        if self._excluded and self._excluded(module):
            return False
        if self._blocks and module not in self._named:
            block = re.search(r"\.(\d+)\.", module)
            if block is None or int(block[1]) not in self._blocks:
                return False
        return bool(self._included(module))

    def rank(self, module: str) -> int:
        return self._ranks.get(module, self._rank)

    def scale(self, module: str) -> float:
        alpha = self._alphas.get(module, self._alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._rank_stabilized else rank)


def plain_config(
    base: str, targets: Iterable[str], *, rank: int, alpha: float, transposed: bool
) -> dict[str, object]:
    """The file's contents, in keys that every release of PEFT knows."""
    name, revision = split_revision(base)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        **({"revision": revision} if revision else {}),
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(targets),
        "fan_in_fan_out": transposed,
        "inference_mode": True,
    }
