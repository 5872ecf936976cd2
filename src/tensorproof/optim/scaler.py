"""Loss scaling, which keeps small gradients from vanishing in float16."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce, wraps
from typing import Any, ParamSpec, TypeVar

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.kernels.dtypes import accumulator, largest_finite
from tensorproof.kernels.hints import add_hints
from tensorproof.kernels.ops.scaling import nan_unless_finite
from tensorproof.kernels.state import Attributes
from tensorproof.nn import arguments
from tensorproof.nn.linear import as_dtype_of
from tensorproof.nn.state import refuse_faults, require_state_dict
from tensorproof.optim.clipping import float_leaves
from tensorproof.optim.optimizer import Optimizer
from tensorproof.optim.slots import moved

P = ParamSpec("P")
R = TypeVar("R")


class GradScaler(Attributes):
    """The scale shrinks when a gradient overflows, and grows after `growth_interval` sound steps.

    All of it happens on the device, so the whole step can be captured.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        user = "GradScaler"
        self.growth_factor = arguments.number(user, "growth_factor", growth_factor)
        self.backoff_factor = arguments.number(user, "backoff_factor", backoff_factor, most=1)
        self.growth_interval = arguments.size(user, "growth_interval", growth_interval)
        scale = arguments.number(user, "init_scale", init_scale, most=largest_finite(tp.float32))
        if not (scale and backoff_factor and growth_factor >= 1):
            raise ValueError(
                f"{user}: the scale and its factors must be above 0, and growth 1 or more"
            )
        self._scale = tp.Variable(tp.asarray(scale))
        self._sound_steps = tp.Variable(tp.zeros((), tp.int64))

    def get_scale(self) -> float:
        return float(self._scale)

    def _move_to(self, device: str) -> None:
        self._announce_use()
        self._scale = moved(self._scale, device, tp.float32)
        self._sound_steps = moved(self._sound_steps, device, tp.int64)

    def value_and_grad(
        self, model: nn.Module, fn: Callable[P, R], has_aux: bool = False
    ) -> Callable[P, tuple[R, dict[str, tp.Tensor]]]:
        """As `nn.value_and_grad`. The loss and the gradients that it gives are unscaled again."""

        @wraps(fn, updated=())
        def scaled(*args: P.args, **kwargs: P.kwargs) -> tuple[tp.Tensor, R]:
            returned: Any = fn(*args, **kwargs)
            loss = returned[0] if has_aux else returned
            if not isinstance(loss, tp.Tensor):
                raise TypeError(
                    f"value_and_grad: the loss must be a tensor, got {type(loss).__name__}"
                )
            self._move_to(loss.device)
            wide = as_dtype_of(loss, accumulator(loss.dtype))
            return wide * tp.cast(self._scale, wide.dtype), returned

        of_scaled = nn.value_and_grad(model, scaled, has_aux=True)

        @wraps(fn, updated=())
        def with_gradients(*args: P.args, **kwargs: P.kwargs) -> tuple[R, dict[str, tp.Tensor]]:
            (_, returned), grads = of_scaled(*args, **kwargs)
            return returned, {name: self._unscaled(g) for name, g in grads.items()}

        return with_gradients

    def _unscaled(self, gradient: tp.Tensor) -> tp.Tensor:
        if gradient.dtype is tp.float16:
            raise TypeError(
                "GradScaler: a float16 parameter's gradient would vanish when it is unscaled; "
                "keep the parameters in float32, and use nn.mixed_precision"
            )
        # Clipping by value would make inf a finite number, and hide the overflow from `step`.
        return nan_unless_finite(gradient / tp.cast(self._scale, gradient.dtype))

    def step(
        self, optimizer: Optimizer | Sequence[Optimizer], grads: Mapping[str, tp.Tensor]
    ) -> tp.Tensor:
        """Update unless a gradient is NaN or inf, and adapt the scale. True if it updated."""
        leaves = float_leaves("step", grads)
        self._move_to(leaves[0].device)
        is_sound = reduce(tp.logical_and, (tp.all(tp.isfinite(g)) for g in leaves))
        for each in [optimizer] if isinstance(optimizer, Optimizer) else optimizer:
            each.update(grads, skip=~is_sound)
        count = tp.where(is_sound, self._sound_steps + 1, 0)
        is_due = count >= self.growth_interval
        grown = self._scale * self.growth_factor
        kept = tp.where(is_due & tp.isfinite(grown), grown, self._scale)
        self._scale.assign(tp.where(is_sound, kept, self._scale * self.backoff_factor))
        self._sound_steps.assign(tp.where(is_due, 0, count))
        return is_sound

    def _variables(self) -> dict[str, tp.Variable]:
        return {"scale": self._scale, "sound_steps": self._sound_steps}

    def state_dict(self) -> dict[str, tp.Tensor]:
        return {name: tp.asarray(variable) for name, variable in self._variables().items()}

    def load_state_dict(self, state_dict: Mapping[str, tp.Tensor]) -> None:
        require_state_dict(state_dict)
        own = self._variables()
        faults = {
            "missing": [name for name in own if name not in state_dict],
            "unexpected": [name for name in state_dict if name not in own],
        }
        refuse_faults("the state dict does not fit a GradScaler", faults)
        for name, variable in own.items():
            variable.assign(tp.asarray(state_dict[name], variable.dtype, variable.device))


add_hints(
    GradScaler,
    {
        "scale unscale_": "scaler.value_and_grad(model, fn) scales the loss and unscales again",
        "update": "scaler.step(optimizer, grads) adapts the scale too",
    },
)
