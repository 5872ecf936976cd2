"""Recording the ops that depend on the inputs, and walking them backwards."""

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

from tensorproof.kernels.autograd.cotangent import Cotangent
from tensorproof.kernels.autograd.rule import RULES, Forward, Pullback, Pullbacks, no_gradient
from tensorproof.kernels.layers import current_layers, in_layers
from tensorproof.kernels.op import OPS
from tensorproof.kernels.plan import Plan, intercept
from tensorproof.kernels.tensor import Tensor
from tensorproof.kernels.watching import Watcher

is_stopped: ContextVar[bool] = ContextVar("is_stopped", default=False)
"""Inside `stop_gradient`, whose op no tape follows."""


class _Edge(NamedTuple):
    pullback: Pullback
    is_joint: bool
    targets: list[Cotangent | None]


class _Node(NamedTuple):
    output: Cotangent
    layers: tuple[str, ...]
    edges: list[_Edge]


class Tape(Watcher):
    """It holds no tensor but those that the pullbacks need."""

    def __init__(self) -> None:
        self.refusal: TypeError | None = None
        """Set if another thread has used a tensor that needs a gradient."""
        self.is_paused = False
        self._traced: dict[int, tuple[weakref.ref[Tensor], Cotangent]] = {}
        self._nodes: list[_Node] = []

    def trace(self, x: Tensor) -> Cotangent:
        cotangent = Cotangent(x._spec)
        self._traced[id(x)] = weakref.ref(x), cotangent
        return cotangent

    def cotangent_of(self, x: object) -> Cotangent | None:
        """None unless `x` depends on the inputs."""
        entry = self._traced.get(id(x))
        return entry[1] if entry is not None and entry[0]() is x else None

    def refuse_if_traced(self, x: Tensor, user: str, what: str) -> None:
        if not self.is_paused and self.cotangent_of(x):
            raise no_gradient(user, what)

    def on_new_variable(self, contents: Tensor) -> None:
        self.refuse_if_traced(contents, "Variable", "a Variable")

    def on_read(self, tensor: Tensor, user: str) -> None:
        if user != "repr":
            self.refuse_if_traced(tensor, user, "a copy on the host or another device")

    def on_use_elsewhere(self, used: Sequence[object], user: str) -> None:
        if any(map(self.cotangent_of, used)) and user != "repr" and not is_stopped.get():
            self.refusal = no_gradient(user, "another thread")
            raise no_gradient(user, "another thread")

    def __call__(self, plan: Plan, arguments: Sequence[Any], proceed: Callable[[], Any]) -> Any:
        if self.is_paused:
            return proceed()
        targets = {
            position: cotangent
            for position, argument in enumerate(arguments)
            if type(argument) is Tensor and (cotangent := self.cotangent_of(argument))
        }
        if not targets or is_stopped.get():
            return proceed()
        self.is_paused = True
        try:
            output = self._as_one_node(plan, arguments, proceed, targets)
        finally:
            self.is_paused = False
        if output is not None:
            return output
        body = OPS[plan.call.op].body
        if body is None:
            raise no_gradient(plan.call.op, "this op")
        with intercept(self):
            return replace(plan, kernel=None, run=body).execute(arguments, (), None)

    def _as_one_node(
        self,
        plan: Plan,
        arguments: Sequence[Any],
        proceed: Callable[[], Any],
        targets: dict[int, Cotangent],
    ) -> Any:
        """The op's result, or None if no rule takes the call."""
        call = plan.call
        rule = RULES.get(call.op)
        # Integers and bools have no gradient, but a float's bits could be made a float again.
        if call.op != "bitcast" and not any(spec.dtype.is_float for spec in call.outputs):
            return proceed()
        if rule is None:
            return None
        names = OPS[call.op].names
        forward = Forward(call, [names[min(p, len(names) - 1)] for p in targets], proceed)
        pullbacks = rule(forward, *arguments)
        if pullbacks is None:
            return None
        edges = _needed_edges(call.op, pullbacks, targets)
        output = forward.output
        first = output[0] if isinstance(output, tuple) else output
        layers = (*current_layers(), f"gradient of {call.op}")
        self._nodes.append(_Node(self.trace(first), layers, edges))
        return output

    def run_backward(self) -> None:
        """Carry the cotangents given so far to the inputs, and free each residual once used."""
        self._traced.clear()
        while self._nodes:
            node = self._nodes.pop()
            in_layers(node.layers, _pull_back, node)


def _needed_edges(op: str, pullbacks: Pullbacks, targets: dict[int, Cotangent]) -> list[_Edge]:
    names = OPS[op].names
    waiting = dict(targets)
    edges = []
    for key, pullback in pullbacks.items():
        is_joint = isinstance(key, tuple)
        operands = key if is_joint else (key,)
        served = [waiting.pop(names.index(o) if type(o) is str else o, None) for o in operands]
        if any(served):
            edges.append(_Edge(pullback, is_joint, served))
    if waiting:
        raise no_gradient(op, f"`{names[min(waiting)]}`")
    return edges


def _pull_back(node: _Node) -> None:
    g = node.output.take()
    while g is not None and node.edges:
        pullback, is_joint, targets = node.edges.pop()
        shares = pullback(g) if is_joint else (pullback(g),)
        for target, share in zip(targets, shares, strict=True):
            if target is not None and share is not None:
                target.add(share)
