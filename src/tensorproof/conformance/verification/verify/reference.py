"""Calling the reference: plainly, or within what follows its ops."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tensorproof.conformance.verification.verify.calls import (
    Function,
    Outcome,
    after_name,
    gradients_of,
    named_tensors,
    placed_cotangents,
)
from tensorproof.conformance.verification.verify.case import Case
from tensorproof.conformance.verification.verify.layouts import POISON, same_bits
from tensorproof.conformance.verification.verify.modules import attributes_kept, holding, state_of
from tensorproof.conformance.verification.verify.widening import Widening

DrawCotangents = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]


@dataclass
class Reference(Function):
    # What it has changed on any input so far. On this one a write may happen to change no bit.
    _changes: dict[str, None] = field(default_factory=dict, init=False)
    # Only once it is needed, since a mode slows every op and changes the path of some.
    _widening: Callable[[], AbstractContextManager[object]] = nullcontext

    def run_plainly(self, case: Case, draw: DrawCotangents) -> Outcome:
        """In its own dtypes, as its author would."""
        try:
            with self._widening():
                return self._run_plainly(case, draw)
        except NotImplementedError:
            if self._widening is Widening:
                raise
        self._widening = Widening
        return self.run_plainly(case, draw)

    @contextmanager
    def _prepared(self, case: Case) -> Iterator[dict[str, Tensor]]:
        with (
            torch.set_grad_enabled(self._differentiates(case)),
            holding(self.state, case.state) as state,
            attributes_kept(self.function),
        ):
            yield state

    def _run_plainly(self, case: Case, draw: DrawCotangents) -> Outcome:
        with self._prepared(case) as state, _full_float32():
            inputs, handles = self._inputs(case, self.place(case))
            before = state | {name: tensor.detach().clone() for name, tensor in inputs.items()}
            versions = {name: tensor._version for name, tensor in inputs.items()}
            outputs = named_tensors(self._forward(inputs))
            now = state_of(self.function) | inputs
            for name, old in before.items():
                is_written = name in versions and now[name]._version != versions[name]
                if is_written or not same_bits(now[name], old):
                    self._changes[name] = None
            results = outputs | {after_name(name): now[name] for name in self._changes}
            wanting = {
                name: result
                for name, result in results.items()
                if result.requires_grad and name not in map(after_name, self.state)
            }
            cotangents = draw(wanting) if case.cotangents is None else case.cotangents
            placed = placed_cotangents(case, cotangents, results, 0, POISON)
            results |= gradients_of(results, handles, {n: p.tensor for n, p in placed.items()})
            copies = {name: result.detach().clone() for name, result in results.items()}
        return Outcome(copies, list(outputs), cotangents, list(self._changes))

    def run_within(
        self, case: Case, plain: Outcome, context: AbstractContextManager[None]
    ) -> dict[str, Tensor]:
        with self._prepared(case):
            inputs, handles = self._inputs(case, self.place(case))
            placed = placed_cotangents(case, plain.cotangents, plain.results, 0, POISON)
            with self._widening(), context:
                results = named_tensors(self._forward(inputs))
                now = state_of(self.function) | inputs
                results |= {after_name(name): now[name] for name in plain.changed}
                results |= gradients_of(results, handles, {n: p.tensor for n, p in placed.items()})
                # A result may be a view of a parameter, which is about to be set back.
                stored = {id(tensor.untyped_storage()) for tensor in self.state.values()}
                return {
                    name: result.clone() if id(result.untyped_storage()) in stored else result
                    for name, result in results.items()
                }


@contextmanager
def _full_float32() -> Iterator[None]:
    """A reference's own errors excuse a kernel's, so a global switch to TF32 must not reach it."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        for ops in (
            backends.cuda.matmul,
            *(getattr(backends.cudnn, name) for name in ("conv", "rnn")),
            *(getattr(backends.mkldnn, name) for name in ("matmul", "conv", "rnn")),
        ):
            if ops.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, ops, "fp32_precision", ops.fp32_precision)
                ops.fp32_precision = "ieee"
        yield
