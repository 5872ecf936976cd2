"""A Hugging Face folder in which matrices may be float8 (e4m3), each with a tensor of scales.

A weight is its code times the scale of its block, its row or its matrix.
"""

import logging
import re
from functools import partial

import numpy as np

from tensorproof import kernels as tp
from tensorproof.kernels.convert import HostArray
from tensorproof.kernels.ops.block_formats import FLOAT8_GROUP
from tensorproof.kernels.quantized_matrix import Quantized
from tensorproof.kernels.spec import Shape
from tensorproof.models.config import Config
from tensorproof.models.families.layout import Placement
from tensorproof.models.formats.assembly import LazyRows
from tensorproof.models.formats.filling import HostRuns, Job
from tensorproof.models.formats.float8_config import SCHEMES
from tensorproof.models.formats.folder import Expected, FolderCheckpoint
from tensorproof.models.formats.quantized_folder import SECTION
from tensorproof.models.formats.slabs import row_fills
from tensorproof.models.formats.source import Source
from tensorproof.models.language_model import LanguageModel
from tensorproof.serialization.reader import EXPONENT8, FLOAT8, StoredTensor

# Whatever the first suggests, both multiply the codes.
_ENDINGS = ("_scale_inv", "_scale")
_SCALE_DTYPES = ("F32", "BF16", "F16", EXPONENT8, "U8")
_OF_ACTIVATIONS = re.compile(
    r".*[._](input|output|activation|q|k|v|kv|prob)_(scale(_ub)?|zero_point)"
)
_POWERS = np.append(np.ldexp(np.float32(1), np.arange(255) - 127), np.float32("nan"))


def _spread(
    scales: StoredTensor, height: int, columns: HostArray, rows: range, out: HostArray
) -> None:
    """Each row's scales, from those of its blocks."""
    grid = scales.rows(0, scales.shape[0]).reshape(-1, columns[-1] + 1)
    grid = _POWERS[grid] if scales.dtype is tp.uint8 else grid
    out[...] = grid[:, columns][np.arange(rows.start, rows.stop, rows.step) // height]


class Float8Checkpoint(FolderCheckpoint):
    def __init__(self, source: Source, config: Config) -> None:
        section = config.section(SECTION)
        self._scheme = section.choice("quant_method", SCHEMES)(section)
        super().__init__(source, config)

    def is_unused(self, stored: str) -> bool:
        is_idle = _OF_ACTIVATIONS.fullmatch(stored) is not None and stored not in self.tensors
        return is_idle or super().is_unused(stored)

    def _is_quantized(self, place: Placement) -> bool:
        first = self.find(place.names[0])
        is_matrix = len(place.slab) == 2 and not place.layout.transposed
        return is_matrix and first is not None and first.dtype_code == FLOAT8

    def _scales(self, place: Placement) -> tuple[str, Shape, tuple[int, int]]:
        """The ending of their name, their shape, and the block that each serves."""
        (count, width), first = place.slab, place.names[0]
        blocks: dict[Shape, tuple[int, int]] = {}
        if block := self._scheme.block:
            blocks[-(-count // block[0]), -(-width // block[1])] = block
        blocks |= dict.fromkeys([(count, 1), (count,)], (1, width))
        blocks |= dict.fromkeys([(), (1,), (1, 1)], (count, width))
        ending = next((end for end in _ENDINGS if self.find(first + end)), _ENDINGS[not block])
        stored = self.find(first + ending)
        fitting = (grid for grid in blocks if stored and stored.shape == place.shape_with(grid))
        grid = next(fitting, next(iter(blocks)))
        return ending, place.shape_with(grid), blocks[grid]

    def expected_for(self, name: str) -> Expected:
        if not self._is_quantized(place := self.places[name]):
            return super().expected_for(name)
        ending, shape, _ = self._scales(place)
        forms: Expected = {"": (place.stored_shape, [FLOAT8]), ending: (shape, _SCALE_DTYPES)}
        return {stored + end: form for stored in place.names for end, form in forms.items()}

    def rows(self, name: str, device: str, dtype: tp.DType) -> LazyRows:
        if not self._is_quantized(place := self.places[name]):
            return super().rows(name, device, dtype)
        ending, _, (height, span) = self._scales(place)
        rows, width = place.rows[name], place.slab[1]
        columns = np.arange(0, width, FLOAT8_GROUP if span < width else width) // span
        readers = [
            (codes.read_into, partial(_spread, scales, height, columns))
            for codes, scales in zip(self.slabs(place), self.slabs(place, ending), strict=True)
        ]
        row = [((width,), tp.uint8), (columns.shape, tp.float32)]
        count, fills = len(readers) * len(rows), row_fills(readers, rows, width)
        runs = HostRuns(device, row, count, fills, partial(Quantized.of_blocks, "e4m3"))
        return LazyRows((count, width), ("e4m3", len(columns)), runs)

    def load(
        self,
        device: str,
        dtype: tp.DType | None,
        compute: tp.DType | None,
        meanwhile: Job = lambda: None,
    ) -> LanguageModel:
        if self._scheme.rounds_activations:
            logging.getLogger(__name__).warning(
                f"Note: only the weights of {self.name} are float8 here. Activations stay "
                "unquantized, so results differ a little from programs that round them"
            )
        return super().load(device, dtype, compute, meanwhile)
