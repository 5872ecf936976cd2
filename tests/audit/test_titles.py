"""A title names the condition of a fault that no table could know, since it is planted here."""

from dataclasses import replace

import numpy as np
import pytest
from conformance.subjects import judge

from tensorproof.conformance.audit.findings import group, name_causes
from tensorproof.conformance.audit.subject import ExplainingSubject, LibrarySubject


def planted(fault, kind=LibrarySubject, library="numpy"):
    """The library, with results that are half as large again wherever `fault` holds."""

    class Planted(kind):
        def _spell(self, op, arguments, varied=()):
            call = super()._spell(op, arguments, varied)
            change = f"(result * (1 + 0.5 * ({fault}))).astype(result.dtype)"
            return call._replace(source=f"{call.source}\nresult = {change}")

    return Planted(library, "cpu")


def titles(subject, *cells):
    results = [judge(cell, subject) for cell in cells]
    groups = group(results)
    name_causes(results, groups)
    found = [g.finding.cause for g in groups if g.finding.status == "wrong"]
    assert set(found) <= {failure.cause for result in results for failure in result.failures}
    return found


@pytest.mark.parametrize(
    ("cell", "fault", "condition"),
    [
        ("tanh/float32/values/257", "True", ""),
        ("tanh/float32/values/257", "x < 0", " for negative inputs"),
        ("tanh/float32/values/257", "abs(x) < 0.05", " for inputs near zero"),
        ("tanh/float32/special/specials", "np.isinf(x)", " for infinite inputs"),
        ("tanh/float32/overflow/any-bits", "abs(x) > 1e10", " for large inputs"),
        (
            "cos/float32/special/specials",
            "(x == 0) | (x < -2)",
            " for inputs of zero or negative inputs",
        ),
        ("tanh/float32/contiguity", "not x.flags.c_contiguous", " for strided inputs"),
        ("sum/float32/values/rows-127", "x.shape[-1] > 64", " on a long axis"),
        ("sum/float32/values/rows-1", "x.shape[-1] == 1", " with a last axis of length 1"),
        (
            "add/float32/values",
            "'b' not in dir() or 'a' not in dir()",
            " with a Python number for an operand",
        ),
    ],
)
def test_the_title_names_what_the_fault_needs(cell, fault, condition):
    [title] = titles(planted(fault), cell)

    assert title == f"{cell.partition('/')[0]} is inaccurate in float32{condition}"


def test_a_condition_is_named_only_if_every_cell_needs_it():
    subject = planted("(x < 0) | (x.dtype == np.float16)")

    found = titles(subject, "tanh/float32/values/257", "tanh/float16/values/257")

    assert found == ["tanh is inaccurate in float16 and float32"]


def test_a_condition_of_most_cells_is_marked_as_such():
    subject = planted("(x < 0) | (x.dtype == np.float16)")

    found = titles(subject, *(f"tanh/float{bits}/values/257" for bits in (16, 32, 64)))

    assert found == [
        "tanh is inaccurate in float16, float32 and float64, mostly for negative inputs"
    ]


def test_an_index_dtype_is_named_if_another_cures_the_fault():
    cells = [f"index_select/float32/by-{index}/values" for index in ("uint8", "int16", "int32")]

    [title] = titles(planted("(index.itemsize < 4) & (abs(result) < 9)"), *cells)

    assert title == "index_select is inaccurate in float32 with uint8 or int16 indices"


def test_one_mix_of_dtypes_is_one_finding_whatever_its_symptoms():
    cases = ("values/decode", "overflow/scores-past-65504-1")
    cells = [f"attention/float64/with-float32/{case}" for case in cases]

    found = titles(LibrarySubject("torch"), *cells)

    assert found == ["attention is inaccurate with a float32 mask on float64 operands"]


def test_a_mix_is_not_blamed_for_a_value_that_only_the_wider_dtype_holds():
    cell = "attention/bfloat16/with-float32/overflow/masked-scores-overflow-1"

    [title] = titles(LibrarySubject("torch"), cell)

    assert "float32" not in title


def test_a_fault_that_any_values_show_shrinks_to_constants():
    subject = planted("x.shape[-1] > 64", ExplainingSubject)

    [finding] = judge("sum/float32/values/rows-127", subject).findings

    assert "x = np.ones((1, 127), np.float32)\n" in finding.script


def test_a_fault_of_one_value_shrinks_to_that_value():
    subject = planted("x == x.dtype.type(2.5)", ExplainingSubject)

    [finding] = judge("tanh/float32/special/specials", subject).findings

    assert "x = np.array([2.5], np.float32)\n" in finding.script


@pytest.mark.slow
def test_a_fault_of_very_many_rows_shrinks_to_one_row_repeated():
    case = "cross_entropy/float16/by-int64/values/many-rows"

    [finding] = judge(case, ExplainingSubject("torch")).findings

    assert len(finding.script) < 500
    with pytest.raises(AssertionError):
        exec(finding.script, {})


@pytest.mark.parametrize("library", ["torch", "mlx"])
def test_a_wrong_gradient_beside_a_right_result_is_found_and_its_script_fails(library):
    subject = ExplainingSubject(library, "cpu")
    stop = "x.detach()" if library == "torch" else "mx.stop_gradient(x)"
    assert judge("negative/float32/gradient", subject).status == "pass"
    calls = {**subject.adapter.calls, "negative": lambda x: f"x - 2 * {stop}"}
    subject.adapter = replace(subject.adapter, calls=calls)

    [finding] = judge("negative/float32/gradient", subject).findings

    assert (finding.status, finding.cause) == ("wrong", "the gradient of negative is inaccurate")
    assert (float(finding.example.got), float(finding.example.wanted)) == (1, -1)
    with pytest.raises(AssertionError), np.errstate(all="ignore"):
        exec(finding.script, {})


def test_a_gradient_is_not_shrunk_onto_a_tie():
    """At a tie torch gives `x` the whole gradient, and the contract's differences give it less."""
    subject = ExplainingSubject("torch")
    sound = subject.adapter
    clip = "torch.clamp({0} + ({0} - {0}.detach()), {1!r}, {2!r})".format
    calls = {**sound.calls, "clip": lambda x, min=None, max=None: clip(x, min, max)}
    subject.adapter = replace(sound, calls=calls)

    [finding] = judge("clip/float32/gradient/outer", subject).findings

    mended = finding.script.replace(" + (x - x.detach())", "")
    assert (finding.status, mended != finding.script) == ("wrong", True)
    exec(mended, {})
