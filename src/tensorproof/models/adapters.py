"""LoRA adapters in PEFT's folder format, and their place in the GPT's fused layers."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tensorproof import kernels as tp
from tensorproof.models.adapter_config import CONFIG_FILE, AdapterConfig
from tensorproof.models.checkpoint import Checkpoint, refuse_faults
from tensorproof.models.config import parameter_shapes
from tensorproof.models.families.family import Family, Piece
from tensorproof.models.saving import Entry, write_safetensors
from tensorproof.models.source import Name, open_source
from tensorproof.models.tensor_files import FLOAT_DTYPES, StoredTensor, tensors_in

WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
DOWN, UP = ".lora_A.weight", ".lora_B.weight"
_BASE_COPY = ".base_layer.weight"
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


class Adapter:
    """An adapter's files, found to fit a base. Opening one reads none of its factors."""

    def __init__(self, name: Name, base: Checkpoint) -> None:
        if Path(name).expanduser().is_file():
            raise NotADirectoryError(f"{name} is a file; give the folder that holds {CONFIG_FILE}")
        source = open_source(name)
        self.name, self._base = source.name, base
        self.modules = linear_modules(base)
        if (config_path := source.find(CONFIG_FILE)) is None:
            raise FileNotFoundError(f"{self.name} has no {CONFIG_FILE}, so it is no adapter")
        self._config = AdapterConfig(config_path)
        if (weights_path := source.find(WEIGHTS_FILE)) is None:
            raise FileNotFoundError(
                f"{self.name} has no {WEIGHTS_FILE}. Pickled weights (adapter_model.bin) can run "
                "code and are never read: save them again with PEFT's save_pretrained"
            )
        self._stored = {t.name.removeprefix(PREFIX): t for t in tensors_in(weights_path)}
        self._refuse_other_kinds()
        # The file may leave out the family's prefix, or have another name for the head.
        in_file = (name.removesuffix(DOWN).removesuffix(UP) for name in self._stored)
        self.adapted = {self._known_as(module): module for module in in_file}
        """Each module that has factors, with its name in the file."""
        self._check_fit()

    def _known_as(self, module: str) -> str:
        family = family_of(self._base)
        return family.full_name(family.short_name(f"{module}.weight")).removesuffix(".weight")

    def _refuse_other_kinds(self) -> None:
        others = [name for name in self._stored if not name.endswith((DOWN, UP))]
        embeddings = [name for name in others if ".lora_embedding_" in name]
        # With a head among its targets, PEFT saves a copy of the base's head.
        copies = [name for name in others if self._is_copy_of_head(name)]
        faults = {
            "for an embedding": embeddings,
            "that are no LoRA factors, or replace the base's weights": [
                name for name in others if name not in embeddings + copies
            ],
        }
        refuse_faults(f"the adapter {self.name} has tensors that are not supported", faults)
        for name in copies:
            del self._stored[name]
        if not self._stored:
            raise ValueError(f"the adapter {self.name} holds no LoRA factors")

    def _is_copy_of_head(self, name: str) -> bool:
        stored = self._stored[name]
        module = self.modules.get(self._known_as(name.removesuffix(_BASE_COPY)))
        if not module or module.layer != "head" or stored.shape != module.piece.shape:
            return False
        if (dtype := FLOAT_DTYPES.get(stored.dtype_code)) is None:
            return False
        parameter = "tokens.weight" if self._base.config.tied_head else "head.weight"
        head = self._base.read(parameter, "numpy", dtype)
        return isinstance(head, tp.Tensor) and all(
            tp.all(head[start : start + len(rows)] == tp.asarray(rows, device="numpy"))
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


def adapter_parameters(
    checkpoint: Checkpoint, name: Name, device: str, dtype: tp.DType | None
) -> dict[str, tp.Tensor]:
    """They have the activations' dtype, whatever the base's weights have."""
    adapter = Adapter(name, checkpoint)
    wide = tp.float64 if dtype is tp.float64 else tp.float32
    factors = {module: adapter.factors(module, device, wide) for module in adapter.adapted}
    return fused(adapter.modules, factors)


def write_adapter(
    folder: Path, config: Mapping[str, Any], tensors: Mapping[str, tp.Tensor]
) -> None:
    """`tensors` are named for their modules, with `DOWN` or `UP` after, and are not scaled."""
    entries = [Entry.of(PREFIX + name, tensor) for name, tensor in tensors.items()]
    write_safetensors(folder / WEIGHTS_FILE, entries)
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
