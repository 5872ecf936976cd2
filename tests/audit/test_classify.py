"""No convention may excuse a number that is simply wrong."""

import pytest
from conformance.subjects import judge

from tensorproof.conformance.audit.adapter import SEVERAL_RESULTS
from tensorproof.conformance.audit.subject import LibrarySubject
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.matrix.judge import Trial
from tensorproof.conformance.workers.pool import CASE_SECONDS


def spelled(library, change):
    """The library, with `change` applied to each result."""

    class Changed(LibrarySubject):
        def _spell(self, op, arguments, varied=()):
            call = super()._spell(op, arguments, varied)
            return call._replace(source=f"{call.source}\nresult = {change}")

    return Changed(library, "cpu")


@pytest.mark.parametrize(
    ("library", "cell", "change"),
    [
        ("numpy", "arange/float32/values", "result * np.float32(1.01)"),
        ("numpy", "exp/float32/special", "np.nan_to_num(result)"),
        ("numpy", "cast/float32/to-int8/overflow", "result + np.int8(1)"),
        ("numpy", "floor_divide/int32/values", "np.abs(result)"),
        ("numpy", "var/float64/values", "result.astype('f4').astype('f8')"),
        ("numpy", "matmul/float32/special", "result * 2"),
        ("numpy", "pow/float32/special", "np.where(result == 1, np.float32('nan'), result)"),
        ("torch", "topk/int32/overflow", "(result[0], result[1] * 0)"),
        ("torch", "attention/float32/values/decode-causal", "result * 1.01"),
        ("torch", "attention/bfloat16/values/decode", "result * 1.25"),
        ("torch", "log_softmax/float16/values/short-rows", "result * 1.05"),
        ("mlx", "floor_divide/float32/values", "result + 1"),
    ],
)
def test_a_planted_error_beside_a_convention_is_wrong(library, cell, change):
    assert judge(cell, spelled(library, "result")).status in ("pass", "differs")
    assert judge(cell, spelled(library, change)).status == "wrong"


def test_a_signalling_nan_is_no_fault_of_the_library():
    case = "pow/bfloat16/fuzz/skip=136+x=ones+y=any-bits"

    assert judge(case, spelled("numpy", "result")).status in ("pass", "differs")


def test_a_scalar_stays_one_when_made_contiguous():
    assert judge("contiguous/float32/fuzz/plain", LibrarySubject("numpy")).status == "pass"


def test_refusing_bad_input_is_no_pass_for_a_library_without_the_op():
    assert judge("random.uniform/float32/errors", LibrarySubject("numpy")).status == "differs"


def test_only_a_case_that_may_write_astray_is_hurried():
    seconds = LibrarySubject("mlx", "cpu").most_seconds

    assert seconds("index_add/float32/by-int8/errors/index_-128") < CASE_SECONDS
    assert seconds("index_add/float32/by-int8/values/ones") >= CASE_SECONDS
    assert seconds("gelu/float32/errors/int8") >= CASE_SECONDS


def test_an_unknown_refusal_is_missing_and_keeps_its_message():
    result = judge("exp/float32/values", spelled("numpy", "result.no_such_kernel"))

    assert result.status == "missing"
    assert "no_such_kernel" in result.findings[0].reason


def test_the_gradient_of_a_result_that_is_nan_by_convention_is_no_fault():
    assert judge("softmax/float16/gradient/masked", LibrarySubject("mlx")).status == "differs"


def test_the_ops_that_give_several_results_are_known():
    def gives_several(op):
        cell = next(CONTRACTS[op].cells())
        return len(Trial(cell, next(iter(CONTRACTS[op].cases(cell)))).expected) > 1

    differentiable = (op for op, c in CONTRACTS.items() if c.audited and c.gradient)

    assert set(filter(gives_several, differentiable)) == set(SEVERAL_RESULTS)
