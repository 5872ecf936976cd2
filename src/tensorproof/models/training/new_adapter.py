"""A new LoRA adapter for a checkpoint, and the folder in which PEFT expects it."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from tensorproof import nn
from tensorproof.models.families.multimodal import name_in_whole
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.tokenizer_files import TEMPLATE_FILE
from tensorproof.models.language_model import LanguageModel
from tensorproof.models.lora.adapter import write_adapter
from tensorproof.models.lora.base import base_record
from tensorproof.models.lora.config import plain_config
from tensorproof.models.training.hyperparameters import Hyperparameters
from tensorproof.nn.init import seeded
from tensorproof.nn.lora import target_of
from tensorproof.nn.roles import Roles

ADAPTER_DEFAULTS = Hyperparameters(
    steps=200, batch=4, rate=3e-4, warmup=10, decay=0.0, evaluate_every=50, save_every=50
)


def _adaptable(base: Checkpoint) -> dict[str, nn.Linear]:
    base.require_bare()
    return Roles.of(base.skeleton, base.vocab_size).usual_targets


def all_targets(base: Checkpoint) -> list[str]:
    return list(dict.fromkeys(map(target_of, _adaptable(base))))


class NewAdapter:
    """It changes the linear layers that `targets` names, such as q_proj, or all but the head."""

    def __init__(self, base: Checkpoint, rank: int, alpha: float, targets: Collection[str]) -> None:
        layers, known = _adaptable(base), all_targets(base)
        if not layers:
            raise ValueError(f"{base.name} has no nn.Linear but its head, so it takes no adapter")
        if unknown := [name for name in targets if name not in known]:
            has_experts = bool(Roles.of(base.skeleton).stacks)
            raise ValueError(
                f"the blocks of {base.name} have no linear layer {unknown[0]!r}"
                + " that takes an adapter (experts and routers take none)" * has_experts
                + f"; choose among {', '.join(known)}"
            )
        chosen = set(targets or known)
        layers = {name: layer for name, layer in layers.items() if target_of(name) in chosen}
        if rank > (most := max(min(layer.weight.shape) for layer in layers.values())):
            raise ValueError(f"the rank {rank} is past the {most} that these layers can have")
        self._names, self._rank, self._alpha = list(layers), rank, alpha
        self._metadata = base_record(base)
        # A head or experts that have the name of a target must not count as one.
        roles = Roles.of(base.skeleton)
        others = {*roles.linears, *roles.stacks} - layers.keys()
        are_short = chosen.isdisjoint(map(target_of, others))
        transposed = any(layer.transposed for layer in layers.values())
        named: Iterable[str] = chosen if are_short else layers
        # In transformers the base is then the whole, whose other models have layers of those names.
        self._rename: Callable[[str], str] = str
        if base.config.is_section:
            self._rename, named = name_in_whole, map(name_in_whole, layers)
        self._config = plain_config(
            base.name,
            named,
            rank=rank,
            alpha=alpha,
            transposed=transposed,
        )

    def attach(self, model: LanguageModel, seed: int) -> None:
        """Freeze the model, and add the factors. As in PEFT, it is at first its base."""
        layers = model.roles.linears
        model.module.freeze()
        with seeded(seed):
            for name in self._names:
                layers[name].add_lora(self._rank, self._alpha)

    def export(self, model: LanguageModel, template: str | None, folder: Path) -> None:
        """`template` is the chat template that it learnt under, if any."""
        trained = model.module.trainable_parameters()
        factors = {self._rename(name): parameter.value for name, parameter in trained.items()}
        write_adapter(folder, self._config, factors, self._metadata)
        if template is not None:
            (folder / TEMPLATE_FILE).write_bytes(template.encode())
