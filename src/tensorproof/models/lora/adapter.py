"""LoRA adapters in PEFT's folder format, and their place in the GPT's fused layers."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tensorproof import kernels as tp
from tensorproof.models.config import parameter_shapes
from tensorproof.models.families.family import Family, Piece
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.source import Name, Source, open_source
from tensorproof.models.lora.base import check_base
from tensorproof.models.lora.config import CONFIG_FILE, AdapterConfig
from tensorproof.nn.state import refuse_faults
from tensorproof.serialization.reader import DTYPES, FLOAT_DTYPES, StoredTensor, TensorFile
from tensorproof.serialization.writer import Entry, write_safetensors

WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
DOWN, UP = ".lora_A.weight", ".lora_B.weight"
_LINEAR_LAYERS = ("qkv", "attention_out", "mlp_in", "mlp_out", "head")


class Module(NamedTuple):
    """A linear layer as transformers has it, which is some rows of one of the GPT's."""

    layer: str  # the GPT's, such as blocks.0.qkv
    layer_rows: int
    piece: Piece


class Factors(NamedTuple):
    """A module's weight [out, in] gains `up @ down`."""

    down: tp.Tensor  # [rank, in]
    up: tp.Tensor  # [out, rank]


def family_of(checkpoint: Checkpoint) -> Family:
    checkpoint.require_bare()
    if checkpoint.family is None:
        raise ValueError(f"{checkpoint.name} has no form in transformers, so it takes no adapter")
    return checkpoint.family


def linear_modules(checkpoint: Checkpoint) -> dict[str, Module]:
    """What an adapter can change, by the names in transformers. A tied head is among them."""
    family, config = family_of(checkpoint), replace(checkpoint.config, tied_head=False)
    shapes = parameter_shapes(config)
    return {
        family.full_name(piece.name).removesuffix(".weight"): Module(
            parameter.removesuffix(".weight"), shapes[parameter][0], piece
        )
        for parameter, pieces in family.pieces(config).items()
        if parameter.endswith(".weight") and parameter.split(".")[-2] in _LINEAR_LAYERS
        for piece in pieces
    }


def open_adapter(name: Name) -> Source:
    if Path(name).expanduser().is_file():
        raise NotADirectoryError(f"{name} is a file; give the folder that holds {CONFIG_FILE}")
    return open_source(name, [WEIGHTS_FILE])


class Adapter:
    """An adapter's files, found to fit a base. Opening one reads none of its factors."""

    def __init__(self, source: Source, base: Checkpoint) -> None:
        self.source, self.name, self._base = source, source.name, base
        self.modules = linear_modules(base)
        if (config_path := source.find(CONFIG_FILE)) is None:
            raise FileNotFoundError(f"{self.name} has no {CONFIG_FILE}, so it is no adapter")
        self._config = AdapterConfig(config_path)
        if (weights_path := source.find(WEIGHTS_FILE)) is None:
            raise FileNotFoundError(
                f"{self.name} has no {WEIGHTS_FILE}. Pickled weights (adapter_model.bin) can run "
                "code and are never read: save them again with PEFT's save_pretrained"
            )
        self._weights = TensorFile(weights_path)
        self._stored = {t.name.removeprefix(PREFIX): t for t in self._weights.tensors}
        self._refuse_other_kinds()
        # The file may leave out the family's prefix, or have another name for the head.
        in_file = (name.removesuffix(DOWN).removesuffix(UP) for name in self._stored)
        self.adapted = {self._known_as(module): module for module in in_file}
        """Each module that has factors, with its name in the file."""
        self._check_fit()
        if self._config.base:
            check_base(self.name, str(self._config.base), self._weights.metadata, base)

    def _known_as(self, module: str) -> str:
        family = family_of(self._base)
        return family.full_name(family.short_name(f"{module}.weight")).removesuffix(".weight")

    def _refuse_other_kinds(self) -> None:
        others = [name for name in self._stored if not name.endswith((DOWN, UP))]
        faults: dict[str, list[str]] = defaultdict(list)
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
        stored, config, layers = self._stored[name], self._base.config, family_of(self._base).layers
        parameter = {
            f"{layers['tokens']}.weight": "tokens.weight",
            f"{layers['head']}.weight": "tokens.weight" if config.tied_head else "head.weight",
        }.get(family_of(self._base).short_name(name.replace(".base_layer.", ".")))
        dtype = FLOAT_DTYPES.get(stored.dtype_code)
        if not (parameter and dtype and stored.shape == (config.vocab_size, config.width)):
            return False
        own = self._base.read(parameter, "numpy", dtype)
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
                (rows, columns), rank = module.piece.shape, config.rank(name)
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
        is_on_head = any(m.layer == "head" and n in self.adapted for n, m in self.modules.items())
        if is_on_head and config.ties_weights and self._base.config.tied_head:
            faults["that ensure_weight_tying would add to the embedding too"] = ["the head's"]
        origin = f", made for {config.base}," if config.base else ""
        refuse_faults(f"the adapter {self.name}{origin} does not fit {self._base.name}", faults)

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


def fused(modules: Mapping[str, Module], factors: Mapping[str, Factors]) -> dict[str, tp.Tensor]:
    """The GPT's `lora_a` and `lora_b` parameters.

    Modules that share a layer have their `down`s stacked and their `up`s set along a diagonal, so
    the layer still takes two products. Gradients pass through to the factors alone.
    """
    by_layer: dict[str, list[Factors]] = defaultdict(list)
    for name, (down, up) in factors.items():
        layer, layer_rows, piece = modules[name]
        zero = tp.zeros((), up.dtype, up.device)
        above, below = (
            [tp.broadcast_to(zero, (rows, up.shape[1]))] if rows else []
            for rows in (piece.rows.start, layer_rows - piece.rows.stop)
        )
        by_layer[layer].append(Factors(down, _joined([*above, up, *below], 0)))
    parameters = {}
    for layer, parts in by_layer.items():
        parameters[f"{layer}.lora_a"] = _joined([part.down for part in parts], 0)
        parameters[f"{layer}.lora_b"] = _joined([part.up for part in parts], 1)
    return parameters


def _joined(parts: list[tp.Tensor], axis: int) -> tp.Tensor:
    return parts[0] if len(parts) == 1 else tp.concat(parts, axis)


def write_adapter(
    folder: Path,
    config: Mapping[str, Any],
    tensors: Mapping[str, tp.Tensor],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """`tensors` are named for their modules, with `DOWN` or `UP` after, and are not scaled."""
    entries = [Entry.of(PREFIX + name, tensor) for name, tensor in tensors.items()]
    write_safetensors(folder / WEIGHTS_FILE, entries, metadata)
    _write_config(folder, config)


def _write_config(folder: Path, config: Mapping[str, Any]) -> None:
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
