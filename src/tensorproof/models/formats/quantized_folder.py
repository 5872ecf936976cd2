"""The folder that `convert --bits` writes.

It is a Hugging Face folder in which a matrix NAME.weight may be replaced by NAME.codes and
NAME.scales, the operands of `tp.quantized_matmul`. Those are [out, ...] in every family, and their
shapes give the bits and the size of a group.
"""

from collections.abc import Collection, Iterator
from typing import Any

from tensorproof import kernels as tp
from tensorproof.kernels.ops.quantized import GROUPS
from tensorproof.models.config import Shape
from tensorproof.models.families.family import Piece
from tensorproof.models.formats.assembly import Rows, assemble
from tensorproof.models.formats.folder import FolderCheckpoint
from tensorproof.models.formats.source import Source
from tensorproof.models.settings import Settings
from tensorproof.models.weights import Quantized, Weight

FORMAT = 1
SECTION = "quantization_config"


def section_for(bits: int) -> dict[str, Any]:
    return {"quant_method": "tensorproof", "format": FORMAT, "bits": bits}


def packed_names(weight_name: str) -> tuple[str, str]:
    layer = weight_name.removesuffix(".weight")
    return f"{layer}.codes", f"{layer}.scales"


def packed_shapes(shape: Shape, bits: int, group: int) -> tuple[Shape, Shape]:
    rows, width = shape
    return (rows, width * bits // 32), (rows, width // group)


class QuantizedCheckpoint(FolderCheckpoint):
    def __init__(self, source: Source, settings: Settings) -> None:
        section = settings.section(SECTION)
        if (found := section.size("format", 0)) > FORMAT:
            raise ValueError(
                f"{source.name} is quantized in format {found}, and this tensorproof reads "
                f"format {FORMAT}; upgrade it"
            )
        if found != FORMAT:
            raise section.invalid("format", str(FORMAT))
        if unknown := sorted(section.values.keys() - section_for(8).keys()):
            raise ValueError(f"{settings.path}: {SECTION}.{unknown[0]} is not supported")
        self.bits = section.size("bits", 0)
        if self.bits not in (4, 8):
            raise section.invalid("bits", "4 or 8")
        super().__init__(source, settings)

    def _form(self, piece: Piece) -> tuple[int, int]:
        """The bits and the group that the stored shapes give, or else the usual ones."""
        codes, scales = (self.tensors.get(name) for name in packed_names(piece.name))
        width = piece.shape[1]
        groups = [group for group in GROUPS if width % group == 0]
        bits = (n for n in (4, 8) if codes and codes.shape[1:] == (width * n // 32,))
        stored = (n for n in groups if scales and scales.shape[1:] == (width // n,))
        return next(bits, self.bits), next(stored, 32 if 32 in groups else 16)

    def _is_quantized(self, pieces: list[Piece]) -> bool:
        """Whether a parameter is stored as codes, or would be if it were not missing."""
        shape = pieces[0].shape
        fits = len(shape) == 2 and shape[1] % GROUPS[0] == 0
        return fits and not all(piece.name in self.tensors for piece in pieces)

    def expected_tensors(self) -> dict[str, tuple[Shape, Collection[str]]]:
        expected = super().expected_tensors()
        for pieces in filter(self._is_quantized, self.pieces.values()):
            for piece in pieces:
                del expected[piece.name]
                codes, scales = packed_names(piece.name)
                shapes = packed_shapes(piece.shape, *self._form(piece))
                expected |= {codes: (shapes[0], ["U32"]), scales: (shapes[1], ["F16"])}
        return expected

    def read(self, parameter: str, device: str, dtype: tp.DType | None) -> Weight:
        pieces = self.pieces[parameter]
        if not self._is_quantized(pieces):
            return super().read(parameter, device, dtype)
        return assemble(Rows(p.shape[0], self._form(p), self._runs(p, device)) for p in pieces)

    def _runs(self, piece: Piece, device: str) -> Iterator[Quantized]:
        codes, scales = (self.tensors[name] for name in packed_names(piece.name))
        bits, _ = self._form(piece)
        for start, chunk in codes.chunks():
            steps = tp.asarray(scales.rows(start, start + len(chunk)), device=device)
            yield Quantized(tp.asarray(chunk, device=device), steps, None, bits)
