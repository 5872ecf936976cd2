"""The backward ops by name. They are not public, but the matrix judges them like any other.

Each takes the gradient of the forward op's result, then that op's arguments. It needs nothing else
from the forward pass, computes in float32 or wider, and rounds once.
"""

from collections.abc import Callable

from tensorproof.kernels.ops import (
    activations,
    attention,
    convolution,
    delta_rule,
    experts,
    indexing,
    norms,
    softmax,
)
from tensorproof.kernels.plan import Outputs

BACKWARD_OPS: dict[str, Callable[..., Outputs]] = {
    op.__name__: op
    for op in (
        indexing.index_select_backward,
        activations.silu_backward,
        activations.gelu_backward,
        softmax.cross_entropy_backward,
        norms.rms_norm_backward,
        norms.layer_norm_backward,
        attention.attention_backward,
        experts.expert_matmul_backward,
        convolution.causal_conv1d_backward,
        delta_rule.gated_delta_rule_backward,
    )
}
