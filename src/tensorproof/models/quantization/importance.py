"""How much each column of a matrix matters: the mean square of the input that it multiplies.

A few of a trained model's features are far larger than the rest whatever the text, so random
tokens find them, and the user need bring no data.
"""

from collections.abc import Iterator, Mapping

from tensorproof import kernels as tp
from tensorproof.models.config import parameter_shapes
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.gpt import GPT
from tensorproof.models.weights import Weight

TEXTS, TOKENS = 4, 128
# Of the mean, so that a feature that these tokens never excite still counts.
FLOOR = 0.01


class _Unloaded(Mapping[str, Weight]):
    """Parameters that are read whenever they are asked for, and not kept."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._shapes = parameter_shapes(checkpoint.config)

    def __getitem__(self, name: str) -> Weight:
        dtype = tp.float32 if len(self._shapes[name]) == 1 else None
        return self._checkpoint.read(name, self._device, dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


class _Listening(GPT):
    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        parameters = _Unloaded(checkpoint, device)
        super().__init__(checkpoint.config, parameters, dtype=tp.float32, compute=tp.float32)
        self.importance: dict[str, tp.Tensor] = {}

    def linear(self, x: tp.Tensor, name: str, weight_of: str | None = None) -> tp.Tensor:
        if name == "head":  # It keeps 8 bits, nothing follows it, and its product is the largest.
            return x
        squares = tp.mean(x * x, (0, 1))
        relative = squares / tp.mean(squares) + FLOOR
        # A damaged weight is for the quantizer to name.
        self.importance[f"{name}.weight"] = tp.where(tp.isfinite(relative), relative, 1)
        return super().linear(x, name, weight_of)


def measure_importance(checkpoint: Checkpoint, device: str) -> dict[str, tp.Tensor]:
    """For the weight of each linear layer in a block, a number for each column, 1 on average."""
    config = checkpoint.config
    shape = (TEXTS, min(TOKENS, config.context))
    draws = tp.random.uniform(tp.random.key(0, device), shape)
    # Tokenizers number their tokens from common to rare, after some 200 single bytes. These follow
    # Zipf's law from there.
    first = max(1, config.vocab_size // 256)
    ids = tp.cast(first * (config.vocab_size / first) ** draws, tp.int64)
    gpt = _Listening(checkpoint, device)
    gpt(tp.minimum(ids, config.vocab_size - 1))
    return gpt.importance
