"""The safetensors files of a folder: one, or shards with their index."""

from pathlib import Path

from tensorproof.models.formats.source import NO_PICKLES, Source, read_json_object
from tensorproof.serialization.pinned import changed
from tensorproof.serialization.reader import StoredTensor, TensorFile

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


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


def list_tensors(source: Source) -> list[StoredTensor]:
    shards = [TensorFile(path) for path in _weight_files(source)]
    # Then all of them stood in the folder at one instant, that at which the last was opened.
    for shard in shards[:-1]:
        if not shard.file.is_current():
            raise changed(shard.file.path)
    return [tensor for shard in shards for tensor in shard.tensors]
