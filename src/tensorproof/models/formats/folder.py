"""A Hugging Face folder: matches its tensors to its config, and reads them."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from tensorproof import kernels as tp
from tensorproof.kernels.spec import Shape
from tensorproof.models.config import Config
from tensorproof.models.families import family_of
from tensorproof.models.families.family import WITHOUT_EFFECT
from tensorproof.models.families.layout import Placement, placements
from tensorproof.models.formats.assembly import LazyRows
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.shards import list_tensors
from tensorproof.models.formats.slabs import plain_rows, slabs_of
from tensorproof.models.formats.source import Source, read_config
from tensorproof.models.formats.tokenizer_files import (
    COMPANION_FILES,
    GENERATION_FILE,
    TEMPLATE_FILE,
    TEMPLATES_FOLDER,
    TOKENIZER_SETTINGS_FILE,
    chat_template_of,
    copy_companions,
    read_tokenizer,
)
from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.nn.state import packed_name, refuse_faults
from tensorproof.serialization.reader import DTYPES, FLOAT_DTYPES, StoredTensor

if TYPE_CHECKING:
    from tokenizers import Tokenizer


Ids = tuple[int, ...]
Expected = dict[str, tuple[Shape, Collection[str]]]
"""The shape that each stored tensor must have, and the dtypes that it may."""
_OTHER_DTYPES = DTYPES.keys() - FLOAT_DTYPES


def hold_companions(source: Source) -> None:
    templates = (f"{TEMPLATES_FOLDER}/{name}" for name in source.names(TEMPLATES_FOLDER))
    source.hold([*COMPANION_FILES, *templates])


def generation_ids(source: Source, bos: Ids, eos: Ids) -> tuple[Ids, Ids]:
    """The first and the end tokens that generation_config.json gives, or else these."""
    if (path := source.find(GENERATION_FILE)) is None:
        return bos, eos
    generation = read_config(path)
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
    def __init__(self, source: Source, config: Config) -> None:
        self.source, self.sources = source, (source,)
        self.name, self.config = source.name, config
        config.refuse("auto_map")
        self.family = family = family_of(config)
        if not config.flag("is_causal", True):
            raise config.invalid("is_causal", "true")
        self.describe()
        config.refuse_unheeded(*WITHOUT_EFFECT, *family.without_effect)

        hold_companions(source)
        self._template = DeferredTemplate()
        if path := source.find(GENERATION_FILE):
            self.generation_config = read_config(path).values
        self.bos, self.eos = generation_ids(
            source,
            config.token_ids("bos_token_id", family.default_bos),
            config.token_ids("eos_token_id", family.default_eos),
        )

        self.stored: dict[str, StoredTensor] = {}
        """By their names without the family's prefix."""
        listed = list_tensors(source)
        self._files = {tensor.file for tensor in listed}
        for tensor in listed:
            name = family.short_name(tensor.name)
            if name in self.stored:
                raise ValueError(f"{self.name} holds the tensor {name} twice")
            if not self.is_unused(tensor.name):
                self.stored[name] = tensor
        if untied := tuple(name for name in self.ties if self._has_come_apart(name)):
            self.untied = untied
            self.describe()
        self.places = placements(family.layouts, self.tensors, self.holds)
        self._check_tensors()

    def is_unused(self, stored: str) -> bool:
        return self.family.is_unused(stored, self.skeleton)

    def find(self, name: str) -> StoredTensor | None:
        return self.stored.get(self.family.short_name(name))

    def holds(self, name: str) -> bool:
        """Whether it has this stored tensor, quantized or not."""
        return self.find(name) is not None

    def slabs(self, place: Placement, suffix: str = "") -> list[StoredTensor]:
        names = (self.family.short_name(name + suffix) for name in place.names)
        return slabs_of(place, [self.stored[name] for name in names])

    def _has_come_apart(self, name: str) -> bool:
        """A tied pair may be saved under either name or both, or have come apart in training."""
        first = self.ties[name]
        if (own := self.find(name)) is None:
            return self.find(packed_name(name, "codes")) is not None
        other = self.stored.setdefault(self.family.short_name(first), own)
        is_readable = own.shape == self.tensors[first].stored_shape and own.dtype_code in DTYPES
        if other is not own and not (is_readable and own.has_same_data(other)):
            return True
        del self.stored[self.family.short_name(name)]
        return False

    def expected_for(self, name: str) -> Expected:
        """The stored tensors that hold one of the module's."""
        place, is_float = self.places[name], self.tensors[name].parameter.dtype.is_float
        # A stack's entries must agree in dtype, since one array holds them.
        first = self.find(place.names[0]) if place.slabs > 1 else None
        dtypes: Collection[str] = FLOAT_DTYPES if is_float else _OTHER_DTYPES
        if first and first.dtype_code in dtypes:
            dtypes = [first.dtype_code]
        return dict.fromkeys(place.names, (place.stored_shape, dtypes))

    def _check_tensors(self) -> None:
        expected = {
            self.family.short_name(stored): form
            for name in self.tensors
            for stored, form in self.expected_for(name).items()
        }
        present = [(n, self.stored[n], *expected[n]) for n in expected if n in self.stored]
        faults = {
            "missing": [name for name in expected if name not in self.stored],
            "unexpected": sorted(name for name in self.stored if name not in expected),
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

    def stored_dtype(self, name: str) -> tp.DType:
        tensor = self.find(self.places[name].names[0])
        return DTYPES.get(tensor.dtype_code, tp.float32) if tensor else tp.float32

    def rows(self, name: str, device: str, dtype: tp.DType) -> LazyRows:
        place, shape = self.places[name], self.tensors[name].parameter.shape or (1,)
        return plain_rows(place, name, shape, self.slabs(place), device, dtype)

    def tokenizer(self) -> "Tokenizer | None":
        return read_tokenizer(self.source)

    def chat_template(self) -> ChatTemplate | None:
        template = self._template.get(lambda: chat_template_of(self.source))
        if template is None:
            self.source.require_known(TOKENIZER_SETTINGS_FILE)
            self.source.require_known(TEMPLATE_FILE)
        return template

    def write_companions(self, folder: Path) -> None:
        copy_companions(self.source, folder)

    def close(self) -> None:
        for file in self._files:
            file.close()
