"""Which kernels a call would run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ParamSpec

from tensorproof.kernels.plan import Outputs, Plan, intercept
from tensorproof.kernels.tensor import Tensor

P = ParamSpec("P")


@dataclass
class _Node:
    plan: Plan
    inner: list["_Node"] = field(default_factory=list)

    @property
    def runs_on(self) -> str:
        if self.plan.kernel:
            return self.plan.kernel.runs_on
        return next((node.runs_on for node in self.inner if node.runs_on), "")

    @property
    def name(self) -> str:
        name = self.plan.kernel.name if self.plan.kernel else "decomposed"
        return f"{name} on {self.runs_on}" if self.runs_on else name

    def lines(self, depth: int) -> list[str]:
        call, kernel = self.plan.call, self.plan.kernel
        operands = ", ".join(f"{s}" + ("" if s.is_dense else " strided") for s in call.operands)
        outputs = ", ".join(map(str, call.outputs))
        indent = "  " * depth
        remarks = [f"declined: {reason}" for reason in self.plan.declined]
        remarks += kernel.notes if kernel else ()
        return [
            f"{indent}{call.op}({operands}) -> {outputs}: {self.name}",
            *(f"{indent}  ({remark})" for remark in remarks),
            *(line for node in self.inner for line in node.lines(depth + 1)),
        ]


class Explanation:
    """What `explain` found. Print it for every op, kernel, copy and decomposition."""

    def __init__(self, _nodes: list[_Node]) -> None:
        self._nodes = _nodes

    @property
    def kernel(self) -> str:
        """In short: the kernels' names, with "decomposed" for a composite that runs its body."""
        return " + ".join(dict.fromkeys(node.name for node in self._nodes))

    def __repr__(self) -> str:
        return "\n".join(line for node in self._nodes for line in node.lines(0))


def explain(op: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> Explanation:
    """Plan `op(*args, **kwargs)` without running it. `op` may be any function made of ops."""
    levels: list[list[_Node]] = [[]]

    def record(plan: Plan, arguments: Sequence[object], proceed: Callable[[], Outputs]) -> Outputs:
        node = _Node(plan)
        levels[-1].append(node)
        if plan.kernel is None:
            levels.append(node.inner)
            try:
                return proceed()
            finally:
                levels.pop()
        outputs = tuple(Tensor(spec, None) for spec in plan.call.outputs)
        return outputs if len(outputs) > 1 else outputs[0]

    with intercept(record):
        op(*args, **kwargs)
    return Explanation(levels[0])
