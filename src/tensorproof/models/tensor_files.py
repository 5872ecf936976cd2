"""Reads single and sharded safetensors files, a few rows at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tensorproof import kernels as tp
from tensorproof.kernels import dtypes
from tensorproof.models.config import Shape
from tensorproof.models.source import NO_PICKLES, Source, read_json_object

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_DTYPES = {"F16": tp.float16, "BF16": tp.bfloat16, "F32": tp.float32, "F64": tp.float64}
DTYPES = FLOAT_DTYPES | {
    f"{dtype.name[0].upper()}{8 * dtype.itemsize}": dtype for dtype in dtypes.INTEGERS
}
CHUNK_ELEMENTS = 2**20


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    import safetensors

    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file ({error})") from error


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    shape: Shape
    dtype_code: str

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        # The file is mapped afresh for each run: mapped pages count as the process's memory, and
        # would double it by the end of a load.
        with _open(self.path) as file:
            rows: NDArray[Any] = file.get_slice(self.name)[start:stop]
        return rows

    def chunks(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Runs of rows, each with the index of its first."""
        rows = self.shape[0]
        step = max(1, CHUNK_ELEMENTS // math.prod(self.shape[1:]))
        for start in range(0, rows, step):
            yield start, self.rows(start, min(start + step, rows))

    def has_same_data(self, other: "StoredTensor") -> bool:
        return (self.shape, self.dtype_code) == (other.shape, other.dtype_code) and all(
            ours.tobytes() == theirs.tobytes()
            for (_, ours), (_, theirs) in zip(self.chunks(), other.chunks(), strict=True)
        )


def _weight_files(source: Source) -> list[Path]:
    if single := source.find(WEIGHTS_FILE):
        return [single]
    index = source.find(INDEX_FILE)
    if index is None:
        raise FileNotFoundError(f"{source.name} has no {WEIGHTS_FILE}. {NO_PICKLES}")
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(shard, str) and Path(shard).name == shard for shard in weight_map.values()
    ):
        raise ValueError(f"{index}: weight_map must map each tensor to a file in the same folder")
    paths = []
    for shard in sorted(set(weight_map.values())):
        path = source.find(shard)
        if path is None:
            raise FileNotFoundError(f"{source.name} lacks {shard}, which {INDEX_FILE} lists")
        paths.append(path)
    return paths


def tensors_in(path: Path) -> list[StoredTensor]:
    """What a file holds, from its header alone."""
    with _open(path) as file:
        headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return [
            StoredTensor(path, name, tuple(header.get_shape()), header.get_dtype())
            for name, header in headers.items()
        ]


def metadata_of(path: Path) -> dict[str, str]:
    with _open(path) as file:
        return dict(file.metadata() or {})


def list_tensors(source: Source) -> list[StoredTensor]:
    return [tensor for path in _weight_files(source) for tensor in tensors_in(path)]
