"""microgpt: its architecture, and its meta.json with weights.json or weights.safetensors."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensorproof import kernels as tp
from tensorproof.models.config import Config
from tensorproof.models.families.family import MOST_LAYERS, Family, Piece
from tensorproof.models.formats.checkpoint import ChatTemplate, Checkpoint, held_as
from tensorproof.models.formats.source import Source, read_json_object
from tensorproof.models.formats.tokenizer_files import read_tokenizer
from tensorproof.models.settings import Settings
from tensorproof.models.text import characters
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


def read_config(meta: Settings) -> Config:
    if meta.values.get("vocab_size") is None:
        raise meta.invalid("vocab_size", "an integer")
    # Its first versions had one size, and did not write it down.
    width = meta.size("n_embd", 16)
    if "n_embd" in meta.values and meta.values.get("n_head") is None:  # which no shape would show
        raise meta.invalid("n_head", "an integer")
    return Config(
        vocab_size=meta.size("vocab_size", 0),
        context=meta.size("block_size", 16),
        width=width,
        layers=meta.size("n_layer", 1, at_most=MOST_LAYERS),
        heads=meta.divisor("n_head", 4, "the width", width),
        mlp_width=4 * width,
        activation="relu",
        norm="rms",
        norm_gains=False,
        biases=frozenset(),
        embedding_norm=True,
        final_norm=False,
        tied_head=False,
    )


_NAMES = Family(
    read_config=read_config,
    prefix="",
    block="layer",
    layers={
        "tokens": "wte",
        "positions": "wpe",
        "qkv": "attn_wq attn_wk attn_wv",
        "attention_out": "attn_wo",
        "mlp_in": "mlp_fc1",
        "mlp_out": "mlp_fc2",
        "head": "lm_head",
    },
    unused_tensors=re.compile(""),
    default_bos=(),
    default_eos=(),
)


def pieces_of(config: Config) -> dict[str, list[Piece]]:
    """For each parameter, the matrices that it is stacked from, such as `layer0.attn_wq`."""
    return {
        parameter: [
            piece._replace(name=piece.name.removesuffix(".weight").replace("layer.", "layer"))
            for piece in pieces
        ]
        for parameter, pieces in _NAMES.pieces(config).items()
    }


def _read_json_weights(path: Path) -> dict[str, NDArray[Any]]:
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
    family = None

    def __init__(self, source: Source) -> None:
        path = source.find(META_FILE)
        assert path is not None
        self.source, self.name, self.meta = source, source.name, Settings(path)
        self.sources = (source,)
        self.config = read_config(self.meta)
        self.pieces = pieces_of(self.config)
        if self.meta.values.get("special_tokens") not in (None, CHAT_TOKENS):
            raise self.meta.invalid("special_tokens", json.dumps(CHAT_TOKENS))
        self._is_chat = self.meta.values.get("special_tokens") is not None
        self._tokenizer = self._read_tokenizer()
        self.bos = (characters.id_of(self._tokenizer, characters.BOS),)
        self.eos = self.bos
        if self._is_chat:
            self.eos += (characters.id_of(self._tokenizer, characters.END_TURN),)

        self._stored: Mapping[str, StoredTensor | NDArray[Any]]
        if path := source.find(SAFETENSORS_WEIGHTS):
            self._stored = {tensor.name: tensor for tensor in tensors_in(path)}
        elif path := source.find(JSON_WEIGHTS):
            self._stored = _read_json_weights(path)
        else:
            raise FileNotFoundError(f"{self.name} has no {SAFETENSORS_WEIGHTS} or {JSON_WEIGHTS}")
        self._check_tensors()

    def _read_tokenizer(self) -> "Tokenizer":
        marks = characters.chat_marks() if self._is_chat else [characters.BOS]
        chars = self.meta.values.get("chars")
        # Later versions keep a tokenizer of their own in place of the characters.
        tokenizer = read_tokenizer(self.source) if chars is None else None
        if tokenizer is None:
            if not (
                isinstance(chars, list)
                and all(isinstance(c, str) and re.fullmatch(r"[^\ud800-\udfff]", c) for c in chars)
                and len(set(chars)) == len(chars)
            ):
                raise ValueError(f"{self.meta.path}: chars must list distinct single characters")
            tokenizer = characters.character_tokenizer(chars, marks)
        if lacking := [mark for mark in marks if tokenizer.token_to_id(mark) is None]:
            raise ValueError(f"the {TOKENIZER_FILE} of {self.name} lacks {', '.join(lacking)}")
        if (size := tokenizer.get_vocab_size()) != self.config.vocab_size:
            raise self.meta.invalid("vocab_size", f"{size}, the number of its tokens")
        characters.begin_prompts_with(tokenizer, characters.id_of(tokenizer, characters.BOS))
        return tokenizer

    def _check_tensors(self) -> None:
        shapes = {piece.name: piece.shape for pieces in self.pieces.values() for piece in pieces}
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

    def read(self, parameter: str, device: str, dtype: tp.DType | None) -> tp.Tensor:
        runs = []
        for piece in self.pieces[parameter]:
            stored = self._stored[piece.name]
            chunks = stored.chunks() if isinstance(stored, StoredTensor) else [(0, stored)]
            runs += [(tp.asarray(chunk, device=device), piece.name) for _, chunk in chunks]
        target = held_as(device, (rows.dtype for rows, _ in runs), dtype)
        return tp.concat([converted(rows, target, name) for rows, name in runs])

    def tokenizer(self) -> "Tokenizer":
        return self._tokenizer

    def chat_template(self) -> ChatTemplate | None:
        return characters.chat_template() if self._is_chat else None

    def close(self) -> None:
        for stored in self._stored.values():
            if isinstance(stored, StoredTensor):
                stored.file.close()


def write_microgpt(
    folder: Path,
    meta: Mapping[str, Any],
    parameters: Mapping[str, tp.Tensor],
    *,
    as_json: bool = False,
) -> None:
    """With `as_json` the weights are also written unrounded, for its versions before 0.4."""
    config = read_config(Settings(folder / META_FILE, meta))
    matrices = {
        piece.name: parameters[parameter][piece.rows]
        for parameter, pieces in pieces_of(config).items()
        for piece in pieces
    }
    (folder / META_FILE).write_text(json.dumps(meta, indent=2) + "\n")
    # microgpt reads no float64 from this file.
    entries = [Entry.of(name, tp.cast(matrix, tp.float32)) for name, matrix in matrices.items()]
    write_safetensors(folder / SAFETENSORS_WEIGHTS, entries)
    if as_json:
        rows = {name: matrix.tolist() for name, matrix in matrices.items()}
        (folder / JSON_WEIGHTS).write_text(json.dumps(rows, separators=(",", ":")))
