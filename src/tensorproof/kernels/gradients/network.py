"""Gradients of the ops that have fused backward ops."""

from tensorproof.kernels.gradients.cotangent import zeros_view
from tensorproof.kernels.gradients.rule import Pullbacks, Step, gradient_of
from tensorproof.kernels.ops.indexing import index_add
from tensorproof.kernels.tensor import Tensor


@gradient_of("index_select")
def _index_select(step: Step, x: Tensor, index: Tensor, axis: int) -> Pullbacks:
    spec = x._spec
    return {"x": lambda g: index_add(zeros_view(spec, spec.shape), index, g, axis)}
