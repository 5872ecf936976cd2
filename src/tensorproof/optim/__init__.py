"""Optimizers, schedules, clipping and loss scaling, all of which work inside `tp.capture`."""

from typing import TYPE_CHECKING

from tensorproof.kernels.hints import module_hints
from tensorproof.optim.adamw import AdamW
from tensorproof.optim.clipping import clip_grad_norm, clip_grad_value, global_norm
from tensorproof.optim.muon import Muon
from tensorproof.optim.optimizer import Optimizer
from tensorproof.optim.scaler import GradScaler
from tensorproof.optim.schedules import cosine_schedule, linear_schedule
from tensorproof.optim.sgd import SGD

__all__ = [
    "SGD",
    "AdamW",
    "GradScaler",
    "Muon",
    "Optimizer",
    "clip_grad_norm",
    "clip_grad_value",
    "cosine_schedule",
    "global_norm",
    "linear_schedule",
]

if not TYPE_CHECKING:  # to which it would allow any name
    __getattr__ = module_hints(
        __name__,
        {
            "Adam": "use AdamW with weight_decay=0",
            "lr_scheduler": "pass a schedule as `lr`, such as optim.cosine_schedule(peak, steps)",
            "clip_grad_norm_": "use `grads, norm = optim.clip_grad_norm(grads, max_norm)`",
        },
    )
