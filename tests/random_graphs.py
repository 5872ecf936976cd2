"""Seeded functions of elementwise ops, row ops, views and writes, to be replayed."""

import math
import random

import numpy as np

import tensorproof as tp
from tensorproof.kernels import dtypes
from tensorproof.kernels.ops.layout import copy

FLOATS = (tp.float32, tp.float64, tp.bfloat16, tp.float16)
INTEGERS = (tp.int32, tp.int64, tp.uint8, tp.int16)
SPECIALS = (0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, 1.0, 3e38)
WIDTHS = (1, 2, 3, 4, 17, 64, 100, 128, 255, 256, 257, 768, 1000, 2049, 5000, 16384, 16385, 40000)

CHEAP = "add subtract multiply maximum minimum"
COMPARISONS = "equal not_equal less less_equal greater greater_equal"
UNARY = {
    "float": "negative abs relu sqrt rsqrt square copy negative abs exp tanh sigmoid silu gelu log "
    "log1p sin erf floor round sign isnan isfinite softplus",
    "integer": "negative abs relu bitwise_invert copy",
    "bool": "logical_not copy",
}
BINARY = {
    "float": f"{CHEAP} {CHEAP} {CHEAP} divide divide {COMPARISONS} pow remainder logaddexp",
    "integer": f"{CHEAP} {COMPARISONS} floor_divide bitwise_xor bitwise_left_shift",
    "bool": "logical_and logical_or logical_xor equal maximum",
}
REDUCTIONS = {
    "float": "sum mean sum mean max min var logsumexp argmax prod",
    "integer": "sum max argmin",
    "bool": "sum any",
}
BITS = {tp.float32: tp.int32, tp.int32: tp.float32, tp.int16: tp.bfloat16, tp.float64: tp.int64}


def kind_of(x):
    return "float" if x.dtype.is_float else "bool" if x.dtype is dtypes.bool_ else "integer"


