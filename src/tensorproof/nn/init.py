"""First values for parameters, and the seed that they and dropout are drawn from."""

import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import count

from tensorproof import kernels as tp
from tensorproof.kernels import rules
from tensorproof.kernels.dtypes import DTypeLike, accumulator
from tensorproof.kernels.parameter import Parameter
from tensorproof.kernels.rules import ShapeLike
from tensorproof.kernels.scopes import Scope
from tensorproof.nn.state import fill

__all__ = ["constant_", "normal_", "ones_", "uniform_", "zeros_"]

# Sets the keys of one seed far from those of the next: 2**64 over the golden ratio.
_SEED_STEP = 0x9E3779B97F4A7C15


def _seeds_from(seed: int) -> Iterator[int]:
    with rules.errors_of("seed"):
        if not 0 <= (seed := rules.as_integer(seed, "seed")) < 2**64:
            raise ValueError(f"`seed` must be in [0, 2**64), got {seed}")
    # Not from `seed` itself, whose key a user is likely to draw data with.
    return count(seed + _SEED_STEP, _SEED_STEP)


_shared = [_seeds_from(int.from_bytes(os.urandom(8)))]
_own: ContextVar[Iterator[int] | None] = ContextVar("seeds", default=None)
_is_skipped: ContextVar[bool] = ContextVar("without_weights", default=False)


def seed(seed: int) -> None:
    """Make the modules that are built from now on repeat, on any device: weights and dropout."""
    _shared[0] = _seeds_from(seed)


def seeded(seed: int) -> Scope:
    """As `seed`, but only inside and for this thread, so that a user's own draws stay the same."""
    return Scope(_own, lambda _: _seeds_from(seed))


def seed_mark() -> Callable[[], None]:
    """A function after which the same seeds come again as from now on."""
    first = next(_shared[0])

    def go_back() -> None:
        _shared[0] = count(first, _SEED_STEP)

    go_back()
    return go_back


def next_seed() -> int:
    return next(_own.get() or _shared[0]) % 2**64


def without_weights() -> Scope:
    """Layers that are built inside take no memory or time until `load_state_dict` fills them."""
    return Scope(_is_skipped, lambda _: True)


def new_parameter(
    shape: ShapeLike,
    dtype: DTypeLike | None,
    device: str | None,
    initialize: Callable[[Parameter], object],
) -> Parameter:
    parameter = Parameter.empty(shape, dtype, device)
    if not parameter.dtype.is_float:
        raise TypeError(f"a layer's dtype must be a float dtype, not {parameter.dtype}")
    initialize(parameter)
    return parameter


def _fill(user: str, parameter: Parameter, make: Callable[[], tp.Tensor]) -> Parameter:
    if not isinstance(parameter, Parameter):
        raise TypeError(f"{user}: needs a Parameter, got {type(parameter).__name__}")
    if not (_is_skipped.get() and parameter._is_empty):
        fill(parameter, tp.cast(make(), parameter.dtype))
    return parameter


def _drawn(draw: Callable[..., tp.Tensor], parameter: Parameter) -> tp.Tensor:
    """Always in float32, so that a seed gives the same weights in every dtype."""
    values = draw(tp.random.key(next_seed(), parameter.device), parameter.shape)
    return tp.cast(values, accumulator(parameter.dtype))


def normal_(parameter: Parameter, mean: float = 0.0, std: float = 1.0) -> Parameter:
    return _fill("normal_", parameter, lambda: _drawn(tp.random.normal, parameter) * std + mean)


def uniform_(parameter: Parameter, a: float = 0.0, b: float = 1.0) -> Parameter:
    return _fill("uniform_", parameter, lambda: _drawn(tp.random.uniform, parameter) * (b - a) + a)


def constant_(parameter: Parameter, val: float) -> Parameter:
    def filled() -> tp.Tensor:
        return tp.full(parameter.shape, val, parameter.dtype, parameter.device)

    return _fill("constant_", parameter, filled)


def zeros_(parameter: Parameter) -> Parameter:
    return constant_(parameter, 0)


def ones_(parameter: Parameter) -> Parameter:
    return constant_(parameter, 1)
