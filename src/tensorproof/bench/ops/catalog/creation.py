"""Ops that make a tensor from no other: constants, ranges and random draws."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof.bench.ops.catalog.entry import (
    ALL,
    FLOATS,
    INTEGERS,
    NUMERIC,
    OF_RESULT,
    Dimensions,
    Entry,
    Request,
)
from tensorproof.bench.ops.workloads import Array, Operand, Workload, log_softmax
from tensorproof.kernels.dtypes import integer_range, largest_finite

# Each side reads its device from this operand, and the constants their dtype too.
_LIKE = Operand((1,), share_read=0)
_KEY = Operand((2,), "uint32", below=2**32)
_CHOICES = 100

_OF_VECTOR = Dimensions(("N",), "the length of the result", ((2**22,),), ((101,),), ((2**26,),))
# PyTorch's float16 linspace goes wrong once it has more steps than that dtype can count.
_OF_STEPS = replace(_OF_VECTOR, standard=((50000,),))
_OF_EYE = Dimensions(
    ("N", "ROWSxCOLUMNS"), "the shape of the result", ((2048,),), ((33, 129),), ((8192,),)
)
_OF_LOGITS = Dimensions(
    ("CLASSES", "ROWSxCLASSES"), "the logits", ((16, 50257),), ((333, 37),), ((1024, 50257),)
)


def _made(request: Request, *arguments: object) -> Workload:
    """For an op that has the same name and leading arguments in PyTorch."""
    ours, peer = getattr(tp, request.op), attrgetter(request.op)
    return request.workload(
        [_LIKE],
        lambda like: ours(*arguments, dtype=like.dtype, device=like.device),
        lambda torch, like: peer(torch)(*arguments, dtype=like.dtype, device=like.device),
        exact=request.op not in ("arange", "linspace"),
        size=math.prod(request.shape),
    )


def _fill(request: Request) -> tuple[object, ...]:
    value = True if request.dtype is tp.bool else 7
    return (value,) if request.op.startswith("full") else ()


def _constant(request: Request) -> Workload:
    return _made(request, request.shape, *_fill(request))


def _constant_like(request: Request) -> Workload:
    ours, peer, fill = getattr(tp, request.op), attrgetter(request.op), _fill(request)
    return request.workload(
        [Operand(request.shape, share_read=0)],
        lambda x: ours(x, *fill),
        lambda torch, x: peer(torch)(x, *fill),
        exact=True,
    )


def _arange(request: Request) -> Workload:
    (length,), dtype = request.shape, request.dtype
    if length - 1 > (largest_finite(dtype) if dtype.is_float else integer_range(dtype)[-1]):
        raise ValueError(f"{dtype.name} cannot count to {length - 1}")
    return _made(request, length)


def _eye(request: Request) -> Workload:
    rows, columns = request.shape[0], request.shape[-1]
    return replace(_made(request, rows, columns), size=rows * columns)


def _linspace(request: Request) -> Workload:
    return _made(request, 0, 1, *request.shape)


def _spread(draws: Array, choices: float) -> Array:
    """Uniform on [0, 1), if the draws are uniform over the integers below `choices`."""
    result: Array = (draws + np.random.default_rng(0).random(draws.shape)) / choices
    return result


def _normal_quantiles(draws: Array, key: Array) -> Array:
    erf = np.vectorize(math.erf)
    result: Array = (1 + erf(draws.ravel()[:: 1 + draws.size // 2**16] / math.sqrt(2))) / 2
    return result


def _drawn(
    request: Request,
    ours: Callable[..., tp.Tensor],
    peer: Callable[..., object],
    quantiles: Callable[..., Array],
) -> Workload:
    size = math.prod(request.shape)
    return request.workload([_KEY], ours, peer, quantiles=quantiles, size=size)


def _floats(request: Request) -> Workload:
    shape, dtype, spelt = request.shape, request.dtype, attrgetter(request.dtype.name)
    is_normal = request.op == "random.normal"
    ours, name = (tp.random.normal, "randn") if is_normal else (tp.random.uniform, "rand")
    return _drawn(
        request,
        lambda key: ours(key, shape, dtype),
        lambda torch, key: getattr(torch, name)(shape, dtype=spelt(torch), device=key.device),
        _normal_quantiles if is_normal else lambda draws, key: draws,
    )


def _randint(request: Request) -> Workload:
    shape, dtype, spelt = request.shape, request.dtype, attrgetter(request.dtype.name)
    return _drawn(
        request,
        lambda key: tp.random.randint(key, shape, 0, _CHOICES, dtype),
        lambda torch, key: torch.randint(_CHOICES, shape, dtype=spelt(torch), device=key.device),
        lambda draws, key: _spread(draws, _CHOICES),
    )


def _bits(request: Request) -> Workload:
    shape, dtype, width = request.shape, request.dtype, 8 * request.dtype.itemsize
    signed, unsigned, lowest = f"int{width}", dtype.name, -(2 ** (width - 1))

    def peer(torch: Any, key: Any) -> object:
        words = torch.empty(shape, dtype=getattr(torch, signed), device=key.device)
        return words.random_(lowest, None).view(getattr(torch, unsigned))

    return _drawn(
        request,
        lambda key: tp.random.bits(key, shape, dtype),
        peer,
        lambda draws, key: _spread(draws, 2.0**width),
    )


def _bernoulli(request: Request) -> Workload:
    shape = request.shape
    return _drawn(
        request,
        lambda key: tp.random.bernoulli(key, 0.5, shape),
        lambda torch, key: torch.empty(shape, dtype=torch.bool, device=key.device).bernoulli_(0.5),
        lambda draws, key: _spread(draws, 2),
    )


def _class_quantiles(draws: Array, key: Array, logits: Array) -> Array:
    """With the classes in order of their chance, so that a draw that ignores it stands out."""
    chances = np.exp(log_softmax(logits.astype(np.float64)))
    own = np.take_along_axis(chances, draws.astype(int)[..., None], -1)
    below, level = (chances * (chances < own)).sum(-1), (chances * (chances == own)).sum(-1)
    result: Array = np.minimum(below + level * _spread(np.zeros(draws.shape), 1), 1)
    return result


def _categorical(request: Request) -> Workload:
    return request.workload(
        [_KEY, request.x],
        lambda key, logits: tp.random.categorical(key, logits),
        lambda torch, key, logits: torch.multinomial(torch.softmax(logits, -1), 1).squeeze(-1),
        quantiles=_class_quantiles,
    )


def entries() -> Iterator[Entry]:
    for op in ("zeros", "ones", "full"):
        yield Entry(op, f"torch.{op}", OF_RESULT, ALL, _constant)
        yield Entry(f"{op}_like", f"torch.{op}_like", OF_RESULT, ALL, _constant_like)
    counting = (tp.int64, *(dtype for dtype in NUMERIC if dtype is not tp.int64))
    yield Entry("arange", "torch.arange", _OF_VECTOR, counting, _arange)
    yield Entry("linspace", "torch.linspace", _OF_STEPS, FLOATS, _linspace)
    yield Entry("eye", "torch.eye", _OF_EYE, ALL, _eye)

    unsigned = (tp.uint32, tp.uint8, tp.uint16, tp.uint64)
    yield Entry("random.uniform", "torch.rand", OF_RESULT, FLOATS, _floats)
    yield Entry("random.normal", "torch.randn", OF_RESULT, FLOATS, _floats)
    yield Entry("random.randint", "torch.randint", OF_RESULT, INTEGERS, _randint)
    yield Entry("random.bits", "x.random_", OF_RESULT, unsigned, _bits)
    yield Entry("random.bernoulli", "x.bernoulli_", OF_RESULT, (tp.bool,), _bernoulli)
    drawn = "torch.multinomial of torch.softmax"
    yield Entry("random.categorical", drawn, _OF_LOGITS, FLOATS, _categorical)
