"""Errors of the standard algorithms for an op, which its decomposition does not make."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorproof.conformance.verification.bounds.call import Call
from tensorproof.conformance.verification.bounds.decompositions import reduced_axes
from tensorproof.conformance.verification.bounds.lanes import Lanes
from tensorproof.conformance.verification.bounds.noise import TF32_BITS, significant_bits

aten = torch.ops.aten


def _widen(lanes: Lanes, result: Tensor, deviation: Tensor, pattern: Tensor | None = None) -> None:
    """By one draw for each element of `deviation`, which a whole row may share, times `pattern`."""

    def error(lane: int) -> Tensor:
        drawn = deviation * lanes.noise.normal(deviation.shape, deviation.device)
        return drawn if pattern is None else drawn * pattern

    lanes.widen(result, error)


def _variance(lanes: Lanes, call: Call, returned: tuple[Tensor, Tensor]) -> None:
    """Welford's method rounds its running mean at each step."""
    x, variance = lanes.exact(call.args[0]), returned[0]
    mean = x.mean(reduced_axes(x, call.by_name().get("dim")), keepdim=True).reshape(variance.shape)
    _widen(lanes, variance, mean.abs() * lanes.exact(variance).sqrt() * lanes.unit(variance.dtype))


def _softmax(lanes: Lanes, call: Call, result: Tensor) -> None:
    """As `exp(x - logsumexp(x))`, where a whole row shares the error of that large number."""
    largest = lanes.exact(call.args[0]).amax(call.args[1], keepdim=True)
    deviation = (largest.abs() + math.log(result.numel() // largest.numel())) * lanes.unit(
        result.dtype
    )
    if call.name == "_log_softmax":
        _widen(lanes, result, deviation)
        return
    exact, scores = lanes.exact(result), call.args[0]
    _widen(lanes, result, deviation, exact)
    if scores.requires_grad and not (lanes.allowance.results and lanes.shadow(scores).narrow):
        # A backward pass that computes the scores again has other errors than its logsumexp had.
        def error(lane: int) -> Tensor:
            rows = (_moved(lanes, scores, lane).nan_to_num_(0, 0, 0) * exact).sum(
                call.args[1], True
            )
            return exact * (rows * lanes.noise.normal(rows.shape, rows.device))

        lanes.widen(result, error)


def _moved(lanes: Lanes, tensor: Tensor, lane: int) -> Tensor:
    return lanes.shadow(tensor).view(tensor, lane) - lanes.exact(tensor)


def _softmax_backward(lanes: Lanes, call: Call, result: Tensor) -> None:
    gradient, output, dim = lanes.exact(call.args[0]), lanes.exact(call.args[1]), call.args[2]
    is_log = call.name == "_log_softmax_backward_data"
    terms = gradient if is_log else gradient * output
    narrow = lanes.shadow(result).narrow if lanes.allowance.operands else None
    narrow_unit = 0.0 if narrow is None else 2.0 ** -significant_bits(narrow)
    if narrow is None and lanes.allowance.tf32 and lanes.seen.wide_products:
        narrow_unit = 2.0 ** (1 - TF32_BITS)  # cut short, and not rounded
    # Differentiating through a maximum sends it the sum of the row, which is zero but for errors.
    # An online softmax has several: any element that is the largest so far.
    so_far = output.cummax(dim).values
    is_record = so_far.diff(dim=dim, prepend=so_far.narrow(dim, 0, 1) - 1) > 0
    walk = math.sqrt(output.shape[dim]) / 2 + 1
    residue = terms.abs().sum(dim, keepdim=True) * (walk * lanes.unit(result.dtype))
    residue += terms.square().sum(dim, keepdim=True).sqrt() * (narrow_unit / 2)
    _widen(lanes, result, residue * is_record)
    if not is_log:
        # FlashAttention takes the sum of `terms` from its rounded output. The error has the size
        # that such sums usually have, even in a row where this one is near zero.
        sums = terms.sum(dim, keepdim=True)
        usual = sums.square().mean((-2, -1) if sums.dim() > 1 else None, keepdim=True)
        usual = usual + gradient.square().mean(dim, True) * output.square().sum(dim, True)
        _widen(lanes, result, usual.sqrt() * (narrow_unit / 2 + lanes.unit(result.dtype)), output)

        def error(lane: int) -> Tensor:  # That output came from other probabilities than these.
            rows = (_moved(lanes, call.args[1], lane) * gradient).sum(dim, keepdim=True)
            return output * (rows * lanes.noise.normal(rows.shape, rows.device))

        lanes.widen(result, error)


ALGORITHMS: dict[object, Callable[[Lanes, Call, Any], None]] = {
    aten.var_mean.correction: _variance,
    aten._softmax.default: _softmax,
    aten._safe_softmax.default: _softmax,
    aten._log_softmax.default: _softmax,
    aten._softmax_backward_data.default: _softmax_backward,
    aten._log_softmax_backward_data.default: _softmax_backward,
}
