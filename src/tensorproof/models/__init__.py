"""Language models on the op set: loading, generation, training, LoRA, quantization and tracing."""

from tensorproof.models.config import Config
from tensorproof.models.conversion import convert, merge
from tensorproof.models.families import register
from tensorproof.models.families.family import Family, Sizes
from tensorproof.models.generation.chat import Chat
from tensorproof.models.generation.loop import BatchError, Generation
from tensorproof.models.model import Model, load
from tensorproof.models.text.characters import character_tokenizer
from tensorproof.models.transformer import Transformer

__all__ = [
    "BatchError",
    "Chat",
    "Config",
    "Family",
    "Generation",
    "Model",
    "Sizes",
    "Transformer",
    "character_tokenizer",
    "convert",
    "load",
    "merge",
    "register",
]