class Graph:
    """Each call makes the same choices, since they depend on the seed and the shapes alone."""

    def __init__(self, seed, device="cpu", most_elements=60_000):
        self.seed, self.device = seed, device
        chooser = random.Random(seed)
        width = chooser.choice(WIDTHS)
        rows = chooser.randint(1, max(1, chooser.choice([8, most_elements]) // width))
        outer = chooser.choice([n for n in (1, 2, 3, 4) if rows % n == 0])
        self.shape = (outer, rows // outer, width)
        self.dtype = chooser.choice([tp.float32, tp.float32, tp.float32, *FLOATS])
        self.has_specials = chooser.random() < 0.4
        self.length = chooser.choice([3, 6, 12, 25, 80])

    def _tensor(self, numbers, shape, dtype):
        values = numbers.standard_normal(shape) * 2
        if self.has_specials:
            rare = numbers.random(shape) < 0.02
            values = np.where(rare, numbers.choice(SPECIALS, shape), values)
        x = tp.asarray(np.asarray(values), device=self.device)
        return x > 0 if dtype is dtypes.bool_ else tp.cast(x, dtype)

    def arguments(self, call):
        numbers = np.random.default_rng([self.seed, call])
        a, b, c = self.shape
        shapes = [(a, b, c), (a, b, c), (c,), (a, b, 1), (b, c), (a, 1, c), (), (b, 1), (1, 1, 1)]
        dense = [self._tensor(numbers, shape, self.dtype) for shape in shapes]
        wide = self._tensor(numbers, (a, b, 2 * c), self.dtype)
        turned = self._tensor(numbers, (a, c, b), self.dtype)
        masks = [self._tensor(numbers, shape, dtypes.bool_) for shape in ((a, b, c), (b, 1), ())]
        views = [wide[..., c:], wide[..., ::2], wide[:, ::-1, :c], tp.permute(turned, (0, 2, 1))]
        return [*dense, *views, *masks]

    def variables(self):
        numbers = np.random.default_rng(self.seed)
        shapes = [self.shape, self.shape, (*self.shape[:2], 1), ()]
        return [tp.Variable(self._tensor(numbers, shape, self.dtype)) for shape in shapes]

    def __call__(self, variables, *arguments):
        # A generator that is made inside is no state that a replay would have to compare.
        return _Run(random.Random(self.seed + 1), self, variables, arguments).results()


class _Run:
    def __init__(self, chooser, graph, variables, arguments):
        self.chooser, self.graph, self.variables = chooser, graph, variables
        self.given, self.made = list(arguments), []

    def results(self):
        choose = self.chooser
        moves = [self.binary] * 10 + [self.unary] * 4 + [self.where, self.reduce, self.write] * 2
        moves += [self.clip, self.cast, self.view, self.along_rows, self.barrier]
        for _ in range(self.graph.length):
            result = choose.choice(moves)(self.pick())
            if result is not None:
                self.made.append(result)
        return self.made[-1:] + [x for x in self.made if choose.random() < 0.2]

    def pick(self, dtype=None):
        choose = self.chooser
        where = choose.random()
        if where < 0.6 and self.made:
            x = self.made[-min(len(self.made), choose.choice([1, 1, 1, 2, 2, 3, 9]))]
        elif where < 0.7:
            variable = choose.choice(self.variables)
            x = variable.value if variable.ndim == 0 or where < 0.68 else variable[:, ::-1]
        else:
            x = choose.choice(self.given + self.given[:2] * 4)
        if dtype is dtypes.bool_ and x.dtype.is_float:
            compare = choose.choice([tp.less, tp.less_equal, tp.greater, tp.greater_equal])
            return compare(*choose.sample([x, self.operand(x)], 2))
        return x if dtype is None else tp.cast(x, dtype)

    def operand(self, like):
        if like.dtype is not dtypes.bool_ and self.chooser.random() < 0.25:
            return self.chooser.choice([2, 3, 0] + [0.5, -1.25] * like.dtype.is_float)
        return like if self.chooser.random() < 0.1 else self.pick(like.dtype)

    def op(self, table, x):
        name = self.chooser.choice(table[kind_of(x)].split())
        return copy if name == "copy" else getattr(tp, name)

    def unary(self, x):
        return self.op(UNARY, x)(x)

    def binary(self, x):
        operands = [x, self.operand(x)]
        return self.op(BINARY, x)(*self.chooser.sample(operands, 2))

    def where(self, x):
        if x.dtype is dtypes.bool_:
            other = self.pick(self.graph.dtype)
            return tp.where(x, other, self.operand(other))
        return tp.where(self.pick(dtypes.bool_), *self.chooser.sample([x, self.operand(x)], 2))

    def clip(self, x):
        return tp.clip(x, self.operand(x), self.operand(x))

    def cast(self, x):
        if x.dtype in BITS and not self.graph.has_specials and self.chooser.random() < 0.3:
            # Which NaN an op passes on is open, so its bits must not become a number.
            return tp.bitcast(tp.where(x == x, x, 0), BITS[x.dtype])
        return tp.cast(x, self.chooser.choice([*FLOATS, *INTEGERS] + [self.graph.dtype] * 6))

    def reduce(self, x):
        axes = (
            self.chooser.choice([-1, -1, -1, -1, None, None, (-2, -1), 0]) if x.ndim > 1 else None
        )
        result = self.op(REDUCTIONS, x)(x, axes)
        if axes == -1:
            return result[..., None]
        return result[..., None, None] if axes == (-2, -1) else result

    def along_rows(self, x):
        if not (x.dtype.is_float and x.ndim):
            return None
        weight = self.given[2] if x.shape[-1] == self.graph.shape[-1] else None
        if weight is not None and weight.dtype is not x.dtype:
            weight = tp.cast(weight, x.dtype)
        way = self.chooser.randrange(4)
        if way < 2:
            return (tp.softmax, tp.log_softmax)[way](x)
        return tp.rms_norm(x, weight) if way == 2 else tp.layer_norm(x, weight, weight)

    def view(self, x):
        x, way = copy(x), self.chooser.randrange(5)
        if way == 0:
            return tp.reshape(tp.maximum(tp.reshape(x, (-1,)), x.dtype.is_float), x.shape)
        if way == 1 or x.ndim == 0:
            return tp.broadcast_to(x, self.graph.shape)
        return x[..., ::-1] if way == 2 else x[..., :1] if way == 3 else x[..., -1:]

    def barrier(self, x):
        return tp.cumsum(x) if x.ndim else None

    def write(self, x):
        variable = self.chooser.choice(self.variables)
        # What shares a variable's memory cannot be used after a write.
        self.made = [made for made in self.made if made._lease is None]
        fitting = [y for y in (x, *self.made[::-1]) if y.shape == variable.shape]
        if not fitting:
            return
        values = tp.cast(fitting[0], variable.dtype)
        if variable.ndim and self.chooser.random() < 0.15:
            variable.write(values[:1], variable.shape[0] - 1)
        else:
            variable.assign(values)


def bits_of(x):
    """Every NaN as one: of two that meet in an op, either may be passed on."""
    if x.dtype.is_float:
        unsigned = next(d for d in dtypes.UNSIGNED if d.itemsize == x.dtype.itemsize)
        x = tp.where(tp.isnan(x), np.iinfo(unsigned.numpy).max, tp.bitcast(x, unsigned))
    return x.dtype, x.shape, x.numpy().tobytes()
