"""One GPT, written on the op set, that loads Hugging Face checkpoints and writes text."""

from tensorproof.models.generation.chat import Chat
from tensorproof.models.generation.loop import BatchError, Generation
from tensorproof.models.loading import load
from tensorproof.models.model import Model

__all__ = ["BatchError", "Chat", "Generation", "Model", "load"]
