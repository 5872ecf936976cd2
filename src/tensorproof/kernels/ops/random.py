"""Counter-based random numbers: one key gives the same bits on every device."""

import math

import numpy as np

from tensorproof.kernels import dtypes, interchange, rules
from tensorproof.kernels.checking.scope import unchecked
from tensorproof.kernels.constants import as_scalar
from tensorproof.kernels.declare import composite
from tensorproof.kernels.dtypes import DType, DTypeLike
from tensorproof.kernels.op import Result, Rule, result
from tensorproof.kernels.ops import reductions
from tensorproof.kernels.ops.casting import cast, widen
from tensorproof.kernels.ops.creation import iota
from tensorproof.kernels.ops.elementwise import cos, isfinite, log, sqrt, where
from tensorproof.kernels.ops.layout import concat, reshape
from tensorproof.kernels.rules import ShapeLike
from tensorproof.kernels.spec import Shape, Spec
from tensorproof.kernels.tensor import Operand, Tensor

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_HALF_WORD = 0xFFFFFFFF
_SIGNIFICAND_BITS = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 24, dtypes.float64: 53}


def key(seed: int, device: str | None = None) -> Tensor:
    """The key for a seed in `[0, 2**64)`: two uint32 words, the high one first."""
    with rules.errors_of("key"):
        seed = rules.as_integer(seed, "seed")
        if seed not in dtypes.integer_range(dtypes.uint64):
            raise ValueError(f"`seed` must be in [0, 2**64), got {seed}")
    return interchange.asarray(np.array(divmod(seed, 1 << 32), np.uint32), device=device)


def _require_key(key: Spec) -> None:
    if key.dtype is not dtypes.uint32 or key.shape != (2,):
        kind = ValueError if key.dtype is dtypes.uint32 else TypeError
        raise kind(f"a key is uint32[2], got {key}; make one with tp.random.key")


