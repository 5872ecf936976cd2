"""A GGUF file, read into the layout that the same model's Hugging Face folder gives."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tensorproof import kernels as tp
from tensorproof.kernels.dtypes import as_dtype
from tensorproof.kernels.ops.block_formats import FORMATS
from tensorproof.kernels.quantized_matrix import Quantized, Weight
from tensorproof.models.families.gguf import GgufOptions
from tensorproof.models.formats.assembly import LazyRows
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.filling import FILL_BYTES, Fill, HostRuns, Job
from tensorproof.models.formats.gguf.blocks import in_order
from tensorproof.models.formats.gguf.config import config_of, family_for
from tensorproof.models.formats.gguf.parts import open_files
from tensorproof.models.formats.gguf.placement import placements
from tensorproof.models.formats.gguf.sampling import generation_config_of
from tensorproof.models.formats.gguf.tensors import StoredTensor, match
from tensorproof.models.formats.gguf.tokenizer import KEY, vocabulary_of
from tensorproof.models.formats.source import Name
from tensorproof.models.language_model import LanguageModel
from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.nn.roles import Roles
from tensorproof.nn.state import converted
from tensorproof.serialization.reader import CHUNK_ELEMENTS

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class GgufCheckpoint(Checkpoint):
    def __init__(self, name: Name) -> None:
        metadata, tensors, self._files, self._spans = open_files(name)
        self.file_tensors = tensors
        path, self.name = metadata.path, str(metadata.path)

        def numbers(tensor: str) -> list[float]:
            found: list[float] = tensors[tensor].floats_at(0, tensors[tensor].shape[0]).tolist()
            return found

        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        options_for = partial(GgufOptions, metadata, shapes=shapes, numbers=numbers)
        self.family = family_for(metadata, options_for)
        assert self.family.gguf is not None
        options = options_for(self.family.gguf.architecture)
        self.config = config_of(self.family, options)
        self.describe()
        places = placements(self.family.gguf, self.skeleton, self.tensors)
        tensors = {name: t for name, t in tensors.items() if options.is_for_module(name)}
        self.stored = match(self.name, places, tensors)
        self._matrices = Roles.of(self.skeleton).matrices

        self.bos = self.eos = ()
        self._tokenizer: Tokenizer | None = None
        self._template = None
        self._vocabulary = vocabulary = vocabulary_of(metadata)
        if vocabulary:
            if len(vocabulary.tokens) > self.vocab_size:
                raise ValueError(
                    f"{path}: {KEY}tokens has {len(vocabulary.tokens)} tokens, but the model has "
                    f"only {self.vocab_size}"
                )
            self.bos, self.eos = vocabulary.ids("bos"), vocabulary.ends()
            self._template = vocabulary.chat_template()
        self.generation_config = generation_config_of(metadata)
        self._special_tokens = vocabulary.special_tokens() if vocabulary else {}
        ids = {"bos_token_id": next(iter(self.bos), None), "eos_token_id": list(self.eos) or None}
        self.config = self.config.with_defaults(ids)

    def stored_values(self, *prefixes: str) -> dict[str, bytes]:
        """Of the keys that begin with one of these, each after its type as in the file."""
        spans = {key: span for key, span in self._spans.items() if key.startswith(prefixes)}
        return {key: bytes(self._files[0].read(*span)) for key, span in spans.items()}

    def _keeps_codes(self, name: str) -> bool:
        is_matrix = self.tensors[name].parameter in self._matrices
        return is_matrix and self.stored[name].type.repack is not None

    def stored_dtype(self, name: str) -> tp.DType:
        return self.stored[name].type.dtype or tp.float32

    def rows(self, name: str, device: str, dtype: tp.DType) -> LazyRows:
        stored, shape = self.stored[name], self.tensors[name].parameter.shape or (1,)
        kind, place = stored.type, stored.place
        # A run is some entries of the first axis, which in a stack of floats are whole matrices.
        if kind.dtype is dtype:
            spans = stored.spans(place.count if place.axis else self._rows_to_fill(stored))
            fills = (
                stored.fill(at, start, stop, 1 if place.axis else stop - start)
                for at, start, stop in spans
            )
            return LazyRows(shape, dtype, HostRuns(device, [(shape[1:], dtype)], shape[0], fills))
        if not self._keeps_codes(name):
            return LazyRows(shape, dtype, self._floats(stored, shape[1:], device, dtype))
        shape = (place.stack * place.count, place.width)
        if stored.columns_left is not None:
            return LazyRows(shape, (kind.form, "regrouped"), self._codes(stored, device))
        fills = (
            stored.fill(matrix, start, stop, stop - start)
            if kind.name.lower() in FORMATS
            else Fill(stop - start, partial(stored.repack_into, matrix, start, stop))
            for matrix, start, stop in stored.spans(self._rows_to_fill(stored))
        )
        arrays, weight = kind.repacked(np.zeros((1, stored.row_bytes), np.uint8))
        row = [(array.shape[1:], as_dtype(array.dtype)) for array in arrays]
        return LazyRows(shape, kind.form, HostRuns(device, row, shape[0], fills, weight))

    @staticmethod
    def _rows_to_fill(stored: StoredTensor) -> int:
        return max(1, FILL_BYTES // stored.row_bytes)

    @staticmethod
    def _codes(stored: StoredTensor, device: str) -> Iterator[Weight]:
        for data in stored.runs(max(1, CHUNK_ELEMENTS // stored.place.width)):
            run = stored.type.read(data, device)
            assert isinstance(run, Quantized)
            assert stored.columns_left is not None
            yield in_order(run, stored.columns_left)

    @staticmethod
    def _floats(
        stored: StoredTensor, rest: tuple[int, ...], device: str, dtype: tp.DType
    ) -> Iterator[Weight]:
        place, kind = stored.place, stored.type
        for run in stored.runs(
            place.count if place.axis else max(1, CHUNK_ELEMENTS // place.width)
        ):
            floats = run.view(kind.dtype.numpy) if kind.dtype else kind.floats(run)
            if stored.columns_left is not None:
                floats = floats[:, stored.columns_left]
            tensor = tp.asarray(np.reshape(floats, (-1, *rest)), device=device)
            yield converted(tensor, dtype, place.names[0])

    def load(
        self,
        device: str,
        dtype: tp.DType | None,
        compute: tp.DType | None,
        meanwhile: Job = lambda: None,
    ) -> LanguageModel:
        self._tell_of_widening(dtype or tp.float32)
        return super().load(device, dtype, compute, meanwhile)

    def _tell_of_widening(self, dtype: tp.DType) -> None:
        kinds, weights, size = set(), 0, 0
        for name, stored in self.stored.items():
            if self.tensors[name].parameter in self._matrices and not self._keeps_codes(name):
                for piece in stored.pieces:
                    if not (kind := piece.tensor.type).dtype:
                        count = stored.place.stack * piece.count * stored.place.width
                        kinds.add(kind.name)
                        weights, size = weights + count, size + kind.bytes_of(count)
        if kinds:
            import logging

            from rich.filesize import decimal

            logging.getLogger(__name__).warning(
                f"Note: {', '.join(sorted(kinds))} weights of {self.name} are widened to "
                f"{dtype.name}, and take {decimal(weights * dtype.itemsize)} of memory "
                f"for {decimal(size)} in the file"
            )

    def tokenizer(self) -> "Tokenizer | None":
        if self._vocabulary:  # It is dropped, since its many small strings take much memory.
            self._tokenizer, self._vocabulary = self._vocabulary.tokenizer(), None
        return self._tokenizer

    def chat_template(self) -> ChatTemplate | None:
        return self._template

    def special_tokens(self) -> dict[str, str]:
        return dict(self._special_tokens)

    def close(self) -> None:
        for file in self._files:
            file.close()
