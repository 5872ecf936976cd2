"""A new LoRA adapter, in the form that the training loop asks for."""

from collections.abc import Collection, Mapping
from pathlib import Path

from tensorproof import kernels as tp
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.tokenizer_files import TEMPLATE_FILE
from tensorproof.models.lora.adapter import (
    DOWN,
    UP,
    Factors,
    Module,
    fused,
    linear_modules,
    write_adapter,
)
from tensorproof.models.lora.base import base_record
from tensorproof.models.lora.config import plain_config
from tensorproof.models.training.hyperparameters import Recipe

RECIPE = Recipe(
    steps=200, batch=4, rate=3e-4, warmup=10, decay=0.0, evaluate_every=50, save_every=50
)


def _target_of(module: str) -> str:
    return module.rpartition(".")[2]


def _block_modules(base: Checkpoint) -> dict[str, Module]:
    return {name: m for name, m in linear_modules(base).items() if m.layer != "head"}


def all_targets(base: Checkpoint) -> list[str]:
    return list(dict.fromkeys(map(_target_of, _block_modules(base))))


class NewAdapter:
    """It changes the blocks' linear layers that `targets` names, such as q_proj, or all of them."""

    def __init__(self, base: Checkpoint, rank: int, alpha: float, targets: Collection[str]) -> None:
        modules, known = _block_modules(base), all_targets(base)
        if unknown := [name for name in targets if name not in known]:
            raise ValueError(
                f"the blocks of {base.name} have no linear layer {unknown[0]!r}; "
                f"choose among {', '.join(known)}"
            )
        chosen = set(targets or known)
        self._modules = {name: m for name, m in modules.items() if _target_of(name) in chosen}
        if rank > (most := max(min(module.piece.shape) for module in self._modules.values())):
            raise ValueError(f"the rank {rank} is past the {most} that these layers can have")
        self._rank, self._scale = rank, alpha / rank
        self._metadata = base_record(base)
        transposed = any(module.piece.transposed for module in self._modules.values())
        self._config = plain_config(
            base.name, chosen, rank=rank, alpha=alpha, transposed=transposed
        )

    def initial(self, seed: int, device: str) -> dict[str, tp.Tensor]:
        """As PEFT begins: `up` is zero, so the model is at first its base."""
        keys = tp.random.split(tp.random.key(seed, device), len(self._modules))
        factors = {}
        for number, (name, module) in enumerate(self._modules.items()):
            rows, columns = module.piece.shape
            drawn = tp.random.uniform(keys[number], (self._rank, columns))
            factors[name + DOWN] = (2 * drawn - 1) * columns**-0.5
            factors[name + UP] = tp.zeros((rows, self._rank), tp.float32, device)
        return factors

    def assemble(self, trained: Mapping[str, tp.Tensor]) -> dict[str, tp.Tensor]:
        factors = {
            name: Factors(trained[name + DOWN], trained[name + UP] * self._scale)
            for name in self._modules
        }
        return fused(self._modules, factors)

    def export(self, template: str | None, trained: Mapping[str, tp.Tensor], folder: Path) -> None:
        """`template` is the chat template that it learnt under, if any."""
        write_adapter(folder, self._config, trained, self._metadata)
        if template is not None:
            (folder / TEMPLATE_FILE).write_bytes(template.encode())
