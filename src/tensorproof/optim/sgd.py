"""Stochastic gradient descent, with momentum if it is asked for."""

from collections.abc import Mapping, Sequence

from tensorproof import kernels as tp
from tensorproof.nn import arguments
from tensorproof.optim.groups import ParamGroup, Params, Schedule
from tensorproof.optim.optimizer import Optimizer, Trained, Update


class SGD(Optimizer):
    """Its weight decay is added to the gradient."""

    def __init__(
        self,
        model: Trained,
        lr: float | Schedule = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        params: Params = None,
    ) -> None:
        options = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(model, params, lr=lr, weight_decay=weight_decay, **options)

    def check(self, group: ParamGroup) -> None:
        for name in ("momentum", "dampening", "weight_decay"):
            arguments.number("SGD", name, group[name])
        if group.nesterov and (not group.momentum or group.dampening):
            raise ValueError("SGD: `nesterov` needs a momentum, and no dampening")

    def slots(self, name: str, parameter: tp.Variable, group: ParamGroup) -> Sequence[str]:
        return ("momentum_buffer",) if group.momentum else ()

    def rule(
        self,
        parameter: tp.Tensor,
        gradient: tp.Tensor,
        state: Mapping[str, tp.Tensor],
        group: ParamGroup,
        update: Update,
    ) -> Sequence[tp.Tensor]:
        weight, direction, lr = update.widened(parameter, gradient)
        if group.weight_decay:
            direction = direction + weight * group.weight_decay
        if not group.momentum:
            return (weight - lr * direction,)
        added = direction
        if group.dampening:  # which spares the first gradient
            added = tp.where(update.step == 1, direction, direction * (1 - group.dampening))
        buffer = state["momentum_buffer"] * group.momentum + added
        direction = direction + buffer * group.momentum if group.nesterov else buffer
        return weight - lr * direction, buffer
