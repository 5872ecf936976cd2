"""Sound and flawed fused kernels are told apart, with no tolerance given."""

import pytest
import torch
from verify.fused import KINDS

from tensorproof.conformance import verify

# float16 takes the paths of bfloat16, so CI leaves it to the tests of overflow and underflow.
MARKS = {torch.float32: (), torch.bfloat16: (), torch.float16: pytest.mark.slow}
DTYPES = [pytest.param(dtype, marks=marks) for dtype, marks in MARKS.items()]
FLAWED = [
    pytest.param(kind, kernel, cause, dtype, id=f"{kernel.__name__}-{dtype}", marks=marks)
    for kind in KINDS.values()
    for kernel, cause in kind.flawed.items()
    for dtype, marks in MARKS.items()
    if cause != "16-bit accumulator" or dtype != torch.float32
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", KINDS)
def test_a_sound_kernel_passes_forward_and_backward(name, dtype):
    kind = KINDS[name]
    result = verify(kind.sound, kind.reference, *kind.inputs(dtype), axes=kind.axes, gradients=True)
    result.raise_if_failed()
    rounds_operands = name == "attention" and dtype != torch.float32
    assert result.precision == ("tensor-core" if rounds_operands else "strict")
    assert not result.warnings


@pytest.mark.parametrize(("kind", "kernel", "cause", "dtype"), FLAWED)
def test_a_flawed_kernel_fails_with_its_cause(kind, kernel, cause, dtype):
    result = verify(kernel, kind.reference, *kind.inputs(dtype), axes=kind.axes)
    assert (result.verdict, result.precision) == ("fail", None)
    assert result.cause == cause or (cause is None and result.cause in (None, "scale"))
