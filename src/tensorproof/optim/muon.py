"""Muon: momentum, orthogonalized by Newton-Schulz iterations (Jordan et al., 2024)."""

import math
from collections.abc import Mapping, Sequence

from tensorproof import kernels as tp
from tensorproof.nn import arguments
from tensorproof.optim.clipping import global_norm
from tensorproof.optim.groups import ParamGroup, Params, Schedule
from tensorproof.optim.optimizer import Optimizer, Trained, Update

_ADJUSTMENTS = (None, "original", "match_rms_adamw")


class Muon(Optimizer):
    """For the matrices inside a model. Give its embedding, head, gains and biases to AdamW.

    Each matrix of a stack [experts, out, in] is orthogonalized by itself. The iterations run in
    float32 or wider, where PyTorch's run in bfloat16.
    """

    def __init__(
        self,
        model: Trained,
        lr: float | Schedule = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        params: Params = None,
    ) -> None:
        options = {"weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        iteration = {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps}
        super().__init__(model, params, lr=lr, adjust_lr_fn=adjust_lr_fn, **options, **iteration)

    def check(self, group: ParamGroup) -> None:
        arguments.number("Muon", "momentum", group.momentum, most=1)
        for name in ("eps", "weight_decay"):
            arguments.number("Muon", name, group[name])
        arguments.size("Muon", "ns_steps", group.ns_steps)
        if len(group.ns_coefficients) != 3:
            raise ValueError("Muon: `ns_coefficients` must be three numbers")
        if group.adjust_lr_fn not in _ADJUSTMENTS:
            raise ValueError(f"Muon: `adjust_lr_fn` is one of {_ADJUSTMENTS}")

    def slots(self, name: str, parameter: tp.Variable, group: ParamGroup) -> Sequence[str]:
        if parameter.ndim not in (2, 3):
            raise ValueError(
                f"Muon takes only matrices, and {name} is {list(parameter.shape)}; choose them "
                "with `params=`, and give the others to AdamW"
            )
        return ("momentum_buffer",)

    def rule(
        self,
        parameter: tp.Tensor,
        gradient: tp.Tensor,
        state: Mapping[str, tp.Tensor],
        group: ParamGroup,
        update: Update,
    ) -> Sequence[tp.Tensor]:
        weight, gradient, lr = update.widened(parameter, gradient)
        kept, rest = group.momentum, 1 - group.momentum
        buffer = state["momentum_buffer"] * kept + gradient * rest
        direction = buffer * kept + gradient * rest if group.nesterov else buffer
        rows, columns = weight.shape[-2:]
        gain = math.sqrt(max(1, rows / columns))
        if group.adjust_lr_fn == "match_rms_adamw":
            gain = 0.2 * math.sqrt(max(rows, columns))
        step = _orthogonalized(direction, group) * (lr * gain)
        return weight * (1 - lr * group.weight_decay) - step, buffer


def _orthogonalized(matrix: tp.Tensor, group: ParamGroup) -> tp.Tensor:
    """With its singular values near 1. The Gram matrix is taken on the shorter side."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if is_tall else matrix
    x = x / tp.maximum(global_norm(x) if x.ndim == 2 else _norm_of_each(x), group.eps)
    a, b, c = group.ns_coefficients
    for _ in range(group.ns_steps):
        gram = x @ x.mT
        x = x * a + (gram * b + (gram @ gram) * c) @ x
    return x.mT if is_tall else x


def _norm_of_each(stack: tp.Tensor) -> tp.Tensor:
    """In units of its largest element, so that no square overflows or vanishes."""
    peak = tp.max(tp.abs(stack), (1, 2), keepdims=True)
    unit = tp.where(tp.isfinite(peak) & (peak > 0), peak, 1)
    return unit * tp.sqrt(tp.sum(tp.square(stack / unit), (1, 2), keepdims=True))
