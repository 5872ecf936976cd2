"""However briefly a script writes an operand, it is the same one."""

import numpy as np
import pytest

from tensorproof.conformance.audit.edits import dense
from tensorproof.conformance.audit.libraries import ADAPTERS, arrays_of
from tensorproof.conformance.audit.script import script
from tensorproof.conformance.contracts.common.cases import Arguments, Cell, case
from tensorproof.conformance.contracts.common.data import any_bits, stored
from tensorproof.conformance.contracts.common.dtypes import FLOATS, wide
from tensorproof.conformance.matrix.judge import Trial


def written(library, values):
    cell = Cell("contiguous", values.dtype.name, "values")
    trial = Trial(cell, case("x"), Arguments((dense(values),), {}))
    text, names = script(ADAPTERS[library], "cpu", trial, ""), {}
    exec(text, names)
    return text, arrays_of(library, "cpu").read(names["x"])


@pytest.mark.parametrize("library", ["numpy", "torch", "mlx"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_fewest_digits_give_the_same_bits(library, dtype):
    with np.errstate(invalid="ignore"):
        values = any_bits(np.random.default_rng(0), (500,), dtype)
        values = values[~np.isnan(wide(values))]

    assert written(library, values)[1].tobytes() == values.tobytes()


@pytest.mark.parametrize(
    "values",
    [
        np.full((700, 900), 0.1),
        np.full(9, -0.0),
        np.full(9, -np.nan),
        np.repeat([3, -1.5, 3], [100_000, 1, 300_000]),
        np.tile([0.1, 7, -2], (20_000, 1)),
    ],
)
def test_what_repeats_is_written_once(values):
    values = stored(values, "float32")

    text, back = written("numpy", values)

    assert (back.shape, back.tobytes()) == (values.shape, values.tobytes())
    assert len(text) < 200
