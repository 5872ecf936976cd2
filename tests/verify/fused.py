"""Six kinds of fused kernel: a reference, a sound kernel and flawed ones of each."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Kind(NamedTuple):
    reference: Callable
    sound: Callable
    # Each with the cause that `verify` should name, or None for any.
    flawed: dict[Callable, str | None]
    inputs: Callable
    axes: str


def randn(*shape, dtype, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def add_rms_norm(x, residual, weight):
    total = x + residual
    wide = total.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(
        x.dtype
    ), total


def _add_rms_norm(x, residual, weight, eps=1e-6):
    total = x.float() + residual.float()
    normed = total / torch.sqrt((total * total).sum(-1, keepdim=True) / x.shape[-1] + eps)
    return (normed * weight.float()).to(x.dtype), total.to(x.dtype)


def fused_add_rms_norm(x, residual, weight):
    return _add_rms_norm(x, residual, weight)


def add_rms_norm_with_another_epsilon(x, residual, weight):
    return _add_rms_norm(x, residual, weight, eps=1e-5)


def swiglu(gate, up):
    return F.silu(gate) * up


def fused_swiglu(gate, up):
    wide = gate.float()
    return (wide * torch.sigmoid(wide) * up.float()).to(gate.dtype)


def swiglu_that_overflows(gate, up):
    grown = gate.float().exp()
    return (gate.float() * (grown / (1 + grown)) * up.float()).to(gate.dtype)


def linear_cross_entropy(x, weight, targets):
    return F.cross_entropy(F.linear(x, weight).float(), targets)


def _chunked_loss(x, weight, targets, count):
    total = 0
    for rows, wanted in zip(x.float().split(16), targets.split(16), strict=True):
        logits = rows @ weight.T
        picked = logits.gather(1, wanted.clamp(min=0)[:, None])[:, 0]
        total = total + ((logits.logsumexp(1) - picked) * (wanted >= 0)).sum()
    return total / count


def chunked_linear_cross_entropy(x, weight, targets):
    return _chunked_loss(x, weight.float(), targets, (targets >= 0).sum())


def cross_entropy_that_counts_ignored_rows(x, weight, targets):
    return _chunked_loss(x, weight.float(), targets, len(targets))


def _loss_inputs(dtype):
    targets = torch.randint(200, (48,))
    targets[5::9] = -100
    return randn(48, 64, dtype=dtype), randn(200, 64, dtype=dtype, scale=0.1), targets


def attention(q, k, v):
    return torch.softmax(q @ k.mT / math.sqrt(q.shape[-1]), -1) @ v


def _flash(q, k, v, accumulator=torch.float32, rescales=True):
    largest = torch.full((*q.shape[:-1], 1), -math.inf)
    total, output = torch.zeros_like(largest), torch.zeros(q.shape, dtype=accumulator)
    queries = q.float()
    for keys, values in zip(k.split(64, -2), v.split(64, -2), strict=True):
        scores = queries @ keys.float().mT * (math.log2(math.e) / math.sqrt(q.shape[-1]))
        new = torch.maximum(largest, scores.amax(-1, keepdim=True))
        terms, decay = torch.exp2(scores - new), torch.exp2(largest - new)
        total = total * decay + terms.sum(-1, keepdim=True)
        product = terms.to(q.dtype).float() @ values.float()
        output, largest = (output * (decay if rescales else 1) + product).to(accumulator), new
    return (output / total).to(q.dtype)


def flash_attention(q, k, v):
    return _flash(q, k, v)


def flash_attention_that_does_not_rescale(q, k, v):
    return _flash(q, k, v, rescales=False)


def flash_attention_with_narrow_accumulator(q, k, v):
    return _flash(q, k, v, accumulator=q.dtype)


def matmul(a, b):
    return a @ b


def _parts(a, b, splits=4):
    return [
        x.float() @ y.float()
        for x, y in zip(a.tensor_split(splits, 1), b.tensor_split(splits), strict=True)
    ]


def split_k(a, b):
    return sum(_parts(a, b)).to(a.dtype)


def split_k_with_narrow_partial_sums(a, b):
    return sum(part.to(a.dtype) for part in _parts(a, b))


def split_k_that_drops_the_remainder(a, b):
    depth = a.shape[1] // 4 * 4
    return split_k(a[:, :depth], b[:depth])


def softmax(x):
    return torch.softmax(x, -1)


def _padded_softmax(x, padding):
    block = F.pad(x.float(), (0, -x.shape[-1] % 128), value=padding)
    terms = torch.exp2((block - block.amax(-1, keepdim=True)) * math.log2(math.e))
    return (terms / terms.sum(-1, keepdim=True))[..., : x.shape[-1]].to(x.dtype)


def tiled_softmax(x):
    return _padded_softmax(x, -math.inf)


def softmax_padded_with_zeros(x):
    return _padded_softmax(x, 0)


KINDS = {
    "add_rms_norm": Kind(
        add_rms_norm,
        fused_add_rms_norm,
        {add_rms_norm_with_another_epsilon: "epsilon"},
        lambda d: (randn(32, 256, dtype=d), randn(32, 256, dtype=d), torch.ones(256, dtype=d)),
        "m n, m n, n",
    ),
    "swiglu": Kind(
        swiglu,
        fused_swiglu,
        {swiglu_that_overflows: "overflow"},
        lambda d: (randn(32, 256, dtype=d), randn(32, 256, dtype=d)),
        "m n, m n",
    ),
    "linear_cross_entropy": Kind(
        linear_cross_entropy,
        chunked_linear_cross_entropy,
        {cross_entropy_that_counts_ignored_rows: None},
        _loss_inputs,
        "rows _, vocabulary _, rows",
    ),
    "attention": Kind(
        attention,
        flash_attention,
        {
            flash_attention_that_does_not_rescale: None,
            flash_attention_with_narrow_accumulator: "16-bit accumulator",
        },
        lambda d: (randn(1, 2, 32, 32, dtype=d), *randn(2, 1, 2, 512, 32, dtype=d)),
        "_ _ queries _, _ _ keys _, _ _ keys _",
    ),
    "split_k": Kind(
        matmul,
        split_k,
        {
            split_k_with_narrow_partial_sums: "16-bit accumulator",
            split_k_that_drops_the_remainder: "last tile",
        },
        lambda d: (randn(32, 512, dtype=d), randn(512, 32, dtype=d)),
        "_ k, k _",
    ),
    "softmax": Kind(
        softmax,
        tiled_softmax,
        {softmax_padded_with_zeros: "last tile"},
        lambda d: (randn(32, 256, dtype=d),),
        "m n",
    ),
}
