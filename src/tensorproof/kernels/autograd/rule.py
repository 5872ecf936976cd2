"""How an op declares its gradient."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tensorproof.kernels import rules
from tensorproof.kernels.dispatch import Call
from tensorproof.kernels.op import OPS, Result, Rule, result
from tensorproof.kernels.plan import Outputs
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor


class Forward:
    """An op that is about to run on operands of which some need a cotangent."""

    __slots__ = ("_needed", "_output", "_run", "call")

    def __init__(self, call: Call, needed: Collection[str], run: Callable[[], Outputs]) -> None:
        self.call = call
        self._needed = needed
        self._run = run
        self._output: Outputs | None = None

    def needs(self, *names: str) -> bool:
        """Whether a gradient must reach any of these operands."""
        return any(name in self._needed for name in names)

    @property
    def output(self) -> Any:
        """The op's result. A rule that computes it another way sets it, and the op is not run."""
        if self._output is None:
            self._output = self._run()
        return self._output

    @output.setter
    def output(self, value: Outputs) -> None:
        self._output = value


class Part(NamedTuple):
    """A cotangent that is zero but for a run of entries along one axis."""

    axis: int
    start: int
    values: Tensor
    stride: int = 1

    @property
    def stop(self) -> int:
        return self.start + self.values.shape[self.axis]


Pullback: TypeAlias = Callable[[Any], Any]
"""From the cotangent of the op's float output to an operand's. None stands for zeros.

An op with several float outputs gets a list of their cotangents.

The result may keep the axes over which the operand was broadcast, and be of any float dtype: the
tape sums and rounds it. Those for a tuple of operands come as a tuple.
"""

Pullbacks: TypeAlias = Mapping[Any, Pullback]
"""By an operand's name or position, or by a tuple of names that are computed together.

Only those that are needed are kept, and with them only the tensors that they close over. So none
may close over `forward`. An operand that is left out has no gradient, and raises if it needs one.
"""

GradientRule: TypeAlias = Callable[..., Pullbacks | None]
"""Takes a Forward and all the op's arguments. None asks for the op's body to be differentiated."""

R = TypeVar("R", bound=GradientRule)

RULES: dict[str, GradientRule] = {}


def gradient_of(*ops: str) -> Callable[[R], R]:
    """Declare the gradient of these ops. A composite without one differentiates its body."""

    def register(rule: R) -> R:
        for op in ops:
            if RULES.setdefault(op, rule) is not rule:
                raise ValueError(f"the gradient of {op} is declared twice")
        return rule

    return register


def unchanged(g: Tensor) -> Tensor:
    return g


def no_gradient(user: str, what: str) -> TypeError:
    return TypeError(
        f"{user}: no gradient passes through {what}; if none should, use tp.stop_gradient"
    )


def check_forward(op: str, gradient: Spec, *arguments: object) -> Result:
    """The verdict of `op` on its own arguments, once `gradient` is seen to match its result."""
    verdict = OPS[op].rule(*arguments)
    rules.require_same_dtype(verdict.outputs[0], gradient)
    rules.require_shape(gradient, verdict.outputs[0].shape, "gradient")
    return verdict


def rule_for_first(op: str) -> Rule:
    """For a backward op that gives the gradient of the first operand of `op` alone."""

    def rule(gradient: Spec, x: Spec, *others: object) -> Result:
        return result(x.like(), **check_forward(op, gradient, x, *others).attributes)

    return rule
