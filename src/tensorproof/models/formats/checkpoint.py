"""What every format of checkpoint gives, and the way from there to a GPT on a device."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from tensorproof import kernels as tp
from tensorproof.kernels.devices import backend_for
from tensorproof.models.config import Config, parameter_shapes
from tensorproof.models.families.family import Family
from tensorproof.models.formats.source import Source
from tensorproof.models.gpt import GPT
from tensorproof.models.weights import Quantized, Weight, parts_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class ChatTemplate(NamedTuple):
    text: str  # in Jinja, as transformers renders it
    special_tokens: Mapping[str, str]  # its variables, such as bos_token
    others: Mapping[str, str] = {}  # by their names, such as tool_use


class Checkpoint(ABC):
    """A model's files, found to agree with its config. Opening one reads no weight into memory."""

    name: str
    config: Config
    family: Family | None
    """How the Hugging Face folder of this model names its tensors, if it can have one."""
    bos: tuple[int, ...]
    eos: tuple[int, ...]
    sources: tuple[Source, ...] = ()

    @abstractmethod
    def read(self, parameter: str, device: str, dtype: tp.DType | None) -> Weight:
        """One parameter. Unless it is quantized it has `dtype`, or else what the device prefers."""

    @abstractmethod
    def tokenizer(self) -> "Tokenizer | None": ...

    @abstractmethod
    def chat_template(self) -> ChatTemplate | None: ...

    @abstractmethod
    def close(self) -> None:
        """Let go of the weights' files, whose room on the disk an open one would keep."""

    def require_bare(self) -> None:  # noqa: B027
        """Raise if an adapter is part of it, which work on its weights alone would leave out."""

    def settle(self) -> None:
        """Read what a model may need after its folder has changed, and see that it all agrees."""
        if not all(source.is_fixed for source in self.sources):
            with suppress(OSError, ValueError):  # which only a chat need hear of
                self.chat_template()
        for source in self.sources:
            source.confirm()

    def load(self, device: str, dtype: tp.DType | None, compute: tp.DType | None) -> GPT:
        activations = tp.float64 if dtype is tp.float64 else tp.float32
        # Biases and gains are a thousandth of the model, and join the activations uncast.
        parameters = {
            name: self.read(name, device, activations if len(shape) == 1 else dtype)
            for name, shape in parameter_shapes(self.config).items()
        }
        parts = (part for weight in parameters.values() for part in parts_of(weight))
        if compute is tp.int8 and not any(isinstance(part, Quantized) for part in parts):
            raise ValueError(
                f"compute int8 needs quantized weights, and {self.name} has none; "
                "make them with `tensorproof convert --bits 8`"
            )
        return GPT(self.config, parameters, dtype=activations, compute=compute or activations)


def held_as(device: str, stored: Iterable[tp.DType], asked: tp.DType | None) -> tp.DType:
    """The dtype for a weight whose pieces are stored in these."""
    if asked:
        return asked
    kinds = set(stored)
    wide = tp.float64 if tp.float64 in kinds else tp.float32
    return backend_for(device).weight_dtype(kinds.pop() if len(kinds) == 1 else wide)
