"""The matrix must reach every native kernel, whole and split between threads."""

from collections import defaultdict
from itertools import takewhile

import pytest

from tensorproof.backends.cpu import _native
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.dtypes import FLOATS
from tensorproof.conformance.matrix.device import DeviceSubject
from tensorproof.conformance.matrix.judge import Trial
from tensorproof.conformance.matrix.selection import select
from tensorproof.kernels import dtypes
from tensorproof.kernels.plan import intercept

# Only a replay has groups, and test_fusion_bits.py runs them whole and split.
NEVER_PLANNED = {
    "fused",
    "probe_read",
    "probe_multiply_add",
    "probe_bfloat16_pairs",
    "probe_byte_quads",
}
# These take large matrices, and test_products.py has those.
NEVER_PLANNED |= {"matmul_streamed", "matmul_streamed_pairs"}
if not _native.has_fast_bfloat16_pairs():
    NEVER_PLANNED.add("matmul_bfloat16_pairs")
# Their cases are small, and test_native_composites.py has large ones.
SPLIT_ELSEWHERE = {"band split", "linspace split", "one_hot split"}
HAVE_A_BUILD_FOR_EACH_FLOAT = (
    "matmul_packed",
    "matmul_few",
    "attention",
    "softmax",
    "reduce",
    "locate",
    "transpose",
)


@pytest.mark.slow
def test_the_matrix_reaches_every_path():
    subject, seen_in, before = DeviceSubject("cpu"), defaultdict(set), _native.kernel_usage()

    def record(plan, arguments, proceed):
        if plan.kernel is not None:
            for name in plan.kernel.name.removeprefix("native.").split("+"):
                seen_in[name].add(plan.call.dtype)
        return proceed()

    def unreached():
        for name, runs in _native.kernel_usage().items():
            if name not in NEVER_PLANNED:
                ways = zip(("whole", "split"), runs, before[name], strict=True)
                yield from {
                    f"{name} {way}" for way, now, then in ways if now == then
                } - SPLIT_ELSEWHERE
                if name.startswith(HAVE_A_BUILD_FOR_EACH_FLOAT):
                    yield from (f"{name} in {d}" for d in dtypes.FLOATS if d not in seen_in[name])

    cells = [job.cell for job in select(checks=["values", "contiguity"])]
    cells = [cell for cell in cells if cell.index_dtype in (None, "int32", "int64")]
    # The cells that reach most come first, so that the many others need not run.
    cells.sort(key=lambda c: (c.dtype not in FLOATS, bool(c.with_dtype or c.to_dtype)))
    with intercept(record):
        for cell in takewhile(lambda _: any(unreached()), cells):
            for case in CONTRACTS[cell.op].cases(cell):
                subject.call(cell.op, Trial(cell, case).place(subject)[0])

    assert list(unreached()) == []
