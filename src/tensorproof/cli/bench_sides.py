"""The libraries that `tensorproof bench` sets side by side."""

from typing import TYPE_CHECKING

from tensorproof.cli.common import choose_device, err

if TYPE_CHECKING:
    from tensorproof.bench.ops.libraries import Ours, Torch


def ours_on(device: str, threads: int | None) -> "Ours":
    from tensorproof.backends import set_threads
    from tensorproof.bench.ops.libraries import Ours

    ours = Ours(choose_device(device))
    if threads is not None:
        set_threads(threads)
    return ours


def torch_beside(ours: "Ours", threads: int | None, *modules: str) -> "Torch | None":
    from tensorproof.bench.ops.libraries import Torch, is_installed

    if not is_installed(*modules):
        remedy = f"For the comparison: pip install {' '.join(modules)}"
    elif (torch := Torch(threads, ours.torch_device)).is_available():
        return torch
    else:
        remedy = f"torch {torch.describe()['version']} cannot use {ours.torch_device} here."
    err.print(f"Timing without PyTorch. {remedy}", soft_wrap=True)
    return None
