"""The native kernels against the plain back end, on shapes and strides that nobody chose.

The matrix proves the values. This looks for the size or stride at which a tile, a tail or a split
between threads goes wrong. Small whole numbers keep every sum exact.
"""

from functools import partial

import numpy as np
import pytest

import tensorproof as tp
from tensorproof.kernels import dtypes
from tensorproof.kernels.devices import backend_for, working_devices

NATIVE = [device for device in working_devices() if device.startswith("cpu")]


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, most):
        return int(np.exp(self.rng.uniform(0, np.log(most + 1))))

    def shape(self, elements=200_000):
        sizes = []
        for _ in range(self.rng.integers(1, 5)):
            sizes.append(self.size(elements // int(np.prod(sizes))))
        return tuple(int(n) for n in self.rng.permutation(sizes))

    def axis(self, shape):
        return int(self.rng.integers(len(shape)))

    def array(self, shape, dtype, low=-3, high=4):
        """Whole numbers, dense or in a layout that is permuted, stepped, offset and broadcast."""
        if self.rng.random() < 0.4 or not shape:
            return np.asarray(self.rng.integers(low, high, shape).astype(dtype.numpy))
        order = self.one_of(np.arange(len(shape)), self.rng.permutation(len(shape)))
        steps = [self.one_of(1, 1, 1, 1, 2, -1) for _ in shape]
        sizes = [self.one_of(*[shape[axis]] * 9, 1) for axis in order]
        padded = [n * abs(step) + self.one_of(0, 1) for n, step in zip(sizes, steps, strict=True)]
        base = self.rng.integers(low, high, padded).astype(dtype.numpy)
        view = base[tuple(slice(None, None, step) for step in steps)]
        view = view[tuple(slice(-n, None) for n in sizes)]
        return np.broadcast_to(view.transpose(np.argsort(order)), shape)

    def indices(self, shape, below):
        fitting = [d for d in dtypes.INTEGERS if below in dtypes.integer_range(d)]
        return self.array(shape, self.one_of(*fitting), 0, below)


def movement(draw):
    shape, dtype = draw.shape(), draw.one_of(*dtypes.ALL)
    x, axis, target = draw.array(shape, dtype), draw.axis(shape), draw.one_of(*dtypes.ALL)
    length = draw.size(shape[axis])
    part = draw.array((*shape[:axis], length, *shape[axis + 1 :]), dtype)
    at = int(draw.rng.integers(shape[axis] - length + 1))
    return draw.one_of(
        (tp.contiguous, x),
        (tp.cast, x, target),
        (lambda a, b: tp.concat([a, b, a], axis), x, part),
        (tp.slice_update, x, part, at, axis),
    )


def elementwise(draw):
    shape, dtype = draw.shape(), draw.one_of(*dtypes.NUMERIC)
    a, b = (draw.array(shape[draw.one_of(0, 0, draw.axis(shape)) :], dtype) for _ in range(2))
    condition = draw.array(shape, tp.bool, 0, 2)
    return draw.one_of((tp.subtract, a, b), (tp.less, a, b), (tp.where, condition, a, b))


def indexing(draw):
    shape, dtype = draw.shape(50_000), draw.one_of(*dtypes.NUMERIC)
    x, axis = draw.array(shape, dtype), draw.axis(shape)
    count = draw.size(3 * shape[axis])
    selected = (*shape[:axis], count, *shape[axis + 1 :])
    index = draw.indices((count,), shape[axis])
    return draw.one_of(
        (tp.index_select, x, index, axis),
        (tp.take_along_axis, x, draw.indices(selected, shape[axis]), axis),
        (tp.index_add, x, index, draw.array(selected, dtype), axis),
    )


def reductions(draw):
    shape = draw.shape(600_000)
    x = draw.array(shape, draw.one_of(*dtypes.ALL, *dtypes.FLOATS), -20, 21)
    axes = tuple({draw.axis(shape) for _ in range(draw.one_of(1, 1, 2, 4))})
    op = draw.one_of(tp.sum, tp.sum, tp.max, tp.min, tp.argmax, tp.argmin, tp.cumsum)
    return op, x, axes[0] if op is tp.cumsum else axes


def order(draw):
    shape = draw.shape(60_000)
    x, axis = draw.array(shape, draw.one_of(*dtypes.ALL), -300, 300), draw.axis(shape)
    return draw.one_of(
        (tp.argsort, x, axis, draw.one_of(False, True)),
        (lambda x, k: tp.topk(x, k, axis)[1], x, draw.size(shape[axis])),
    )


def matmul(draw):
    m, k, n = (int(size) for size in draw.rng.permutation([draw.size(s) for s in (90, 700, 2500)]))
    batch = draw.one_of((), (), (draw.size(4),), (2, 3)) if m * k * n < 2_000_000 else ()
    left, right, out = (draw.one_of(*dtypes.FLOATS, tp.float32) for _ in range(3))
    if m * k * n < 2_000_000 and draw.rng.random() < 0.2:
        left = right = draw.one_of(*dtypes.INTEGERS)
        out = None
    a, b = draw.array((*batch, m, k), left), draw.array((*draw.one_of(batch, ()), k, n), right)
    return tp.matmul, a, b, out


def rows(draw):
    shape, dtype = draw.shape(), draw.one_of(*dtypes.FLOATS)
    x, axis = draw.array(shape, dtype), draw.axis(shape)
    weight, bias = (draw.array(shape[-1:], draw.one_of(*dtypes.FLOATS)) for _ in range(2))
    angles = draw.array(
        (*shape[-2:-1], int(draw.rng.integers(shape[-1] // 2 + 1))), draw.one_of(*dtypes.FLOATS)
    )
    return draw.one_of(
        (draw.one_of(tp.softmax, tp.log_softmax, tp.logsumexp, tp.mean, tp.var), x, axis),
        (draw.one_of(tp.softmax, tp.log_softmax), x, axis),
        (tp.layer_norm, x, weight, bias),
        (tp.rms_norm, x, weight),
        (partial(tp.rope, interleaved=draw.one_of(False, True)), x, angles, angles[..., ::-1]),
        (
            partial(tp.cross_entropy, reduction=draw.one_of("none", "mean")),
            x,
            draw.indices(shape[:-1], shape[-1]),
            0,
        ),
    )


def attention(draw):
    batch, key_heads, group = draw.size(2), draw.size(2), draw.size(5)
    queries, keys, width, value_width = (
        draw.size(200),
        draw.size(1200),
        draw.size(130),
        draw.size(130),
    )
    dtype, heads = draw.one_of(*dtypes.FLOATS), key_heads * group
    q = draw.array((batch, heads, queries, width), dtype, -1, 2)
    k, v = (draw.array((batch, key_heads, keys, n), dtype) for n in (width, value_width))
    mask_shape = draw.one_of((batch, heads, queries, keys), (queries, keys), (batch, 1, 1, keys))
    mask = draw.one_of(
        None, None, draw.array(mask_shape, draw.one_of(tp.bool, *dtypes.FLOATS), 0, 3)
    )
    lengths = draw.one_of(None, draw.indices((batch,), keys + 1))
    return tp.attention, q, k, v, draw.one_of(False, True), mask, 0.125, lengths


def computed(device, op, *arguments):
    def place(value):
        is_array = isinstance(value, np.ndarray)
        return tp.asarray(value, device=device, copy=False) if is_array else value

    with backend_for(device).guarded():
        return op(*map(place, arguments)).numpy()


@pytest.mark.parametrize(
    "seeds",
    [range(60), pytest.param(range(60, 2000), marks=pytest.mark.slow)],
    ids=["few", "many"],
)
@pytest.mark.parametrize(
    "family", [movement, elementwise, indexing, reductions, order, matmul, rows, attention]
)
def test_native_kernels_agree_with_numpy_and_give_the_same_bits_on_any_threads(
    family, seeds, threads
):
    for seed in seeds:
        draw = Draw(seed)
        call = family(draw)
        wanted = computed("numpy", *call)
        rounding = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 3e-5, "float64": 1e-12}
        slack = rounding[wanted.dtype.name] if family in (rows, attention) else 0
        for device in NATIVE:
            threads(1)
            alone = computed(device, *call)
            threads(draw.one_of(2, 3, 7))
            shared = computed(device, *call)

            where = f"seed {seed} on {device}"
            assert alone.tobytes() == shared.tobytes(), where
            assert (alone.shape, alone.dtype) == (wanted.shape, wanted.dtype), where
            if slack:
                np.testing.assert_allclose(
                    alone.astype(float), wanted.astype(float), slack, slack, err_msg=where
                )
            else:
                assert np.array_equal(alone, wanted), where
