"""The parameters of two modules, paired, so that both can be given the same values."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tensorproof.conformance.verification.verify.layouts import same_bits


def module_of(function: Callable[..., object]) -> torch.nn.Module | None:
    owner = (
        function if isinstance(function, torch.nn.Module) else getattr(function, "__self__", None)
    )
    return owner if isinstance(owner, torch.nn.Module) else None


def state_of(function: Callable[..., object]) -> dict[str, Tensor]:
    """Its parameters and buffers, by the names that they have without torch.compile."""
    if (module := module_of(function)) is None:
        return {}
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    if any(map(torch.nn.parameter.is_lazy, state.values())):
        raise ValueError("a module has lazy parameters; call it once first")
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}


def paired(reference: Mapping[str, Tensor], kernel: Mapping[str, Tensor]) -> dict[str, str]:
    """For each tensor of the reference, the kernel's with its name, or else with its values."""
    pairs = {
        name: name
        for name, tensor in reference.items()
        if name in kernel and kernel[name].shape == tensor.shape
    }
    for name, tensor in reference.items():
        if name not in pairs:
            unpaired = (other for other in kernel if other not in pairs.values())
            equal = [other for other in unpaired if same_bits(tensor, kernel[other])]
            rivals = [n for n in reference if n not in pairs and same_bits(tensor, reference[n])]
            if len(equal) == len(rivals) == 1:
                pairs[name] = equal[0]
    return pairs


def has_other_floats(kernel: Callable[..., object], known: Mapping[str, Tensor]) -> bool:
    """Whether it holds floats besides those, which it may have computed from its parameters."""
    if (module := module_of(kernel)) is None:
        return False
    held = pytree.tree_leaves([list(vars(part).values()) for part in module.modules()])
    ids = {id(tensor) for tensor in known.values()}
    return any(
        isinstance(value, Tensor) and value.is_floating_point() and id(value) not in ids
        for value in [*state_of(kernel).values(), *held]
    )


@contextmanager
def holding(
    state: Mapping[str, Tensor], values: Mapping[str, Tensor]
) -> Iterator[dict[str, Tensor]]:
    """`state` holds `values` meanwhile, and then its own again. It gives what a call starts on.

    The writes go through `data`, so that a backward pass which the user has pending still runs.
    """
    saved = {name: tensor.detach().clone() for name, tensor in state.items()}
    try:
        for name, value in values.items():
            state[name].data.copy_(value)
        torch.clear_autocast_cache()
        yield saved | {name: state[name].detach().clone() for name in values}
    finally:
        for name, tensor in state.items():
            if not same_bits(tensor, saved[name]):
                tensor.data = (
                    tensor.data.copy_(saved[name])
                    if tensor.shape == saved[name].shape
                    else saved[name]
                )
        torch.clear_autocast_cache()


@contextmanager
def attributes_kept(function: Callable[..., object], only_state: bool = False) -> Iterator[None]:
    """Undo a module's assignments to its parameters and buffers, or to any attribute."""
    module = module_of(function)
    tables: list[dict[str, Any]] = []
    for part in module.modules() if module is not None else ():
        tables += [part._parameters, part._buffers]
        tables += [] if only_state else [vars(part)]
    saved = [
        {k: v for k, v in table.items() if v is not None or not only_state} for table in tables
    ]
    try:
        yield
    finally:
        for table, old in zip(tables, saved, strict=True):
            for added in () if only_state else set(table) - set(old):
                del table[added]
            table.update(old)
