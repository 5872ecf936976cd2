"""microgpt's own folder: meta.json with weights.json or weights.safetensors."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.kernels.convert import HostArray
from tensorproof.models.families.microgpt import MICROGPT
from tensorproof.models.formats.assembly import LazyRows
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.source import Source, read_config, read_json_object
from tensorproof.models.formats.tokenizer_files import read_tokenizer
from tensorproof.models.text import characters
from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.models.text.encoding import TOKENIZER_FILE
from tensorproof.nn.state import converted, refuse_faults
from tensorproof.serialization.reader import FLOAT_DTYPES, StoredTensor, tensors_in
from tensorproof.serialization.writer import Entry, write_safetensors

if TYPE_CHECKING:
    from tokenizers import Tokenizer

META_FILE = "meta.json"
JSON_WEIGHTS = "weights.json"
SAFETENSORS_WEIGHTS = "weights.safetensors"
CHAT_TOKENS = [*characters.ROLES, "end_turn"]


def _own_name(name: str) -> str:
    return name.removesuffix(".weight")


def _read_json_weights(path: Path) -> dict[str, HostArray]:
    matrices = {}
    for name, rows in read_json_object(path).items():
        try:
            matrix = np.array(rows)
            is_numbers = matrix.dtype.kind in "if" and bool(np.isfinite(matrix).all())
        except ValueError:
            is_numbers = False
        if not is_numbers:  # A run that diverged writes null for NaN.
            raise ValueError(f"{path}: {name} must be rows of finite numbers, all of one length")
        matrices[name] = matrix.astype(np.float64)
    return matrices


class MicrogptCheckpoint(Checkpoint):
    family = MICROGPT

    def __init__(self, source: Source) -> None:
        path = source.find(META_FILE)
        assert path is not None
        self.source, self.name, self.config = source, source.name, read_config(path)
        self.sources = (source,)
        self.describe()
        if self.config.values.get("special_tokens") not in (None, CHAT_TOKENS):
            raise self.config.invalid("special_tokens", json.dumps(CHAT_TOKENS))
        self._is_chat = self.config.values.get("special_tokens") is not None
        self._tokenizer = self._read_tokenizer()
        self.bos = (characters.id_of(self._tokenizer, characters.BOS),)
        self.eos = self.bos
        if self._is_chat:
            self.eos += (characters.id_of(self._tokenizer, characters.END_TURN),)

        self._stored: Mapping[str, StoredTensor | HostArray]
        if path := source.find(SAFETENSORS_WEIGHTS):
            self._stored = {tensor.name: tensor for tensor in tensors_in(path)}
        elif path := source.find(JSON_WEIGHTS):
            self._stored = _read_json_weights(path)
        else:
            raise FileNotFoundError(f"{self.name} has no {SAFETENSORS_WEIGHTS} or {JSON_WEIGHTS}")
        self._check_tensors()

    def _read_tokenizer(self) -> "Tokenizer":
        marks = characters.chat_marks() if self._is_chat else [characters.BOS]
        chars = self.config.values.get("chars")
        # Later versions keep a tokenizer of their own in place of the characters.
        tokenizer = read_tokenizer(self.source) if chars is None else None
        if tokenizer is None:
            if not (
                isinstance(chars, list)
                and all(isinstance(c, str) and re.fullmatch(r"[^\ud800-\udfff]", c) for c in chars)
                and len(set(chars)) == len(chars)
            ):
                raise ValueError(f"{self.config.path}: chars must list distinct single characters")
            tokenizer = characters.character_tokenizer(chars, marks)
        if lacking := [mark for mark in marks if tokenizer.token_to_id(mark) is None]:
            raise ValueError(f"the {TOKENIZER_FILE} of {self.name} lacks {', '.join(lacking)}")
        if (size := tokenizer.get_vocab_size()) != self.vocab_size:
            raise self.config.invalid("vocab_size", f"{size}, the number of its tokens")
        characters.begin_prompts_with(tokenizer, characters.id_of(tokenizer, characters.BOS))
        return tokenizer

    def _check_tensors(self) -> None:
        shapes = {_own_name(name): slot.stored_shape for name, slot in self.tensors.items()}
        faults = {
            "missing": [name for name in shapes if name not in self._stored],
            "unexpected": [name for name in self._stored if name not in shapes],
            "misshapen": [
                f"{name} is {list(stored.shape)} and not {list(shapes[name])}"
                for name, stored in self._stored.items()
                if stored.shape != shapes.get(name, stored.shape)
            ],
            "of an unsupported dtype": [
                f"{name} is {stored.dtype_code}"
                for name, stored in self._stored.items()
                if isinstance(stored, StoredTensor) and stored.dtype_code not in FLOAT_DTYPES
            ],
        }
        refuse_faults(f"the weights of {self.name} do not fit its {META_FILE}", faults)

    def stored_dtype(self, name: str) -> tp.DType:
        stored = self._stored[_own_name(name)]
        return FLOAT_DTYPES[stored.dtype_code] if isinstance(stored, StoredTensor) else tp.float64

    def rows(self, name: str, device: str, dtype: tp.DType) -> LazyRows:
        stored = self._stored[own := _own_name(name)]
        chunks = stored.chunks() if isinstance(stored, StoredTensor) else [(0, stored)]
        runs = (converted(tp.asarray(chunk, device=device), dtype, own) for _, chunk in chunks)
        return LazyRows(stored.shape, dtype, runs)

    def tokenizer(self) -> "Tokenizer":
        return self._tokenizer

    def chat_template(self) -> ChatTemplate | None:
        return characters.chat_template() if self._is_chat else None

    def close(self) -> None:
        for stored in self._stored.values():
            if isinstance(stored, StoredTensor):
                stored.file.close()


def write_microgpt(
    folder: Path, meta: Mapping[str, object], module: nn.Module, *, as_json: bool = False
) -> None:
    """With `as_json` the weights are also written unrounded, for its versions before 0.4."""
    matrices = {_own_name(name): weight.value for name, weight in module.named_parameters()}
    (folder / META_FILE).write_text(json.dumps(meta, indent=2) + "\n")
    # microgpt reads no float64 from this file.
    entries = [Entry.of(name, tp.cast(matrix, tp.float32)) for name, matrix in matrices.items()]
    write_safetensors(folder / SAFETENSORS_WEIGHTS, entries)
    if as_json:
        rows = {name: matrix.tolist() for name, matrix in matrices.items()}
        (folder / JSON_WEIGHTS).write_text(json.dumps(rows, separators=(",", ":")))
