"""The product by experts, beside the loop over experts that transformers runs."""

from collections.abc import Iterator
from typing import Any

from tensorproof import kernels as tp
from tensorproof.bench.ops.catalog.entry import FLOATS, Dimensions, Entry, Request
from tensorproof.bench.ops.workloads import Operand, Workload

_OF_EXPERTS = Dimensions(
    ("MxExKxN",),
    "M rows of K, each through some of E matrices of KxN",
    ((1, 32, 1024, 512), (256, 32, 1024, 512)),
    ((33, 5, 77, 129),),
    ((4096, 128, 2048, 768),),
)
_CHOICES = 4


def _by_a_loop(torch: Any, x: Any, weights: Any, experts: Any) -> Any:
    y = x.new_empty((*experts.shape, weights.shape[1]))
    for expert in experts.unique().tolist():
        rows, places = torch.where(experts == expert)
        y[rows, places] = torch.nn.functional.linear(x[rows], weights[expert])
    return y


def _expert_matmul(request: Request) -> Workload:
    m, count, k, n = request.shape
    choices = request.count("choices", min(_CHOICES, count))
    in_use = 1 - (1 - 1 / count) ** (m * choices)
    weights = Operand((count, n, k), share_read=in_use)
    return request.workload(
        [Operand((m, k)), weights, Operand((m, choices), "int64", below=count)],
        tp.expert_matmul,
        _by_a_loop,
        flops=2 * m * choices * k * n,
        size=m * choices * n,
    )


def entries() -> Iterator[Entry]:
    peer = "torch.nn.functional.linear in a loop over the experts, having no call for it"
    settings = {"choices": f"the experts that a row takes, {_CHOICES} by default"}
    yield Entry("expert_matmul", peer, _OF_EXPERTS, FLOATS, _expert_matmul, settings)
