"""The gated delta rule and its causal convolution."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof.bench.ops.catalog.entry import FLOATS, Dimensions, Entry, Request
from tensorproof.bench.ops.workloads import Array, Operand, Workload

_CHUNK = 64

_OF_HEADS = Dimensions(
    ("HxTxD", "BxHxTxD"),
    "B rows of H heads of width D over T tokens",
    ((16, 512, 128), (16, 1, 128)),
    ((2, 3, 67, 24),),
    ((4, 32, 2048, 128),),
)
_OF_CHANNELS = Dimensions(
    ("TxC", "BxTxC"),
    "B rows of T tokens of C channels",
    ((512, 6144), (1, 6144)),
    ((3, 33, 129),),
    ((4, 2048, 8192),),
)


def _convolution(request: Request) -> Workload:
    batch, time, channels = (1, *request.shape)[-3:]
    taps = request.count("taps", 4, 1024)

    def peer(torch: Any, x: Any, weight: Any, state: Any) -> object:
        tokens = torch.cat((state, x), 1)
        y = torch.nn.functional.conv1d(tokens.mT, weight[:, None], groups=channels)
        return y.mT, tokens[:, time:]

    shapes = (batch, time, channels), (channels, taps), (batch, taps - 1, channels)
    return request.workload([*map(Operand, shapes)], lambda *x: tp.causal_conv1d(*x), peer)


def _in_chunks(torch: Any, *operands: Any) -> object:
    """The usual way without a kernel: a triangular solve for each chunk, in float32 or wider."""
    *tokens, state = operands
    scale, outs = tokens[0].shape[3] ** -0.5, []
    for q, k, v, log_decay, beta in zip(
        *(x.to(state.dtype).split(_CHUNK, 2) for x in tokens), strict=True
    ):
        total, beta = log_decay.cumsum(2)[..., None], beta[..., None]
        written = beta * (v - total.exp() * (k @ state))
        if q.shape[2] == 1:
            state = total.exp() * state + k.mT * written
            outs.append(q @ state)
            continue
        between = (total - total.mT).tril().exp().tril()
        system = beta * between * (k @ k.mT)
        written = torch.linalg.solve_triangular(system, written, upper=False, unitriangular=True)
        outs.append(total.exp() * (q @ state) + (between * (q @ k.mT)) @ written)
        state = total[:, :, -1:].exp() * state + (k * between[:, :, -1:].mT).mT @ written
    return (torch.cat(outs, 2) * scale).to(operands[0].dtype), state


def _of_length_one(rows: Array) -> Array:
    wide = rows.astype(np.float64)
    return np.asarray(wide / (1e-6 + np.linalg.norm(wide, axis=-1, keepdims=True)), rows.dtype)


def _delta_rule(request: Request) -> Workload:
    shape = (1, *request.shape)[-4:]
    wide = "float64" if request.dtype is tp.float64 else "float32"
    operands = [
        Operand(shape),
        Operand(shape, values=_of_length_one),
        Operand(shape),
        Operand(shape[:3], values=lambda x: -abs(x) / 8),
        Operand(shape[:3], values=lambda x: 1 / (1 + abs(x))),
        Operand((*shape[:2], shape[3], shape[3]), wide),
    ]
    flops = 6 * math.prod(shape) * shape[3]
    return request.workload(operands, lambda *x: tp.gated_delta_rule(*x), _in_chunks, flops=flops)


def entries() -> Iterator[Entry]:
    peer, settings = "torch.nn.functional.conv1d, after a cat", {"taps": "4 by default"}
    yield Entry("causal_conv1d", peer, _OF_CHANNELS, FLOATS, _convolution, settings)
    peer = "products and a triangular solve for each 64 tokens, having no call for it"
    yield Entry("gated_delta_rule", peer, _OF_HEADS, FLOATS, _delta_rule)
