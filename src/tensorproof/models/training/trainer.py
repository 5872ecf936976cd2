"""One step of AdamW on any of a GPT's parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple, NoReturn

from tensorproof import kernels as tp
from tensorproof.kernels.dtypes import largest_finite
from tensorproof.models.gpt import GPT
from tensorproof.models.training.data import IGNORED, Batch
from tensorproof.models.training.hyperparameters import Recipe
from tensorproof.models.training.loss import summed_loss, weighted_loss
from tensorproof.models.training.ranks import Ranks, Tensors
from tensorproof.models.weights import Weight, tensors_of

FIRST_LOSS_SCALE = 2.0**16
LARGEST_LOSS_SCALE = 2.0**24
LOSS_SCALE_PERIOD = 500
# Above this norm, the squares that underflow in float32 are lost in the rounding of their sum.
_LEAST_PLAIN_NORM = 1e-10
_LEAST_PLAIN_FACTOR = 1e-30
_EMBEDDINGS = ("tokens.weight", "positions.weight")


class DivergedError(ValueError):
    """The loss or its gradient is not finite, or far too large. The step changed nothing."""


class Outcome(NamedTuple):
    loss: float
    gradient_norm: float  # before clipping
    rate: float


class Slope(NamedTuple):
    """A finite loss and gradient at the present weights."""

    loss: float
    norm: float
    gradient: Tensors  # times the loss scale


class Trainer:
    """Trains copies of the tensors in `trainable`, or of all the GPT's parameters.

    `assemble` makes parameters of them, by ops, which join or replace the GPT's own. The rest stay
    frozen, and may be quantized. The copies have the dtype `gpt.dtype`. If `gpt.compute` has 16
    bits, each step rounds them to that for its linear layers.

    A step is captured in parts, with the host between the gradient and the update: there it adds
    the other ranks' gradients, and sees an overflow while the weights are still whole.
    """

    def __init__(
        self,
        gpt: GPT,
        recipe: Recipe,
        trainable: Mapping[str, Weight] | None = None,
        assemble: Callable[[Tensors], Tensors] = dict,
        *,
        ranks: Ranks | None = None,
    ) -> None:
        self.recipe, self.ranks = recipe, ranks or Ranks()
        self.config, self.device = gpt.config, gpt.device
        self._dtype, self._compute = gpt.dtype, gpt.compute
        self._weights: dict[str, tp.Variable] = {}
        self._assemble = assemble
        for name, weight in (gpt.parameters if trainable is None else trainable).items():
            if not isinstance(weight, tp.Tensor):
                raise ValueError(f"{name} is quantized, so it cannot be trained")
            self._weights[name] = tp.Variable(tp.cast(weight, gpt.dtype))
        self._frozen = {n: w for n, w in gpt.parameters.items() if n not in self._weights}
        zero = tp.zeros((), gpt.dtype, gpt.device)
        self._first, self._second = (
            {n: tp.Variable(tp.broadcast_to(zero, w.shape)) for n, w in self._weights.items()}
            for _ in range(2)
        )
        self.steps_taken = 0
        self.is_scaled = gpt.compute is tp.float16
        self.loss_scale = FIRST_LOSS_SCALE if self.is_scaled else 1.0
        self._captured_loss = tp.capture(self._loss)
        self._captured_gradient = tp.capture(self._gradient)
        self._captured_norm = tp.capture(_norm)
        self._captured_update = tp.capture(self._update)

    def parameters(self) -> Tensors:
        """The trained parameters, which can be used until the next step."""
        return {name: weight.value for name, weight in self._weights.items()}

    def state(self) -> dict[str, tp.Variable]:
        """Every tensor that a step changes."""
        groups = {"weight": self._weights, "first": self._first, "second": self._second}
        return {f"{kind}/{n}": v for kind, group in groups.items() for n, v in group.items()}

    def step(self, batches: Sequence[Batch]) -> Outcome:
        """Learn from the mean loss of all the batches' targets. Every rank gives the same ones."""
        return self.descend(self.slope(batches))

    def slope(self, batches: Sequence[Batch]) -> Slope:
        """The first half of a step, which changes no weight."""
        tokens = max(1, sum(batch.tokens for batch in batches))
        own = [self._on_device(batch) for batch in self.ranks.share(batches)]
        while True:
            weight = self._scalar(self.loss_scale / tokens)
            sums = None
            for ids, targets in own:
                sums = self._captured_gradient(ids, targets, weight, sums)
            assert sums is not None, "a step has a batch for each rank"
            gradient = self.ranks.add_tensors(sums[1])
            norm_tensor = self._captured_norm(*gradient.values())
            loss = self.ranks.add_numbers(float(sums[0].item())) / tokens
            norm = float(norm_tensor.item())
            if norm < _LEAST_PLAIN_NORM or norm == math.inf:
                norm = _scaled_norm(*gradient.values())
            norm /= self.loss_scale
            if math.isfinite(loss) and math.isfinite(norm):
                self._require_room(norm)
                return Slope(loss, norm, gradient)
            if not (self.is_scaled and math.isfinite(loss) and self.loss_scale > 1):
                what = "gradient" if math.isfinite(loss) else "loss"
                again = partial(self._gradients, own, weight)
                self._diverged(f"the {what} of step {self.steps_taken + 1}", again)
            self.loss_scale /= 2  # The step is tried again, so that no batch goes unlearnt.

    def _require_room(self, norm: float) -> None:
        """AdamW keeps the gradient's square, and a weight whose square is inf never moves again."""
        if min(norm, self.recipe.clip or norm) > math.sqrt(largest_finite(self._dtype)):
            with self.ranks.together():
                raise DivergedError(
                    f"the gradient of step {self.steps_taken + 1} has the norm {norm:.3g}, whose "
                    f"square AdamW cannot keep in {self._dtype}; bound it with --clip"
                )

    def descend(self, slope: Slope) -> Outcome:
        loss, norm, gradient = slope
        rate, clip = self.recipe.rate_after(self.steps_taken), self.recipe.clip
        shrink = min(1, clip / (norm + 1e-6)) if clip else 1
        factor = shrink / self.loss_scale
        if factor < _LEAST_PLAIN_FACTOR:  # It could underflow, so it is applied in two halves.
            factor = math.sqrt(factor)
            gradient = {name: part * self._scalar(factor) for name, part in gradient.items()}
        numbers = (rate, self.steps_taken + 1, factor)
        # Bare tensors are the quickest arguments for a captured function.
        self._captured_update(*map(self._scalar, numbers), *(gradient[n] for n in self._weights))
        self.steps_taken += 1
        if self.is_scaled and self.steps_taken % LOSS_SCALE_PERIOD == 0:
            self.loss_scale = min(2 * self.loss_scale, LARGEST_LOSS_SCALE)
        return Outcome(loss, norm, rate)

    def evaluate(self, batches: Sequence[Batch]) -> float:
        """The mean loss of all the batches' targets."""
        own = self.ranks.share(batches)
        sums = (float(self._captured_loss(*self._on_device(batch)).item()) for batch in own)
        total = self.ranks.add_numbers(sum(sums))
        if not math.isfinite(total):
            self._diverged(
                f"the held-out loss after step {self.steps_taken}",
                lambda: [self._loss(*self._on_device(batch)) for batch in own],
            )
        return total / max(1, sum(batch.tokens for batch in batches))

    def require_finite(self) -> None:
        for name, weight in self.parameters().items():
            if not tp.all(tp.isfinite(weight)):
                raise DivergedError(f"adamw overflowed {name} in step {self.steps_taken}")

    def _diverged(self, what: str, again: Callable[[], object]) -> NoReturn:
        """Repeat the work op by op, to find the first whose result is not finite."""
        with self.ranks.together():
            self.require_finite()
            for name, frozen in self._frozen.items():
                if not all(tp.all(tp.isfinite(x)) for x in tensors_of(frozen) if x.dtype.is_float):
                    raise DivergedError(f"{what} is not finite: {name} holds NaN or inf")
            try:
                with tp.checked():
                    again()
            except tp.NumericError as error:
                raise DivergedError(f"{what} is not finite. It began in {error}") from error
        with self.ranks.together():  # so that only one says it
            raise DivergedError(f"{what} is not finite")

    def _on_device(self, batch: Batch) -> tuple[tp.Tensor, tp.Tensor]:
        ids, targets = (tp.asarray(part, device=self.device) for part in batch)
        return ids, targets

    def _scalar(self, number: float) -> tp.Tensor:
        return tp.asarray(float(number), self._dtype, self.device)

    def _model(self, trained: Tensors) -> GPT:
        config, parameters = self.config, {**self._frozen, **trained}
        if self._compute.itemsize == 2:
            matrices = {
                name: weight
                for name, weight in trained.items()
                if weight.ndim == 2 and name.endswith(".weight") and name not in _EMBEDDINGS
            }
            if config.tied_head and "tokens.weight" in trained:  # rounded only as the head
                matrices["head.weight"] = trained["tokens.weight"]
                config = replace(config, tied_head=False)
            for name, weight in matrices.items():
                with tp.layer(name):
                    parameters[name] = tp.cast(weight, self._compute)
        return GPT(config, parameters, dtype=self._dtype, compute=self._compute)

    def _loss(self, ids: tp.Tensor, targets: tp.Tensor) -> tp.Tensor:
        gpt = self._model(self._assemble(self.parameters()))
        return summed_loss(gpt, gpt.hidden(ids), targets, IGNORED)

    def _gradient(
        self,
        ids: tp.Tensor,
        targets: tp.Tensor,
        weight: tp.Tensor,
        before: tuple[tp.Tensor, Tensors] | None,
    ) -> tuple[tp.Tensor, Tensors]:
        """The summed loss, and the gradient of `weight` times it, each added to that `before`."""

        def weighted(trained: Tensors) -> tuple[tp.Tensor, tp.Tensor]:
            trained = self._assemble(trained)
            return weighted_loss(self.config, self._model, trained, ids, targets, IGNORED, weight)

        (_, loss), gradient = tp.value_and_grad(weighted, has_aux=True)(self.parameters())
        if before is None:
            return loss, gradient
        return before[0] + loss, {name: before[1][name] + g for name, g in gradient.items()}

    def _gradients(self, batches: Sequence[tuple[tp.Tensor, tp.Tensor]], weight: tp.Tensor) -> None:
        sums = None
        for ids, targets in batches:
            sums = self._gradient(ids, targets, weight, sums)

    def _update(
        self, rate: tp.Tensor, step: tp.Tensor, scale: tp.Tensor, *gradient: tp.Tensor
    ) -> None:
        recipe = self.recipe
        for (name, weight), slope in zip(self._weights.items(), gradient, strict=True):
            first, second = self._first[name], self._second[name]
            moved = tp.adamw(
                weight.value,
                slope,
                first.value,
                second.value,
                rate,
                step,
                betas=(recipe.beta1, recipe.beta2),
                eps=recipe.eps,
                decay=recipe.decay if len(weight.shape) > 1 else 0.0,
                gradient_scale=scale,
            )
            for variable, value in zip((weight, first, second), moved, strict=True):
                variable.assign(value)


@tp.layer("gradient norm")
def _norm(*gradient: tp.Tensor) -> tp.Tensor:
    flat = (tp.reshape(part, (part.size,)) for part in gradient)
    return tp.sqrt(reduce(tp.add, (part @ part for part in flat)))


def _scaled_norm(*gradient: tp.Tensor) -> float:
    """Slower, but no square overflows, and none that matters underflows."""
    norms = []
    for part in gradient:
        peak = float(tp.max(tp.abs(part)).item())
        if 0 < peak < math.inf:
            # In two halves, since the reciprocal of a peak need not be a normal number.
            half = 2.0 ** -(math.frexp(peak)[1] // 2)
            norms.append(float(_norm(part * half * half).item()) / half / half)
        else:
            norms.append(peak)
    return math.hypot(*norms)
