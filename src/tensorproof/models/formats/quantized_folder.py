"""The folder that `convert --bits` writes.

It is a Hugging Face folder in which a matrix NAME.weight may be replaced by NAME.codes and
NAME.scales, the operands of `tp.quantized_matmul`. Those are [out, ...] in every family, and their
shapes give the bits and the size of a group. A stack [experts, out, in] is [experts * out, ...].
"""

from functools import partial

from tensorproof import kernels as tp
from tensorproof.kernels.ops.quantized import GROUPS
from tensorproof.kernels.parameter import as_matrix
from tensorproof.kernels.quantized_matrix import Quantized
from tensorproof.kernels.spec import Shape
from tensorproof.models.config import Config
from tensorproof.models.formats.assembly import LazyRows
from tensorproof.models.formats.filling import HostRuns
from tensorproof.models.formats.folder import Expected, FolderCheckpoint
from tensorproof.models.formats.slabs import row_fills
from tensorproof.models.formats.source import Source
from tensorproof.nn.state import packed_name

FORMAT = 1
SECTION = "quantization_config"


def section_for(bits: int) -> dict[str, object]:
    return {"quant_method": "tensorproof", "format": FORMAT, "bits": bits}


def packed_names(name: str) -> tuple[str, str]:
    return packed_name(name, "codes"), packed_name(name, "scales")


def packed_shapes(shape: Shape, bits: int, group: int) -> tuple[Shape, Shape]:
    rows, width = as_matrix(shape)
    return (rows, width * bits // 32), (rows, width // group)


class QuantizedCheckpoint(FolderCheckpoint):
    def __init__(self, source: Source, config: Config) -> None:
        section = config.section(SECTION)
        if (found := section.size("format", 0)) > FORMAT:
            raise ValueError(
                f"{source.name} is quantized in format {found}, and this tensorproof reads "
                f"format {FORMAT}; upgrade it"
            )
        if found != FORMAT:
            raise section.invalid("format", str(FORMAT))
        if unknown := sorted(section.values.keys() - section_for(8).keys()):
            raise ValueError(f"{config.path}: {SECTION}.{unknown[0]} is not supported")
        self.bits = section.size("bits", 0)
        if self.bits not in (4, 8):
            raise section.invalid("bits", "4 or 8")
        super().__init__(source, config)

    def _form(self, name: str) -> tuple[int, int]:
        """The bits and the group that the stored shapes give, or else the usual ones."""
        codes, scales = map(self.find, packed_names(name))
        width = self.tensors[name].parameter.shape[-1]
        groups = [group for group in GROUPS if width % group == 0]
        bits = (n for n in (4, 8) if codes and codes.shape[1:] == (width * n // 32,))
        stored = (n for n in groups if scales and scales.shape[1:] == (width // n,))
        return next(bits, self.bits), next(stored, 32 if 32 in groups else 16)

    def _is_quantized(self, name: str) -> bool:
        """Whether a parameter is stored as codes, or would be if it were not missing."""
        shape = self.tensors[name].parameter.shape
        is_stored = any(map(self.find, self.places[name].names))
        return len(shape) in (2, 3) and shape[-1] % GROUPS[0] == 0 and not is_stored

    def holds(self, name: str) -> bool:
        return super().holds(name) or super().holds(packed_name(name, "codes"))

    def expected_for(self, name: str) -> Expected:
        if not self._is_quantized(name):
            return super().expected_for(name)
        codes, scales = packed_names(name)
        shapes = packed_shapes(self.tensors[name].parameter.shape, *self._form(name))
        return {codes: (shapes[0], ["U32"]), scales: (shapes[1], ["F16"])}

    def rows(self, name: str, device: str, dtype: tp.DType) -> LazyRows:
        if not self._is_quantized(name):
            return super().rows(name, device, dtype)
        codes, scales = (self.stored[self.family.short_name(part)] for part in packed_names(name))
        form, count = self._form(name), codes.shape[0]
        fills = row_fills([(codes.read_into, scales.read_into)], range(count), codes.row_bytes)
        row = [(stored.shape[1:], stored.dtype) for stored in (codes, scales)]
        runs = HostRuns(device, row, count, fills, partial(Quantized, biases=None, bits=form[0]))
        return LazyRows(as_matrix(self.tensors[name].parameter.shape), form, runs)
