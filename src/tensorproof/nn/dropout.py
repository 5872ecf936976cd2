"""Dropout, whose key is a variable: each replay of a captured step draws a new mask."""

from copy import deepcopy
from functools import partial
from typing import Self

from tensorproof import kernels as tp
from tensorproof.kernels import rules
from tensorproof.kernels.dtypes import FLOATS, accumulator
from tensorproof.kernels.watching import unwatched
from tensorproof.nn import arguments, init
from tensorproof.nn.linear import as_dtype_of
from tensorproof.nn.module import Module


class Dropout(Module):
    """In training it zeroes each element with the probability `p`, and scales up the others."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = arguments.number("Dropout", "p", p, most=1)
        self._reseed(None)

    def _reseed(self, device: str | None) -> None:
        self._seed = init.next_seed()
        self._key = tp.Variable(tp.random.key(self._seed, device)) if self.p else None

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """With a key of its own, or layers that are copies of one would all draw the same mask."""
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(deepcopy(vars(self), memo))
        twin._reseed(None if self._key is None else self._key.device)
        return twin

    def forward(self, x: tp.Tensor) -> tp.Tensor:
        if not (self.training and self.p):
            return x
        p = arguments.number("Dropout", "p", self.p, most=1)
        with rules.errors_of("Dropout"):
            rules.require_dtype(rules.spec_of(x), FLOATS, "x")
        key = self._key_on(x.device)
        following, own = tp.random.split(key)
        key.assign(following)
        # By the bits themselves, which are finer than a uniform float and need no conversion.
        is_kept = tp.random.bits(own, x.shape) >= min(round(p * 2**32), 2**32 - 1)
        scaled = as_dtype_of(x, accumulator(x.dtype)) * (1 / (1 - p) if p < 1 else 0)
        return tp.where(is_kept, as_dtype_of(scaled, x.dtype), 0)

    def _key_on(self, device: str) -> tp.Variable:
        if self._key is None or self._key.device != device:
            self._key = unwatched(partial(self._new_key, device))
        return self._key

    def _new_key(self, device: str) -> tp.Variable:
        key = tp.random.key(self._seed, device) if self._key is None else self._key.to(device)
        return tp.Variable(key)

    def extra_repr(self) -> str:
        return f"p={self.p}"


def rekey(module: Module, key: tp.Tensor) -> None:
    """Give each dropout a part of `key`, so that a resumed run draws what it would have."""
    layers = [layer for layer in module.modules() if isinstance(layer, Dropout) and layer.p]
    for layer, part in zip(layers, tp.random.split(key, len(layers)), strict=True):
        layer._key_on(key.device).assign(part)
