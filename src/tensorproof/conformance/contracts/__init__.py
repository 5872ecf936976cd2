"""Every op's contract: its dtypes, its reference, its bound and its cases.

Nothing here imports the op set or a back end, so a reference cannot share a fault with what it
judges, and narrowing an op cannot shrink the matrix.
"""

from dataclasses import replace

from tensorproof.conformance.contracts import (
    attention,
    backward,
    backward_attention,
    backward_norms,
    casts,
    creation,
    elementwise,
    functions,
    indexing,
    matmul,
    movement,
    norms,
    optimizer,
    order,
    quantized,
    random,
    reductions,
    softmax,
)
from tensorproof.conformance.contracts.common.cases import Contract
from tensorproof.conformance.contracts.gradients import GRADIENTS

_FAMILIES = (
    creation,
    movement,
    indexing,
    casts,
    elementwise,
    functions,
    reductions,
    order,
    matmul,
    quantized,
    softmax,
    norms,
    attention,
    random,
    backward,
    backward_norms,
    backward_attention,
    optimizer,
)

CONTRACTS: dict[str, Contract] = {
    contract.op: replace(contract, gradient=GRADIENTS.get(contract.op))
    for family in _FAMILIES
    for contract in family.CONTRACTS
}
