"""Writes a module's tensors and its config, as a Hugging Face folder has them."""

import json
from collections.abc import Mapping
from pathlib import Path

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.formats.checkpoint import named_once
from tensorproof.models.formats.shards import WEIGHTS_FILE
from tensorproof.models.formats.source import CONFIG_FILE
from tensorproof.serialization.writer import Entry, write_safetensors


def write_config(folder: Path, values: Mapping[str, object]) -> None:
    (folder / CONFIG_FILE).write_text(json.dumps(values, indent=2) + "\n")


def write_weights(folder: Path, module: nn.Module, skeleton: nn.Module, dtype: tp.DType) -> None:
    """Under the names of `skeleton`, which its config builds. A bias that it lacks is zeros."""
    own, entries = module._slots(), []
    for name, slot in named_once(skeleton)[0].items():
        tensor = own[name].parameter.value if name in own else tp.zeros(slot.parameter.shape, dtype)
        entries.append(Entry.of(name, tensor.T if slot.transposed else tensor))
    write_safetensors(folder / WEIGHTS_FILE, entries)
