"""A signalling NaN is a NaN like any other, whatever the C library makes of it."""

import numpy as np
import pytest

import tensorproof as tp
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.dtypes import FLOATS, NUMPY, bits_of


@pytest.mark.parametrize("size", [1, 67])
@pytest.mark.parametrize("dtype", FLOATS)
def test_one_to_its_power_and_it_to_the_power_zero_are_one(dtype, size, device):
    zeros, ones, signalling = (np.full(size, x, NUMPY[dtype]) for x in (0, 1, np.inf))
    bits_of(signalling)[:] += 1

    for operands in ((ones, signalling), (signalling, zeros)):
        assert tp.pow(*(tp.asarray(x, device=device) for x in operands)).tolist() == [1] * size
        with np.errstate(invalid="ignore"):
            assert CONTRACTS["pow"].reference(*operands).value.tolist() == [1] * size
