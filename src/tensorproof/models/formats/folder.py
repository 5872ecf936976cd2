"""A Hugging Face folder: matches its tensors to its config, and reads them."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from tensorproof import kernels as tp
from tensorproof.models.config import Shape, parameter_shapes
from tensorproof.models.families import FAMILIES
from tensorproof.models.families.family import WITHOUT_EFFECT, Family
from tensorproof.models.formats.checkpoint import ChatTemplate, Checkpoint, held_as
from tensorproof.models.formats.shards import list_tensors
from tensorproof.models.formats.source import Source
from tensorproof.models.formats.tokenizer_files import (
    COMPANION_FILES,
    TEMPLATE_FILE,
    TEMPLATES_FOLDER,
    TOKENIZER_SETTINGS_FILE,
    chat_template_of,
    read_tokenizer,
)
from tensorproof.models.settings import Settings
from tensorproof.models.weights import Weight
from tensorproof.nn.state import converted, refuse_faults
from tensorproof.serialization.reader import FLOAT_DTYPES, StoredTensor, blank

if TYPE_CHECKING:
    from tokenizers import Tokenizer

GENERATION_FILE = "generation_config.json"

Ids = tuple[int, ...]


def hold_companions(source: Source) -> None:
    templates = (f"{TEMPLATES_FOLDER}/{name}" for name in source.names(TEMPLATES_FOLDER))
    source.hold([*COMPANION_FILES, *templates])


def generation_ids(source: Source, bos: Ids, eos: Ids) -> tuple[Ids, Ids]:
    """The first and the end tokens that generation_config.json gives, or else these."""
    if (path := source.find(GENERATION_FILE)) is None:
        return bos, eos
    generation = Settings(path)
    return generation.token_ids("bos_token_id", bos), generation.token_ids("eos_token_id", eos)


class DeferredTemplate:
    """Read once. A fault in it is kept too, and raised for whoever asks."""

    def __init__(self) -> None:
        self._found: list[ChatTemplate | ValueError | None] = []

    def get(self, read: Callable[[], ChatTemplate | None]) -> ChatTemplate | None:
        if not self._found:
            try:
                self._found.append(read())
            except ValueError as error:
                self._found.append(ValueError(str(error)))
        if isinstance(found := self._found[0], ValueError):
            raise ValueError(str(found))
        return found


class FolderCheckpoint(Checkpoint):
    family: Family

    def __init__(self, source: Source, settings: Settings) -> None:
        self.source, self.sources = source, (source,)
        self.settings = settings
        self.name = source.name
        self.family = settings.choice("model_type", FAMILIES)
        settings.refuse("auto_map")
        if not settings.flag("is_causal", True):
            raise settings.invalid("is_causal", "true")
        self.config = self.family.read_config(settings)
        settings.refuse_unheeded(*WITHOUT_EFFECT, *self.family.without_effect)

        hold_companions(source)
        self._template = DeferredTemplate()
        self.bos, self.eos = generation_ids(
            source,
            settings.token_ids("bos_token_id", self.family.default_bos),
            settings.token_ids("eos_token_id", self.family.default_eos),
        )

        self.tensors: dict[str, StoredTensor] = {}
        stored = list_tensors(source)
        self._files = {tensor.file for tensor in stored}
        for tensor in stored:
            name = self.family.short_name(tensor.name)
            if name in self.tensors:
                raise ValueError(f"{self.name} holds the tensor {name} twice")
            if not self.family.unused_tensors.fullmatch(name):
                self.tensors[name] = tensor
        if self.config.tied_head:
            self._settle_tied_head()
        self.pieces = self.family.pieces(self.config)
        self._check_tensors()

    def _settle_tied_head(self) -> None:
        """A tied pair may be saved under either name or both, or have come apart in training."""
        head_name, tokens_name = (f"{self.family.layers[n]}.weight" for n in ("head", "tokens"))
        head = self.tensors.pop(head_name, None)
        if head is None:
            return
        tokens = self.tensors.setdefault(tokens_name, head)
        expected = parameter_shapes(self.config)["tokens.weight"]
        readable = head.shape == expected and head.dtype_code in FLOAT_DTYPES
        if tokens is not head and not (readable and head.has_same_data(tokens)):
            self.tensors[head_name] = head
            self.config = replace(self.config, tied_head=False)

    def expected_tensors(self) -> dict[str, tuple[Shape, Collection[str]]]:
        """The shape that each tensor must have, and the dtypes that it may."""
        pieces = (piece for pieces in self.pieces.values() for piece in pieces)
        return {piece.name: (piece.stored_shape, FLOAT_DTYPES) for piece in pieces}

    def _check_tensors(self) -> None:
        expected = self.expected_tensors()
        present = [(n, self.tensors[n], *expected[n]) for n in expected if n in self.tensors]
        faults = {
            "missing": [name for name in expected if name not in self.tensors],
            "unexpected": [name for name in self.tensors if name not in expected],
            "misshapen": [
                f"{name} is {list(tensor.shape)} and not {list(shape)}"
                for name, tensor, shape, _ in present
                if tensor.shape != shape
            ],
            "of an unsupported dtype": [
                f"{name} is {tensor.dtype_code}"
                for name, tensor, _, dtypes in present
                if tensor.dtype_code not in dtypes
            ],
        }
        refuse_faults(f"the tensors of {self.name} do not fit its config.json", faults)

    def read(self, parameter: str, device: str, dtype: tp.DType | None) -> Weight:
        pieces = self.pieces[parameter]
        stored = [self.tensors[piece.name] for piece in pieces]
        target = held_as(device, (FLOAT_DTYPES[tensor.dtype_code] for tensor in stored), dtype)
        weight = blank((pieces[-1].rows.stop, *pieces[-1].shape[1:]), target, device)
        for piece, tensor in zip(pieces, stored, strict=True):
            for start, chunk in tensor.chunks():
                part = converted(tp.asarray(chunk, device=device), target, piece.name)
                if piece.transposed:  # which no parameter of several pieces is
                    weight.write(part.T, start, axis=1)
                else:
                    weight.write(part, piece.rows.start + start)
        return weight.value

    def tokenizer(self) -> "Tokenizer | None":
        return read_tokenizer(self.source)

    def chat_template(self) -> ChatTemplate | None:
        template = self._template.get(lambda: chat_template_of(self.source))
        if template is None:
            self.source.require_known(TOKENIZER_SETTINGS_FILE)
            self.source.require_known(TEMPLATE_FILE)
        return template

    def close(self) -> None:
        for file in self._files:
            file.close()
