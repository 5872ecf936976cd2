"""LoRA for a whole module."""

from collections.abc import Collection

from tensorproof.nn.linear import Linear
from tensorproof.nn.module import Module
from tensorproof.nn.roles import Roles


def target_of(name: str) -> str:
    """What PEFT's `target_modules` calls a layer: the last part of its name that is no number."""
    parts = name.split(".")
    last = max((place for place, part in enumerate(parts) if not part.isdigit()), default=0)
    return parts[last] if last == len(parts) - 1 else ".".join(parts[last:])


def add_lora(
    module: Module, rank: int = 8, alpha: float | None = None, targets: Collection[str] = ()
) -> None:
    """Freeze `module`, and give linear layers adapters that are not frozen.

    `targets` holds the ends of their names, such as "q_proj". By default it is all but the head
    and the routers of experts. The experts themselves take none.
    """
    roles, targets = Roles.of(module), [targets] if isinstance(targets, str) else targets
    chosen = {} if targets else roles.usual_targets
    for target in targets:
        found = {n: m for n, m in roles.linears.items() if f".{n}".endswith(f".{target}")}
        if not found:
            known = ", ".join(dict.fromkeys(map(target_of, roles.linears)))
            raise ValueError(f"add_lora: there is no linear layer {target!r}; choose among {known}")
        chosen |= found
    if not chosen:
        raise ValueError(f"add_lora: {type(module).__name__} has no linear layer to adapt")
    if adapted := [name for name, layer in chosen.items() if layer.lora_A is not None]:
        raise ValueError(f"add_lora: {adapted[0]} has an adapter already; merge that one first")
    base = [p for name, p in module.trainable_parameters().items() if ".lora_" not in f".{name}"]
    for layer in chosen.values():
        layer.add_lora(rank, alpha)
    for parameter in base:
        parameter.requires_grad = False


def merge_lora(module: Module) -> None:
    """Fold each adapter into its layer's weight."""
    for layer in list(module.modules()):
        if isinstance(layer, Linear):
            layer.merge_lora()
