"""One GPT, written on the op set, that loads Hugging Face checkpoints and writes text."""

from tensorproof.models.chat import Chat
from tensorproof.models.generation import Generation
from tensorproof.models.loading import load
from tensorproof.models.model import Model

__all__ = ["Chat", "Generation", "Model", "load"]
