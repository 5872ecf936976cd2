"""A GGUF file, read into the layout that the same model's Hugging Face folder gives."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.kernels.quantized_matrix import Weight
from tensorproof.models.config import Config
from tensorproof.models.formats.assembly import LazyRows
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.gguf.config import config_of, with_divisors
from tensorproof.models.formats.gguf.header import GgufTensor, read_header
from tensorproof.models.formats.gguf.tokenizer import KEY, vocabulary_of
from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.nn.state import converted, refuse_faults
from tensorproof.serialization.pinned import PinnedFile
from tensorproof.serialization.reader import CHUNK_ELEMENTS

if TYPE_CHECKING:
    from tokenizers import Tokenizer

ROPE_FACTORS = "rope_freqs.weight"


def rotary_of(module: nn.Module) -> nn.RotaryEmbedding | None:
    return next((m for m in module.modules() if isinstance(m, nn.RotaryEmbedding)), None)


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._file = PinnedFile(path)
        values, tensors = read_header(self._file)
        metadata = Config(path, values)
        self.family, self.config = config_of(metadata, {n: t.shape for n, t in tensors.items()})
        assert self.family.gguf is not None
        self._gguf = self.family.gguf
        self.describe()
        if (rotary := rotary_of(self.skeleton)) and (tensor := tensors.pop(ROPE_FACTORS, None)):
            divisors = self._divisors(tensor, len(rotary.frequencies))
            self.config = with_divisors(self.config, rotary, divisors)
            self.describe()
        self._stored = self._match(tensors)

        self.bos = self.eos = ()
        self._tokenizer = self._template = None
        if vocabulary := vocabulary_of(metadata):
            if len(vocabulary.tokens) > self.vocab_size:
                raise ValueError(
                    f"{path}: {KEY}tokens has {len(vocabulary.tokens)} tokens, but the model has "
                    f"only {self.vocab_size}"
                )
            self.bos, self.eos = vocabulary.ids("bos"), vocabulary.ends()
            # Now, so that the metadata's many small strings are gone before the weights come.
            self._tokenizer = vocabulary.tokenizer()
            self._template = vocabulary.chat_template()
        self._special_tokens = vocabulary.special_tokens() if vocabulary else {}
        ids = {"bos_token_id": next(iter(self.bos), None), "eos_token_id": list(self.eos) or None}
        self.config = self.config.with_defaults(ids)

    def _match(self, tensors: dict[str, GgufTensor]) -> dict[str, GgufTensor]:
        """The stored tensors, by the module's names."""
        expected = {self._gguf.name_of(name): name for name in self.tensors}
        present = {own: tensors[name] for name, own in expected.items() if name in tensors}
        shapes = {own: self.tensors[own].parameter.shape for own in present}
        faults = {
            "missing": [name for name in expected if name not in tensors],
            "unexpected": [name for name in tensors if name not in expected],
            "misshapen": [
                f"{tensor.name} is {list(tensor.shape)} and not {list(shapes[own])}"
                for own, tensor in present.items()
                if tensor.shape != shapes[own]
            ],
            "of an unsupported type": [
                f"{tensor.name} is a vector of {tensor.type.name}"
                for own, tensor in present.items()
                if len(shapes[own]) == 1 and tensor.type.repack
            ],
        }
        refuse_faults(f"the tensors of {self.name} do not fit its metadata", faults)
        return present

    def _divisors(self, tensor: GgufTensor, pairs: int) -> list[float]:
        divisors: list[float] = []
        if tensor.shape == (pairs,) and tensor.type.dtype:
            divisors = tensor.rows(0, pairs).view(tensor.type.dtype.numpy)[:, 0].tolist()
        if not divisors or not all(1e-10 < divisor < 1e20 for divisor in divisors):
            raise ValueError(f"{self.name}: {ROPE_FACTORS} must hold {pairs} positive numbers")
        return divisors

    def stored_dtype(self, name: str) -> tp.DType:
        return self._stored[name].type.dtype or tp.float32

    def rows(self, name: str, device: str, dtype: tp.DType) -> LazyRows:
        tensor = self._stored[name]
        return LazyRows(tensor.shape, tensor.type.form or dtype, self._runs(tensor, device, dtype))

    def _runs(self, tensor: GgufTensor, device: str, dtype: tp.DType) -> Iterator[Weight]:
        count, whole = tensor.shape[0], None
        if axes := self._gguf.row_order(self.skeleton, tensor.name.split(".")[-2]):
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

    def special_tokens(self) -> dict[str, str]:
        return dict(self._special_tokens)

    def close(self) -> None:
        self._file.close()
