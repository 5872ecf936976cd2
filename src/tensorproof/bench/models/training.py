"""One training step, beside eager and compiled PyTorch."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import numpy as np

from tensorproof import kernels as tp
from tensorproof.bench.ceilings import Work, binding_ceiling
from tensorproof.bench.models.torch_training import torch_step
from tensorproof.bench.ops.libraries import Ours, Torch
from tensorproof.bench.ops.runner import first_ceilings, last_ceilings
from tensorproof.bench.report import FORMAT, Report
from tensorproof.bench.timing import Side, time_sides
from tensorproof.models.families import BUILT_IN
from tensorproof.models.families.family import Sizes
from tensorproof.models.training.data import Batch
from tensorproof.models.training.hyperparameters import Hyperparameters
from tensorproof.models.training.new_model import NewModel
from tensorproof.models.training.trainer import Trainer

CHECKED_STEPS = 4
# How far a peer's losses may lie from ours, in float32 and in 16 bits.
LARGEST_DIFFERENCE = {4: 1e-3, 2: 5e-2}


def _plain(vocab_size: int, context: int, width: int, layers: int) -> Sizes:
    return Sizes(vocab_size=vocab_size, context=context, width=width, layers=layers, heads=layers)


# Each with the rows of its batch.
SIZES = {
    "nanoGPT's CPU recipe": (_plain(65, 64, 128, 4), 12),
    "GPT-2's size": (_plain(50304, 1024, 768, 12), 4),
}


def flops_of(sizes: Sizes, rows: int) -> int:
    """The products of the forward pass, with the causal half of attention, and twice that back."""
    weights = (sizes.vocab_size + 12 * sizes.layers * sizes.width) * sizes.width
    return 6 * rows * sizes.context * (weights + sizes.layers * sizes.context * sizes.width)


def run_training(
    ours: Ours, peer: Torch | None, compute: tp.DType, *, is_large: bool, compiled: bool
) -> Report:
    name, (sizes, rows) = list(SIZES.items())[is_large]
    # With no warm-up, so that the checked losses depend on the updates.
    hyper = Hyperparameters(batch=rows, warmup=0)
    trainer = Trainer(NewModel(BUILT_IN["gpt2"], sizes).build(ours.device, compute=compute), hyper)
    steps: dict[str, Callable[[Batch], float]] = {"ours": lambda batch: trainer.step([batch]).loss}
    if peer:
        initial = {name: weight.numpy() for name, weight in trainer.parameters().items()}
        make = partial(torch_step, peer, sizes, hyper, initial, compute.name)
        steps["PyTorch"] = make(compiled=False)
        if compiled:
            steps["torch.compile"] = make(compiled=True)

    # Each token gives the next, so there is something to learn.
    starts = np.random.default_rng(0).integers(sizes.vocab_size, size=(8, rows, 1))
    texts = (starts + np.arange(sizes.context + 1)) % sizes.vocab_size
    batches = [Batch(text[:, :-1].copy(), text[:, 1:].copy()) for text in texts]
    losses = {side: list(map(step, batches[:CHECKED_STEPS])) for side, step in steps.items()}
    for side, seen in losses.items():
        if not np.allclose(seen, losses["ours"], 0, LARGEST_DIFFERENCE[compute.itemsize]):
            raise ValueError(f"not timed: {side} has the losses {seen}, and we {losses['ours']}")

    before = first_ceilings(ours, peer, None)
    sides = []
    for side, step in steps.items():
        library = peer if peer and side != "ours" else ours
        sides.append(Side([partial(step, batch) for batch in batches], library.synchronize))
    own, *others = time_sides(sides, round_seconds=0.3)
    ceilings = last_ceilings(ours, before)
    peers = {
        side: asdict(timing) | {"ratio": timing.median / own.median}
        for side, timing in zip(list(steps)[1:], others, strict=True)
    }
    flops = flops_of(sizes, rows)
    limit = binding_ceiling(Work(flops, 0, 0), ceilings, compute.name)
    row = {
        "phase": f"a step of {name}",
        "flops": flops,
        "ours": asdict(own),
        "peers": peers,
        "peer": peers.get("PyTorch"),
        "ratio": peers["PyTorch"]["ratio"] if peer else None,
        "ceiling_share": limit[1] / own.median if limit else None,
    }
    return {
        "format": FORMAT,
        "kind": "training",
        "dtype": compute.name,
        "device": ours.device,
        "environment": ours.describe(),
        "peer": peer.describe() if peer else None,
        "ceilings": ceilings,
        "losses": losses,
        "rows": [row],
    }