def _threefry(key: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Both words of Threefry-2x32 with 20 rounds (Salmon et al., 2011) for counters from 0."""
    counters = iota(count, key.device)
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY)
    a = cast(counters >> 32, dtypes.uint32) + schedule[0]
    b = cast(counters, dtypes.uint32) + schedule[1]
    for injection in range(1, 6):
        for rotation in _ROTATIONS[(injection - 1) % 2]:
            a = a + b
            b = (b << rotation | b >> 32 - rotation) ^ a
        a = a + schedule[injection % 3]
        b = b + (schedule[(injection + 1) % 3] + injection)
    return a, b


def _split_rule(key: Spec, n: int) -> Result:
    _require_key(key)
    return result(key.like(rules.as_shape((rules.as_integer(n, "n"), 2))))


@composite(_split_rule)
def split(key: Tensor, n: int = 2) -> Tensor:
    """`n` new keys, one a row. Draw from these afterwards, and no more from `key`."""
    return concat([word[:, None] for word in _threefry(key, int(n))], axis=1)


def _draw_rule(allowed: tuple[DType, ...]) -> Rule:
    def rule(key: Spec, shape: Shape, dtype: DType) -> Result:
        _require_key(key)
        return result(key.like(shape, rules.choose_dtype(dtype, dtype, allowed)))

    return rule


@composite(_draw_rule(dtypes.UNSIGNED), keyed_by="result")
def _bits(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    a, b = _threefry(key, math.prod(shape))
    words = cast(a, dtype) << 32 | cast(b, dtype) if dtype is dtypes.uint64 else cast(a ^ b, dtype)
    return reshape(words, shape)


@composite(_draw_rule(dtypes.FLOATS), keyed_by="result")
def _uniform(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    word = dtypes.uint64 if dtype is dtypes.float64 else dtypes.uint32
    precision = _SIGNIFICAND_BITS[dtype]
    whole = _bits(key, shape, word) >> 8 * word.itemsize - precision
    return cast(cast(whole, dtypes.accumulator(dtype)) * 2.0**-precision, dtype)


@composite(_draw_rule(dtypes.FLOATS), keyed_by="result")
def _normal(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    pairs = _uniform(key, (math.prod(shape), 2), dtypes.accumulator(dtype))
    radius = sqrt(log(1 - pairs[:, 0]) * -2)
    return reshape(cast(radius * cos(pairs[:, 1] * math.tau), dtype), shape)


def _draw_arguments(
    op: str, key: Tensor, shape: ShapeLike, dtype: DTypeLike | None, device: str | None
) -> tuple[Tensor, Shape, DType]:
    with rules.errors_of(op):
        rules.spec_of(key, "key")
        chosen = rules.choose_dtype(dtype, dtypes.uint32 if op == "bits" else dtypes.float32)
        return key if device is None else key.to(device), rules.as_shape(shape), chosen


def bits(
    key: Tensor, shape: ShapeLike, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Uniform random bits of an unsigned dtype, uint32 by default, on the key's device."""
    return _bits(*_draw_arguments("bits", key, shape, dtype, device))


def uniform(
    key: Tensor, shape: ShapeLike, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Floats spread evenly over `[0, 1)`, float32 by default, on the key's device."""
    return _uniform(*_draw_arguments("uniform", key, shape, dtype, device))


def normal(
    key: Tensor, shape: ShapeLike, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Floats of mean 0 and variance 1, float32 by default, on the key's device."""
    return _normal(*_draw_arguments("normal", key, shape, dtype, device))


def _high_word(a: Tensor, b: int) -> Tensor:
    """The upper half of the 128-bit product of two uint64, from the products of their halves."""
    (a1, a0), (b1, b0) = (a >> 32, a & _HALF_WORD), divmod(b, 1 << 32)
    first = a1 * b0 + (a0 * b0 >> 32)
    second = a0 * b1 + (first & _HALF_WORD)
    return a1 * b1 + (first >> 32) + (second >> 32)


def _randint_rule(key: Spec, shape: Shape, dtype: DType, low: int, high: int) -> Result:
    verdict = _draw_rule(dtypes.INTEGERS)(key, shape, dtype)
    if low >= high:
        raise ValueError(f"`low` must be less than `high`, got {low} and {high}")
    if any(end not in dtypes.integer_range(dtype) for end in (low, high - 1)):
        raise TypeError(f"[{low}, {high}) does not fit {dtype}")
    return result(*verdict.outputs, low=low, high=high)


@composite(_randint_rule, keyed_by="result")
def _randint(key: Tensor, shape: Shape, dtype: DType, low: int, high: int) -> Tensor:
    words = _bits(key, (math.prod(shape), 2), dtypes.uint64)
    offsets, span = words[:, 0], high - low
    if span < 1 << 64:
        # The whole part of `span` times a fraction of 128 bits. Drawing again for the few
        # fractions that are left over would need the host, and they are under 2^-64 of all.
        middle = offsets * span
        carry = middle + _high_word(words[:, 1], span) < middle
        offsets = _high_word(offsets, span) + cast(carry, dtypes.uint64)
    return reshape(cast(offsets + low % (1 << 64), dtype), shape)


def randint(
    key: Tensor,
    shape: ShapeLike,
    low: int,
    high: int,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """Integers spread evenly over `[low, high)`, int64 by default, on the key's device."""
    with rules.errors_of("randint"):
        ends = rules.as_integer(low, "low"), rules.as_integer(high, "high")
    chosen = dtypes.int64 if dtype is None else dtype
    return _randint(*_draw_arguments("randint", key, shape, chosen, device), *ends)


def bernoulli(
    key: Tensor, p: Operand = 0.5, shape: ShapeLike | None = None, device: str | None = None
) -> Tensor:
    """Bools that are True with the probability `p`, on the key's device.

    `p` is a number, or a float tensor that broadcasts to `shape` and by default gives it.
    """
    with rules.errors_of("bernoulli"):
        _require_key(rules.spec_of(key, "key"))
        key = key if device is None else key.to(device)
        number = as_scalar(p)
        if number is None:
            spec = rules.spec_of(p, "p")
            rules.require_same_device(rules.spec_of(key), spec)
            rules.require_dtype(spec, dtypes.FLOATS, "p")
            sizes = spec.shape if shape is None else rules.as_shape(shape)
            rules.require_broadcasts_to(spec, sizes, "p")
        elif 0 <= number <= 1:
            sizes = () if shape is None else rules.as_shape(shape)
        else:
            raise ValueError(f"`p` must be in [0, 1], got {p}")
    # A float32 uniform would make every probability a multiple of 2^-24.
    draws = _bits(key, sizes, dtypes.uint64) >> 1
    if number is not None:
        return draws < int(number * 2**63)
    with unchecked():
        return draws < cast(cast(p, dtypes.accumulator(spec.dtype)) * 2.0**63, dtypes.uint64)  # type: ignore[arg-type]


def _categorical_rule(key: Spec, logits: Spec) -> Result:
    _require_key(key)
    rules.require_dtype(logits, dtypes.FLOATS, "logits")
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"`logits` needs a last axis of one outcome or more, got {logits}")
    return result(logits.like(logits.shape[:-1], dtypes.int64))


@composite(_categorical_rule, keyed_by="logits")
def categorical(key: Tensor, logits: Tensor) -> Tensor:
    """One int64 draw from `softmax(logits)` for each row of the last axis.

    An outcome at -inf is never drawn. A row that is no distribution (all -inf, or with a NaN or
    +inf) gives -1, which every indexing op refuses.
    """
    wide = widen(logits)
    # Strictly inside (0, 1), so the Gumbel noise is finite and cannot lift a -inf.
    inside = (cast(_bits(key, wide.shape, dtypes.uint32) >> 9, wide.dtype) + 0.5) * 2.0**-23
    peak = reductions.max(wide, -1)
    drawn = reductions.argmax(wide - peak[..., None] - log(-log(inside)), -1)
    return where(isfinite(peak), drawn, -1)
