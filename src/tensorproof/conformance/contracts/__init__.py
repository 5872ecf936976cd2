"""Every op's contract: its dtypes, reference, bound, cases, gradient and fuzzing.

Nothing here imports the op set or a back end, so a reference cannot share a fault with what it
judges, and narrowing an op cannot shrink the matrix.
"""

from tensorproof.conformance.contracts import (
    activations,
    attention,
    blocks,
    casts,
    convolution,
    creation,
    cross_entropy,
    delta_rule,
    einsum,
    elementwise,
    experts,
    functions,
    indexing,
    logic,
    manipulation,
    matmul,
    movement,
    norms,
    optimizer,
    order,
    quantized,
    random,
    reductions,
    rope,
    softmax,
)
from tensorproof.conformance.contracts.common.contract import Contract

_FAMILIES = (
    creation,
    movement,
    manipulation,
    indexing,
    casts,
    elementwise,
    logic,
    functions,
    activations,
    reductions,
    order,
    matmul,
    einsum,
    quantized,
    blocks,
    experts,
    softmax,
    cross_entropy,
    norms,
    rope,
    attention,
    convolution,
    delta_rule,
    random,
    optimizer,
)

CONTRACTS: dict[str, Contract] = {
    contract.op: contract for family in _FAMILIES for contract in family.CONTRACTS
}
