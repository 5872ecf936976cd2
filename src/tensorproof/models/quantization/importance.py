"""How much each column of a matrix matters: the mean square of the input that it multiplies.

A few of a trained model's features are far larger than the rest whatever the text, so random
tokens find them, and the user need bring no data.
"""

from collections.abc import Callable
from functools import partial

from tensorproof import kernels as tp
from tensorproof.models.formats.checkpoint import Checkpoint, named_once
from tensorproof.models.language_model import LanguageModel

TEXTS, TOKENS = 4, 128
# Of the mean, so that a feature that these tokens never excite still counts.
FLOOR = 0.01


def _unloaded(checkpoint: Checkpoint, device: str) -> LanguageModel:
    """Its weights are read whenever they are used, and not kept."""
    module = checkpoint.new_module(device).eval().to(tp.float32)
    model = LanguageModel(module, checkpoint.vocab_size, checkpoint.context)
    matrices = model.roles.matrices
    for name, (parameter, _) in named_once(module)[0].items():
        if parameter in matrices:
            parameter._defer(partial(checkpoint.read, name, device, None), device)
        else:
            parameter._hold(checkpoint.read(name, device, tp.float32))
    model.set_precision(tp.float32, None)
    return model


def measure_importance(checkpoint: Checkpoint, device: str) -> dict[str, tp.Tensor]:
    """For the weight of each linear layer but the head, a number for each column, 1 on average."""
    model, importance = _unloaded(checkpoint, device), {}

    def observed(name: str, forward: Callable[[tp.Tensor], tp.Tensor], x: tp.Tensor) -> tp.Tensor:
        squares = tp.mean(x * x, tuple(range(x.ndim - 1)))
        relative = squares / tp.mean(squares) + FLOOR
        # A damaged weight is for the quantizer to name.
        importance[f"{name}.weight"] = tp.where(tp.isfinite(relative), relative, 1)
        return forward(x)

    def observed_stack(
        name: str, forward: Callable[..., tp.Tensor], x: tp.Tensor, experts: tp.Tensor
    ) -> tp.Tensor:
        # An expert's own features are seen by too few of these tokens to be weighed.
        is_shared, run = x.ndim == experts.ndim, partial(forward, experts=experts)
        return observed(name, run, x) if is_shared else run(x)

    for name, stack in model.roles.stacks.items():
        vars(stack)["forward"] = partial(observed_stack, name, stack.forward)
    for name, layer in model.roles.inner_linears.items():
        vars(layer)["forward"] = partial(observed, name, layer.forward)
    size = model.vocab_size
    draws = tp.random.uniform(tp.random.key(0, device), (TEXTS, min(TOKENS, model.context)))
    # Tokenizers number their tokens from common to rare, after some 200 single bytes. These follow
    # Zipf's law from there.
    first = max(1, size // 256)
    # The head keeps 8 bits, nothing follows it, and its product is the largest.
    model.hidden(tp.minimum(tp.cast(first * (size / first) ** draws, tp.int64), size - 1))
    return importance
