"""The backward ops by name. They are not public, but the matrix judges them like any other."""

from collections.abc import Callable
from typing import Any

from tensorproof.kernels.ops import backward, backward_attention

BACKWARD_OPS: dict[str, Callable[..., Any]] = {
    op.__name__: op
    for op in (
        backward.index_select_backward,
        backward.silu_backward,
        backward.gelu_backward,
        backward.cross_entropy_backward,
        backward.rms_norm_backward,
        backward.layer_norm_backward,
        backward_attention.attention_backward,
    )
}
