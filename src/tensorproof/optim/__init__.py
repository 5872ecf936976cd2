"""Optimizers, schedules, clipping and loss scaling, all of which work inside `tp.capture`."""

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
