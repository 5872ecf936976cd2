"""Language models on the op set: loading, generation, training, LoRA, quantization and tracing."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from tensorproof.lazy import collector_paused as _collector_paused

with _collector_paused():
    from tensorproof.models.config import Config
    from tensorproof.models.families import register
    from tensorproof.models.families.family import Family, Sizes
    from tensorproof.models.families.layout import Layout
    from tensorproof.models.families.multimodal import Multimodal
    from tensorproof.models.generation.chat import Chat
    from tensorproof.models.generation.logprobs import Alternative, TokenLogprob
    from tensorproof.models.generation.loop import BatchError, Completion, Generation
    from tensorproof.models.generation.options import Options
    from tensorproof.models.model import Model, load
    from tensorproof.models.text.characters import character_tokenizer
    from tensorproof.models.transformer import Transformer

if TYPE_CHECKING:
    from tensorproof.models.conversion import convert, merge
    from tensorproof.models.training.finetuning import finetune
    from tensorproof.models.training.full_training import train
    from tensorproof.models.training.results import (
        TrainingInterrupted,
        TrainingProgress,
        TrainingResult,
    )

# These load when they are first used, so that generation does not wait for them.
_LATE = {
    "TrainingInterrupted": "training.results",
    "TrainingProgress": "training.results",
    "TrainingResult": "training.results",
    "convert": "conversion",
    "finetune": "training.finetuning",
    "merge": "conversion",
    "train": "training.full_training",
}

__all__ = [
    "Alternative",
    "BatchError",
    "Chat",
    "Completion",
    "Config",
    "Family",
    "Generation",
    "Layout",
    "Model",
    "Multimodal",
    "Options",
    "Sizes",
    "TokenLogprob",
    "TrainingInterrupted",
    "TrainingProgress",
    "TrainingResult",
    "Transformer",
    "character_tokenizer",
    "convert",
    "finetune",
    "load",
    "merge",
    "register",
    "train",
]


def __getattr__(name: str) -> object:
    if name in _LATE:
        return getattr(_import_module(f"{__name__}.{_LATE[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
