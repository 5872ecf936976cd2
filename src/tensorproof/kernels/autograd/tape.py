"""Recording the ops that depend on the inputs, and walking them backwards."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

from tensorproof.kernels.autograd.cotangent import Cotangent
from tensorproof.kernels.autograd.rule import RULES, Forward, Pullback, Pullbacks, no_gradient
from tensorproof.kernels.layers import GRADIENT_OF, current_layers, in_layers
from tensorproof.kernels.op import OPS
from tensorproof.kernels.plan import Outputs, Plan, intercept
from tensorproof.kernels.tensor import Tensor
from tensorproof.kernels.watching import Watcher, watchers_here

is_stopped: ContextVar[bool] = ContextVar("is_stopped", default=False)
"""Inside `stop_gradient`, whose op no tape follows."""


class _Edge(NamedTuple):
    pullback: Pullback
    is_joint: bool
    targets: list[Cotangent | None]


class _Node(NamedTuple):
    outputs: Cotangent | list[Cotangent]
    """For a list the pullbacks get a list, with None for an output that nothing has used."""
    layers: tuple[str, ...]
    edges: list[_Edge]


class Deferral(Cotangent):
    """Marks what a checkpointed function computes, of which the tape keeps nothing."""

    __slots__ = ("inputs",)

    def __init__(self) -> None:
        self.inputs: dict[int, Tensor] = {}
        """The traced tensors that it has used, whether they were passed to it or not."""


class Tape(Watcher):
    """It holds no tensor but those that the pullbacks need."""

    def __init__(self) -> None:
        self.refusal: TypeError | None = None
        """Set if another thread has used a tensor that needs a gradient."""
        self.is_paused = False
        self.deferral: Deferral | None = None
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

    def __call__(
        self, plan: Plan, arguments: Sequence[Any], proceed: Callable[[], Outputs]
    ) -> Outputs:
        if self.is_paused:
            return proceed()
        targets = {
            position: cotangent
            for position, argument in enumerate(arguments)
            if type(argument) is Tensor and (cotangent := self.cotangent_of(argument))
        }
        if not targets or is_stopped.get():
            return proceed()
        is_deferred = self._defers(map(arguments.__getitem__, targets))
        self.is_paused = True
        try:
            if is_deferred:
                made = proceed()
                self._mark(made if isinstance(made, tuple) else (made,))
                return made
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

    def _defers(self, used: Iterable[Tensor]) -> bool:
        """Whether a use of these traced tensors is only to be noted, for a recomputation."""
        for x in used:
            cotangent = self.cotangent_of(x)
            if type(cotangent) is not Deferral:
                if self.deferral is not None:
                    self.deferral.inputs[id(x)] = x
            elif cotangent is not self.deferral:
                raise no_gradient("checkpoint", "a tensor that its function does not return")
        return self.deferral is not None

    def _mark(self, results: Iterable[Tensor]) -> None:
        assert self.deferral is not None
        for x in results:
            if x.dtype.is_float:
                self._traced[id(x)] = weakref.ref(x), self.deferral

    def follow(
        self,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        pullback: Callable[[list[Tensor | None]], Sequence[Tensor | None]],
    ) -> None:
        """Take a whole function as one node. Its `outputs` are floats that nothing has used yet."""
        if not (traced := [x for x in inputs if self.cotangent_of(x)]):
            return
        if self._defers(traced):
            return self._mark(outputs)
        edge = _Edge(pullback, True, [self.cotangent_of(x) for x in inputs])
        layers = (*current_layers(), GRADIENT_OF + name)
        self._nodes.append(_Node([self.trace(y) for y in outputs], layers, [edge]))

    def _as_one_node(
        self,
        plan: Plan,
        arguments: Sequence[object],
        proceed: Callable[[], Outputs],
        targets: dict[int, Cotangent],
    ) -> Outputs | None:
        """The op's result, or None if no rule takes the call."""
        call = plan.call
        rule = RULES.get(call.op)
        # Integers and bools have no gradient, but a float's bits could be made a float again.
        may_be_float = plan.output.dtype.is_float or call.op == "bitcast"
        if not may_be_float and not any(spec.dtype.is_float for spec in call.outputs):
            return proceed()
        if rule is None:
            return None
        names = OPS[call.op].names
        forward = Forward(call, [names[min(p, len(names) - 1)] for p in targets], proceed)
        pullbacks = rule(forward, *arguments)
        if pullbacks is None:
            return None
        edges = _needed_edges(call.op, pullbacks, targets)
        output: Outputs = forward.output
        made = output if isinstance(output, tuple) else (output,)
        floats = [self.trace(y) for y in made if y._spec.dtype.is_float]
        layers = (*current_layers(), GRADIENT_OF + call.op)
        self._nodes.append(_Node(floats if len(floats) > 1 else floats[0], layers, edges))
        return output

    def seed_of(self, output: Tensor) -> Cotangent | None:
        """Where the cotangent of a function's result enters."""
        self._defers([output])
        return self.cotangent_of(output)

    def run_backward(self, keep: bool = False) -> None:
        """Carry the cotangents given so far to the inputs.

        Each residual is freed once it is used, unless `keep` asks to be able to do this again.
        """
        self._traced.clear()
        nodes = [n._replace(edges=n.edges.copy()) for n in self._nodes] if keep else self._nodes
        while nodes:
            node = nodes.pop()
            in_layers(node.layers, _pull_back, node)


def following_tapes() -> list[Tape]:
    """Those that would record an op here."""
    tapes = [] if is_stopped.get() else watchers_here()
    return [tape for tape in tapes if type(tape) is Tape and not tape.is_paused]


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
    g: Tensor | list[Tensor | None] | None
    if isinstance(node.outputs, list):
        taken = [output.take() for output in node.outputs]
        g = taken if any(share is not None for share in taken) else None
    else:
        g = node.outputs.take()
    while g is not None and node.edges:
        pullback, is_joint, targets = node.edges.pop()
        shares = pullback(g) if is_joint else (pullback(g),)
        for target, share in zip(targets, shares, strict=True):
            if target is not None and share is not None:
                target.add(share)
