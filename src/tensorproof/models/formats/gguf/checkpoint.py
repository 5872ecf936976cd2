"""A GGUF file, read into the layout that the same model's Hugging Face folder gives."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tensorproof import kernels as tp
from tensorproof.models.families import FAMILIES
from tensorproof.models.families.family import Family, Piece
from tensorproof.models.formats.assembly import Rows, assemble
from tensorproof.models.formats.checkpoint import ChatTemplate, Checkpoint, held_as
from tensorproof.models.formats.gguf.config import settings_of, with_divisors
from tensorproof.models.formats.gguf.header import GgufTensor, read_header
from tensorproof.models.formats.gguf.tokenizer import KEY, vocabulary_of
from tensorproof.models.formats.tokenizer_files import write_tokenizer
from tensorproof.models.settings import Settings
from tensorproof.models.weights import Quantized, Weight
from tensorproof.nn.state import converted, refuse_faults
from tensorproof.serialization.pinned import PinnedFile
from tensorproof.serialization.reader import CHUNK_ELEMENTS

if TYPE_CHECKING:
    from tokenizers import Tokenizer

ROPE_FACTORS = "rope_freqs.weight"
_LAYERS = {
    "tokens": "token_embd",
    "positions": "position_embd",
    "attention_norm": "attn_norm",
    "qkv": "attn_qkv",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "attention_out": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp_in": "ffn_up",
    "mlp_out": "ffn_down",
    "final_norm": "output_norm",
    "head": "output",
}
_LLAMA_LAYERS = _LAYERS | {"qkv": "attn_q attn_k attn_v", "mlp_in": "ffn_gate ffn_up"}


class GgufCheckpoint(Checkpoint):
    family: Family

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._file = PinnedFile(path)
        values, tensors = read_header(self._file)
        metadata = Settings(path, values)
        self.settings = settings_of(metadata, {name: t.shape for name, t in tensors.items()})
        self.family = self.settings.choice("model_type", FAMILIES)
        self.config = self.family.read_config(self.settings)
        self.pieces = self.family.pieces(self.config)
        if (rotary := self.config.rotary) and (tensor := tensors.pop(ROPE_FACTORS, None)):
            divisors = self._divisors(tensor, len(rotary.frequencies))
            self.settings = with_divisors(self.settings, rotary, divisors)
            self.config = self.family.read_config(self.settings)
        self._stored = self._match(tensors)

        self.bos = self.eos = ()
        self._tokenizer = self._template = None
        if vocabulary := vocabulary_of(metadata):
            if len(vocabulary.tokens) > self.config.vocab_size:
                raise ValueError(
                    f"{path}: {KEY}tokens has {len(vocabulary.tokens)} tokens, but the model has "
                    f"only {self.config.vocab_size}"
                )
            self.bos, self.eos = vocabulary.ids("bos"), vocabulary.ends()
            # Now, so that the metadata's many small strings are gone before the weights come.
            self._tokenizer = vocabulary.tokenizer()
            self._template = vocabulary.chat_template()
        self._special_tokens = vocabulary.special_tokens() if vocabulary else {}
        ids = {"bos_token_id": next(iter(self.bos), None), "eos_token_id": list(self.eos) or None}
        self.settings = self.settings.with_defaults(ids)

    def _match(self, tensors: dict[str, GgufTensor]) -> dict[str, GgufTensor]:
        """The stored tensors, by the names of our pieces."""
        layers = _LLAMA_LAYERS if self.config.gated else _LAYERS
        theirs = replace(self.family, block="blk", layers=layers).pieces(self.config)
        expected = {
            stored.name: piece
            for parameter, pieces in self.pieces.items()
            for piece, stored in zip(pieces, theirs[parameter], strict=True)
        }
        present = [(tensors[name], piece) for name, piece in expected.items() if name in tensors]
        faults = {
            "missing": [name for name in expected if name not in tensors],
            "unexpected": [name for name in tensors if name not in expected],
            "misshapen": [
                f"{tensor.name} is {list(tensor.shape)} and not {list(piece.shape)}"
                for tensor, piece in present
                if tensor.shape != piece.shape
            ],
            "of an unsupported type": [
                f"{tensor.name} is a vector of {tensor.type.name}"
                for tensor, piece in present
                if len(piece.shape) == 1 and tensor.type.repack
            ],
        }
        refuse_faults(f"the tensors of {self.name} do not fit its metadata", faults)
        return {piece.name: tensor for tensor, piece in present}

    def _divisors(self, tensor: GgufTensor, pairs: int) -> list[float]:
        divisors: list[float] = []
        if tensor.shape == (pairs,) and tensor.type.dtype:
            divisors = tensor.rows(0, pairs).view(tensor.type.dtype.numpy)[:, 0].tolist()
        if not divisors or not all(1e-10 < divisor < 1e20 for divisor in divisors):
            raise ValueError(f"{self.name}: {ROPE_FACTORS} must hold {pairs} positive numbers")
        return divisors

    def float_dtype_of(self, piece: Piece) -> tp.DType:
        return self._stored[piece.name].type.dtype or tp.float32

    def read(self, parameter: str, device: str, dtype: tp.DType | None) -> Weight:
        stored = [self._stored[piece.name] for piece in self.pieces[parameter]]
        target = held_as(device, (t.type.dtype for t in stored if t.type.dtype), dtype)
        return assemble(
            Rows(tensor.shape[0], tensor.type.form, self._runs(tensor, device, target))
            for tensor in stored
        )

    def _shuffle(self, tensor: GgufTensor) -> tuple[int, int, int] | None:
        """If llama.cpp reordered the rows: their first three axes, of which it swapped two."""
        layer, config = tensor.name.split(".")[-2], self.config
        if layer in ("attn_q", "attn_k") and self.settings.values["model_type"] == "llama":
            # It turns neighbours together, where we turn a head's first half with its second.
            return tensor.shape[0] // config.head_width, config.head_width // 2, 2
        return (1, 3, config.heads) if layer == "attn_qkv" and config.qkv_by_head else None

    def _runs(
        self, tensor: GgufTensor, device: str, dtype: tp.DType
    ) -> Iterator[tp.Tensor | Quantized]:
        count, whole = tensor.shape[0], None
        if axes := self._shuffle(tensor):
            whole = tensor.rows(0, count).reshape(*axes, -1).swapaxes(1, 2).reshape(count, -1)
        step = max(1, CHUNK_ELEMENTS // math.prod(tensor.shape[1:]))
        for start in range(0, count, step):
            stop = min(start + step, count)
            data = tensor.rows(start, stop) if whole is None else whole[start:stop]
            run = tensor.type.read(data, device)
            if isinstance(run, tp.Tensor):
                run = converted(tp.reshape(run, (-1, *tensor.shape[1:])), dtype, tensor.name)
            yield run

    def tokenizer(self) -> "Tokenizer | None":
        return self._tokenizer

    def chat_template(self) -> ChatTemplate | None:
        return self._template

    def close(self) -> None:
        self._file.close()

    def write_companions(self, folder: Path) -> None:
        """Write what the model's Hugging Face folder has beside its config and its weights."""
        if self._tokenizer:
            model_type = self.settings.values["model_type"]
            write_tokenizer(
                folder, self._tokenizer, self._special_tokens, self._template, model_type=model_type
            )
