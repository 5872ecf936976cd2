"""The bytes that a model holds, and those that a step of decoding must read."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.kernels.plan import Outputs, Plan, intercept
from tensorproof.kernels.quantized_matrix import Quantized, bytes_of
from tensorproof.models.language_model import LanguageModel, evaluating
from tensorproof.nn.cache import cached_layers


def weights_of(model: LanguageModel) -> str:
    """The form of the largest matrix but the head."""
    roles = model.roles
    weights = [layer.weight for layer in (*roles.inner_linears.values(), *roles.stacks.values())]
    stored = max(weights or model.module.parameters(), key=lambda weight: weight.size)._stored()
    return stored.kind if isinstance(stored, Quantized) else stored.dtype.name


def weight_bytes(model: LanguageModel) -> int:
    return sum(bytes_of(weight._stored()) for weight in model.module.parameters())


def cache_bytes(model: LanguageModel, tokens: int, widest: int = 8) -> int:
    """If no number in it took more than `widest` bytes."""
    size = nn.CacheSize(1, tokens, model.dtype, model.device)
    with tp.default_device(model.device):
        states = (cast(Any, layer).new_cache(size) for layer in cached_layers(model.module))
        held = (x for state in states if not state.is_shared for x in vars(state).values())
        return sum(
            x.size * min(x.dtype.itemsize, widest) for x in held if isinstance(x, tp.Variable)
        )


def _experts_used(model: LanguageModel) -> int:
    """For each token. The families keep the number under many names, so one pass is watched."""
    counts = [1]

    def note(plan: Plan, _: Sequence[object], proceed: Callable[[], Outputs]) -> Outputs:
        if plan.call.op.endswith("expert_matmul"):
            counts.append(plan.output.shape[-2])
        return proceed()

    with intercept(note), evaluating(model.module):
        model(tp.asarray([[0]], device=model.device))
    return max(counts)


def weight_bytes_per_step(model: LanguageModel) -> int:
    """Each weight that is not a look-up, and of the experts only those that a token takes."""
    roles = model.roles
    looked_up = {table.weight for table in roles.tables} - {roles.output_weight}
    used = _experts_used(model) if roles.stacks else 0
    shares = {stack.weight: used / stack.num_experts for stack in roles.stacks.values()}
    read = (weight for weight in model.module.parameters() if weight not in looked_up)
    return round(sum(bytes_of(weight._stored()) * shares.get(weight, 1) for weight in read))
