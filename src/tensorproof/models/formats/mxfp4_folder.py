"""A Hugging Face folder with `quant_method: mxfp4`, as gpt-oss is published.

A matrix NAME may be replaced by NAME_blocks, with 32 codes in each 16 bytes, and NAME_scales, with
an exponent for each block. Those are [out, ...] even where the floats are stored transposed.
"""

from functools import partial

from tensorproof import kernels as tp
from tensorproof.kernels.ops.block_formats import FORMATS
from tensorproof.kernels.quantized_matrix import Quantized
from tensorproof.models.config import Config
from tensorproof.models.families.layout import Placement
from tensorproof.models.formats.assembly import LazyRows
from tensorproof.models.formats.filling import HostRuns
from tensorproof.models.formats.folder import Expected, FolderCheckpoint
from tensorproof.models.formats.quantized_folder import SECTION
from tensorproof.models.formats.slabs import row_fills
from tensorproof.models.formats.source import Source
from tensorproof.serialization.reader import EXPONENT8

BLOCKS, SCALES = "_blocks", "_scales"
_BLOCK, _BYTES = FORMATS["e2m1"].block_weights, FORMATS["e2m1"].block_bytes


class Mxfp4Checkpoint(FolderCheckpoint):
    def __init__(self, source: Source, config: Config) -> None:
        # The tensors show which are quantized, and the results are those of dequantized ones.
        config.section(SECTION).refuse_unheeded("quant_method|modules_to_not_convert|dequantize")
        super().__init__(source, config)

    def holds(self, name: str) -> bool:
        return any(self.find(name + end) for end in ("", BLOCKS, SCALES))

    def _is_quantized(self, place: Placement) -> bool:
        is_matrix = len(place.slab) == 2 and place.slab[1] % _BLOCK == 0
        return is_matrix and self.find(place.names[0]) is None and self.holds(place.names[0])

    def expected_for(self, name: str) -> Expected:
        if not self._is_quantized(place := self.places[name]):
            return super().expected_for(name)
        scales = place.shape_with((place.slab[0], place.slab[1] // _BLOCK))
        forms: Expected = {BLOCKS: ((*scales, _BYTES), ["U8"]), SCALES: (scales, ["U8", EXPONENT8])}
        return {stored + end: form for stored in place.names for end, form in forms.items()}

    def rows(self, name: str, device: str, dtype: tp.DType) -> LazyRows:
        if not self._is_quantized(place := self.places[name]):
            return super().rows(name, device, dtype)
        rows, width = place.rows[name], place.slab[1]
        slabs = zip(self.slabs(place, BLOCKS), self.slabs(place, SCALES), strict=True)
        readers = [(blocks.read_into, scales.read_into) for blocks, scales in slabs]
        row = [((width // _BLOCK * _BYTES,), tp.uint8), ((width // _BLOCK,), tp.uint8)]
        count, fills = len(readers) * len(rows), row_fills(readers, rows, width // 2)
        runs = HostRuns(device, row, count, fills, partial(Quantized.of_blocks, "e2m1"))
        return LazyRows((count, width), "e2m1", runs)
