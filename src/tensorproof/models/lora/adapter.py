"""LoRA adapters in PEFT's folder format."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.source import Name, Source, open_source
from tensorproof.models.lora.base import check_base
from tensorproof.models.lora.config import CONFIG_FILE, AdapterConfig
from tensorproof.nn.roles import Roles
from tensorproof.nn.state import refuse_faults
from tensorproof.serialization.reader import DTYPES, FLOAT_DTYPES, StoredTensor, TensorFile
from tensorproof.serialization.writer import Entry, write_safetensors

WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
DOWN, UP = ".lora_A.weight", ".lora_B.weight"


class Factors(NamedTuple):
    """A module's weight [out, in] gains `up @ down`."""

    down: tp.Tensor  # [rank, in]
    up: tp.Tensor  # [out, rank]


def open_adapter(name: Name) -> Source:
    if Path(name).expanduser().is_file():
        raise NotADirectoryError(f"{name} is a file; give the folder that holds {CONFIG_FILE}")
    return open_source(name, [WEIGHTS_FILE])


class Adapter:
    """An adapter's files, found to fit a base. Opening one reads none of its factors."""

    def __init__(self, source: Source, base: Checkpoint) -> None:
        self.source, self.name, self._base = source, source.name, base
        base.require_bare()
        roles = Roles.of(base.skeleton, base.vocab_size)
        self.modules = roles.linears
        """What an adapter can change, by the names in transformers. A tied head is among them."""
        self._names = {base.family.short_name(name): name for name in (*base.tensors, *base.ties)}
        self._vocabulary_matrices = {layer.weight for layer in (roles.tokens, roles.head) if layer}
        if (config_path := source.find(CONFIG_FILE)) is None:
            raise FileNotFoundError(f"{self.name} has no {CONFIG_FILE}, so it is no adapter")
        self._config = AdapterConfig(config_path)
        if (weights_path := source.find(WEIGHTS_FILE)) is None:
            raise FileNotFoundError(
                f"{self.name} has no {WEIGHTS_FILE}. Pickled weights (adapter_model.bin) can run "
                "code and are never read: save them again with PEFT's save_pretrained"
            )
        self._weights = TensorFile(weights_path)
        stored = sorted(self._weights.tensors, key=lambda tensor: tensor.name)
        named = {tensor.name.removeprefix(PREFIX): tensor for tensor in stored}
        # Factors for a part that is passed over, such as a model of images, are passed over too.
        self._stored = {
            n: t for n, t in named.items() if not base.family.is_unused(n, base.skeleton)
        }
        self._refuse_other_kinds()
        # The file may leave out the family's prefix, or have another name for the head.
        in_file = (name.removesuffix(DOWN).removesuffix(UP) for name in self._stored)
        self.adapted = {self._known_as(module): module for module in in_file}
        """Each module that has factors, with its name in the file."""
        self._check_fit()
        if self._config.base:
            check_base(self.name, str(self._config.base), self._weights.metadata, base)

    def _known_as(self, module: str) -> str:
        name = self._names.get(self._base.family.short_name(f"{module}.weight"), module)
        return name.removesuffix(".weight")

    def _refuse_other_kinds(self) -> None:
        others = [name for name in self._stored if not name.endswith((DOWN, UP))]
        faults: dict[str, list[str]] = defaultdict(list)
        if Roles.of(self._base.skeleton).stacks:
            faults["for experts"] = [name for name in self._stored if ".experts." in name]
        for name in others:
            if ".lora_embedding_" in name:
                faults["for an embedding"].append(name)
            elif not self._is_copy(name):
                faults["that are no LoRA factors, or replace the base's weights"].append(name)
        refuse_faults(f"the adapter {self.name} has tensors that are not supported", faults)
        for name in others:
            del self._stored[name]
        if not self._stored:
            raise ValueError(f"the adapter {self.name} holds no LoRA factors")

    def _is_copy(self, name: str) -> bool:
        """PEFT saves the base's embedding and head if it is asked to, or if one is a target."""
        stored, base = self._stored[name], self._base
        known = self._names.get(base.family.short_name(name.replace(".base_layer.", ".")), "")
        slot = base.tensors.get(known := base.ties.get(known, known))
        dtype = FLOAT_DTYPES.get(stored.dtype_code)
        is_candidate = slot is not None and slot.parameter in self._vocabulary_matrices
        if not (slot and is_candidate and dtype and stored.shape == slot.parameter.shape):
            return False
        own = base.read(known, "numpy", dtype)
        if not isinstance(own, tp.Tensor):
            raise ValueError(
                f"the adapter {self.name} holds {name}, which cannot be compared with the "
                f"quantized one of {self._base.name}; use a base in floats"
            )
        return all(
            _is_rounding(own[start : start + len(rows)], tp.asarray(rows, device="numpy"))
            for start, rows in stored.chunks()
        )

    def _check_fit(self) -> None:
        config, stored = self._config, self._stored
        expected: dict[str, tuple[int, int]] = {}
        for known, module in self.modules.items():
            name = self.adapted.get(known, known)
            targeted = config.targets(name)
            if targeted or (targeted is None and known in self.adapted):
                (rows, columns), rank = module.weight.shape, config.rank(name)
                expected |= {name + DOWN: (rank, columns), name + UP: (rows, rank)}
        faults = {
            "missing": [name for name in expected if name not in stored],
            "unexpected": [name for name in stored if name not in expected],
            "misshapen": [
                f"{name} is {list(stored[name].shape)} and not {list(shape)}"
                for name, shape in expected.items()
                if name in stored and stored[name].shape != shape
            ],
            "of an unsupported dtype": [
                f"{name} is {tensor.dtype_code}"
                for name, tensor in stored.items()
                if tensor.dtype_code not in FLOAT_DTYPES
            ],
        }
        if config.ties_weights and self.tied_weights():
            faults["that ensure_weight_tying would add to the embedding too"] = ["the head's"]
        origin = f", made for {config.base}," if config.base else ""
        refuse_faults(f"the adapter {self.name}{origin} does not fit {self._base.name}", faults)

    def tied_weights(self) -> list[str]:
        """The names by which the layers that it changes share their weights with others."""
        weights = {f"{module}.weight" for module in self.adapted}
        return [name for name, first in self._base.ties.items() if {name, first} & weights]

    def attach(self, module: nn.Module, device: str, dtype: tp.DType) -> None:
        """Give the base's layers its factors."""
        layers = Roles.of(module).linears
        for known, name in self.adapted.items():
            down, up = (self._read(self._stored[name + end], device, dtype) for end in (DOWN, UP))
            layers[known]._set_lora(nn.Parameter(down), nn.Parameter(up), self._config.scale(name))

    def factors(self, module: str, device: str, dtype: tp.DType) -> Factors:
        """With the scale in `up`. The dtype that they were stored or trained in plays no part."""
        name = self.adapted[module]
        down, up = (self._read(self._stored[name + end], device, dtype) for end in (DOWN, UP))
        return Factors(down, up * self._config.scale(name))

    def _read(self, stored: StoredTensor, device: str, dtype: tp.DType) -> tp.Tensor:
        chunks = [tp.asarray(rows, device=device) for _, rows in stored.chunks()]
        tensor = tp.cast(tp.concat(chunks), dtype)
        if not tp.all(tp.isfinite(tensor)):
            raise ValueError(f"the adapter {self.name} holds NaN or inf in {stored.name}")
        return tensor

    def copy_to(self, folder: Path) -> None:
        """Without its copies of the base's weights, which a converted base no longer equals."""
        entries = [
            Entry(t.name, t.shape, DTYPES[t.dtype_code], partial(_runs_of, t))
            for t in self._stored.values()
        ]
        write_safetensors(folder / WEIGHTS_FILE, entries, self._weights.metadata)
        _write_config(folder, self._config.values)

    def close(self) -> None:
        self._weights.file.close()


def _is_rounding(own: tp.Tensor, copy: tp.Tensor) -> bool:
    """Whether they are equal, or would be if the copy had been converted as the base was."""
    return any(
        tp.all(own == tp.cast(tp.cast(copy, dtype), copy.dtype))
        for dtype in (copy.dtype, tp.bfloat16, tp.float16)
    )


def _runs_of(stored: StoredTensor) -> Iterator[tp.Tensor]:
    return (tp.asarray(rows, device="numpy") for _, rows in stored.chunks())


def write_adapter(
    folder: Path,
    config: Mapping[str, object],
    tensors: Mapping[str, tp.Tensor],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """`tensors` are named for their modules, with `DOWN` or `UP` after, and are not scaled."""
    entries = [Entry.of(PREFIX + name, tensor) for name, tensor in tensors.items()]
    write_safetensors(folder / WEIGHTS_FILE, entries, metadata)
    _write_config(folder, config)


def _write_config(folder: Path, config: Mapping[str, object]) -> None:
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
