"""Chains of elementwise ops and row reductions, captured on our side and compiled on PyTorch's.

Each is written once, for `xp` to be either library.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof.bench.ops.workloads import EPS, Operand, Workload, label

ROWS, WIDTH = 1536, 2048


def adam(xp: Any, weight: Any, gradient: Any, mean: Any, square: Any) -> Any:
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient * gradient
    return weight - 0.01 * mean / (xp.sqrt(square) + 1e-8), mean, square


def momentum(xp: Any, weight: Any, gradient: Any, velocity: Any) -> Any:
    velocity = 0.9 * velocity + (gradient + 0.01 * weight)
    return weight - 0.1 * velocity, velocity


def huber(xp: Any, x: Any, target: Any) -> Any:
    error = xp.abs(x - target)
    return xp.mean(xp.where(error < 1, 0.5 * error * error, error - 0.5), axis=-1)


def leaky_clip(xp: Any, x: Any, scale: Any, bias: Any) -> Any:
    x = x * scale + bias
    return xp.clip(xp.where(x > 0, x, 0.1 * x), -0.2, 2.0)


def residual_rms(xp: Any, x: Any, residual: Any, weight: Any) -> Any:
    x = x + residual
    return x * xp.rsqrt(xp.mean(x * x, axis=-1, keepdims=True) + EPS) * weight


def standardize(xp: Any, x: Any, weight: Any, bias: Any) -> Any:
    x = x - xp.mean(x, axis=-1, keepdims=True)
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + EPS) * weight + bias


def tanh_gelu(xp: Any, x: Any) -> Any:
    return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def exp_gate(xp: Any, gate: Any, x: Any) -> Any:
    return gate / (1 + xp.exp(-gate)) * x


def biased_softmax(xp: Any, x: Any, bias: Any) -> Any:
    x = 0.125 * x + bias
    # torch.max would also find the indices.
    largest = tp.max if xp is tp else xp.amax
    weights = xp.exp(x - largest(x, axis=-1, keepdims=True))
    return weights / xp.sum(weights, axis=-1, keepdims=True)


def _chain(function: Callable[..., Any], *operands: Operand) -> Workload:
    return Workload(
        "chain",
        f"{function.__name__} {label(ROWS, WIDTH)}",
        operands,
        ours=partial(function, tp),
        peer=function,
        dtypes=("float32",),
        is_chain=True,
    )


_X, _ROW = Operand((ROWS, WIDTH)), Operand((WIDTH,))
CHAINS = (
    _chain(adam, _X, _X, _X, replace(_X, values=np.abs)),
    _chain(momentum, _X, _X, _X),
    _chain(huber, _X, _X),
    _chain(leaky_clip, _X, _ROW, _ROW),
    _chain(residual_rms, _X, _X, _ROW),
    _chain(standardize, _X, _ROW, _ROW),
    _chain(tanh_gelu, _X),
    _chain(exp_gate, _X, _X),
    _chain(biased_softmax, _X, _ROW),
)
