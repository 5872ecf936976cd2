"""Adam with decoupled weight decay."""

from collections.abc import Mapping, Sequence

from tensorproof import kernels as tp
from tensorproof.nn import arguments
from tensorproof.optim.groups import ParamGroup, Params, Schedule
from tensorproof.optim.optimizer import Optimizer, Trained, Update


class AdamW(Optimizer):
    """Its moments are float32 or wider, also for a 16-bit parameter."""

    def __init__(
        self,
        model: Trained,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        params: Params = None,
    ) -> None:
        super().__init__(model, params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def check(self, group: ParamGroup) -> None:
        betas = group.betas if isinstance(group.betas, Sequence) else ()
        if len(betas) != 2 or max(arguments.number("AdamW", "betas", b) for b in betas) >= 1:
            raise ValueError(f"AdamW: `betas` must be two numbers below 1, got {group.betas!r}")
        for name in ("eps", "weight_decay"):
            arguments.number("AdamW", name, group[name])

    def slots(self, name: str, parameter: tp.Variable, group: ParamGroup) -> Sequence[str]:
        return "exp_avg", "exp_avg_sq"

    def rule(
        self,
        parameter: tp.Tensor,
        gradient: tp.Tensor,
        state: Mapping[str, tp.Tensor],
        group: ParamGroup,
        update: Update,
    ) -> Sequence[tp.Tensor]:
        return tp.adamw(
            parameter,
            gradient,
            state["exp_avg"],
            state["exp_avg_sq"],
            update.lr,
            update.step,
            betas=group.betas,
            eps=group.eps,
            decay=group.weight_decay,
            gradient_scale=update.scale,
        )
