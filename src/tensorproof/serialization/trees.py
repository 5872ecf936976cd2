"""`tp.save` and `tp.load`: a tree of tensors as one safetensors file."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof.files import replacing
from tensorproof.kernels.devices import resolve_device
from tensorproof.kernels.operators import Operators
from tensorproof.kernels.spec import MAX_RANK
from tensorproof.kernels.tree import require_depth
from tensorproof.serialization.reader import CHUNK_ELEMENTS, DTYPES, TensorFile, metadata_of
from tensorproof.serialization.writer import Entry, write_safetensors

FORMAT = 1
_KEY = "tensorproof.tree"
_PLAIN = (bool, int, float, str)


def save(path: str | os.PathLike[str], tree: object, *, overwrite: bool = False) -> None:
    """Write tensors, in any nesting of dicts, lists and tuples, to a safetensors file.

    Numbers, strings and None may stand among them. Each tensor is named by its path, such as
    "layers.0.weight". The file is replaced whole or not at all, and only if `save` wrote it or
    `overwrite` is given.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save: the path comes first, and got a {type(path).__name__}")
    path, tensors = Path(path).expanduser(), {}  # type: ignore[var-annotated]
    layout = _layout(tree, (), tensors)
    # Other programs keep the metadata when they change a state dict, so it must not list the names.
    is_flat = (
        isinstance(tree, Mapping)
        and list(tree) == list(tensors)
        and all(isinstance(part, Operators) for part in tree.values())
    )
    record = {"format": FORMAT} if is_flat else {"format": FORMAT, "layout": layout}
    if not path.parent.is_dir():
        raise FileNotFoundError(f"save: the folder {path.parent} does not exist")
    if path.exists() and not (path.is_file() and (overwrite or _is_replaceable(path))):
        remedy = "pass overwrite=True to replace it" if path.is_file() else "name a file"
        raise FileExistsError(f"save: {path} exists, and tp.save did not write it; {remedy}")
    entries = [Entry(n, x.shape, x.dtype, partial(_runs, x)) for n, x in tensors.items()]
    with replacing(path) as draft:
        write_safetensors(draft, entries, {_KEY: json.dumps(record)})


def _is_replaceable(path: Path) -> bool:
    with suppress(ValueError):
        return path.stat().st_size == 0 or _KEY in metadata_of(path)
    return False


def _runs(x: tp.Tensor) -> Iterator[tp.Tensor]:
    if x.size <= CHUNK_ELEMENTS:
        yield x
        return
    x, step = x[...], max(1, CHUNK_ELEMENTS * len(x) // x.size)
    yield from (x[start : start + step] for start in range(0, len(x), step))


def _layout(part: object, path: tuple[str, ...], tensors: dict[str, tp.Tensor]) -> object:
    """`part` as JSON, in which each tensor is a name in `tensors`."""
    require_depth(len(path))
    name = ".".join(path)
    if isinstance(part, np.generic):  # as np.mean gives for a loss
        part = part.item()
    if part is None or type(part) in _PLAIN:
        return part
    if isinstance(part, Operators):
        if name in tensors or name == "__metadata__":
            raise ValueError(f"save: the name {name!r} is taken; rename a key")
        tensors[name] = part  # type: ignore[assignment]
        return {"tensor": name}
    if isinstance(part, Mapping):
        if odd := [key for key in part if type(key) not in (str, int)]:
            raise TypeError(f"save: keys are strings or integers, and one is {odd[0]!r}")
        return {"dict": [[k, _layout(v, (*path, str(k)), tensors)] for k, v in part.items()]}
    if isinstance(part, list | tuple):
        parts = [_layout(v, (*path, str(place)), tensors) for place, v in enumerate(part)]
        return {"list" if isinstance(part, list) else "tuple": parts}
    remedy = "give tensors, numbers and strings, in dicts, lists and tuples"
    if hasattr(part, "state_dict"):
        remedy = "save its .state_dict()"
    elif hasattr(part, "__dlpack__"):
        remedy = "use tp.asarray"
    kind = f"{type(part).__module__}.{type(part).__name__}".removeprefix("builtins.")
    raise TypeError(f"save: {name or 'the tree'} is a {kind}; {remedy}")


def load(path: str | os.PathLike[str], device: str | None = None) -> Any:
    """What `save` wrote, with its tensors on `device`. Any other safetensors file gives a dict."""
    device, path = resolve_device(device), Path(path).expanduser()
    if path.exists() and not path.is_file():
        raise ValueError(
            f"load: {path} is no file; a model's folder is for tensorproof.models.load"
        )
    file = TensorFile(path)
    try:
        for stored in file.tensors:
            if stored.dtype_code not in DTYPES:
                raise ValueError(f"{path}: {stored.name} has the unknown dtype {stored.dtype_code}")
            if len(stored.shape) > MAX_RANK or math.prod(filter(None, stored.shape)) > 2**56:
                raise ValueError(f"{path}: no tensor can have the shape of {stored.name}")
        record = _record(file, path)
        tensors = {stored.name: stored.read(device) for stored in file.tensors}
    finally:
        file.file.close()
    if "layout" not in record:
        return tensors
    try:
        tree = _filled(record["layout"], tensors, 0)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: its tensors do not fit its tree") from error
    if tensors:
        raise ValueError(f"{path} is damaged: its tree has no place for {next(iter(tensors))}")
    return tree


def _record(file: TensorFile, path: object) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(file.metadata.get(_KEY, '{"format": 1}'))
        version = record["format"]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its tree cannot be read") from error
    if version != FORMAT:
        raise ValueError(
            f"{path} has the format {version}, and this version reads {FORMAT}; upgrade tensorproof"
        )
    return record


def _filled(layout: Any, tensors: dict[str, tp.Tensor], depth: int) -> object:
    require_depth(depth)
    if layout is None or type(layout) in _PLAIN:
        return layout
    ((kind, parts),) = layout.items()
    if kind == "tensor":
        return tensors.pop(parts)
    if kind == "dict":
        return {key: _filled(part, tensors, depth + 1) for key, part in parts}
    return {"list": list, "tuple": tuple}[kind](_filled(p, tensors, depth + 1) for p in parts)
