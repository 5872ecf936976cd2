"""The result, its script, and the errors of use."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from verify import fused

from tensorproof.conformance import verify


def run_script(result, tmp_path, name="__main__"):
    (tmp_path / "failure.py").write_text(result.script)
    return runpy.run_path(str(tmp_path / "failure.py"), run_name=name)


def test_a_failure_has_a_small_case_and_a_script(tmp_path):
    gate, up = torch.randn(2, 64, 512)
    result = verify(fused.swiglu_that_overflows, fused.swiglu, gate, up)
    report = json.loads(json.dumps(result.to_json(), allow_nan=False))
    assert report["failure"]["small"]["inputs"][0].startswith("gate: float32[1, 1]")
    assert max(map(max, report["picture"]["ratios"])) > 1
    assert len(result.script) < 1000
    with pytest.raises(AssertionError, match="likely cause: overflow"):
        run_script(result, tmp_path)
    run_script(result, tmp_path, "module")["reproduce"](fused.fused_swiglu, fused.swiglu)


def test_a_script_holds_the_text_of_what_cannot_be_imported(tmp_path):
    width = 8

    def misread(x):
        return x.as_strided(x.shape, (width, 1))

    inputs = torch.randn(8, 8), [torch.arange(8)]
    result = verify(
        lambda x, i, by: misread(x) * by + i[0],
        lambda x, i, by: x * by + i[0],
        *inputs,
        kwargs={"by": 3},
    )
    with pytest.raises(AssertionError, match="likely cause: stride"):
        run_script(result, tmp_path)


def test_a_script_for_modules_takes_them_as_arguments_and_leaves_them_unchanged(tmp_path):
    class Unweighted(nn.LayerNorm):
        def forward(self, x):
            return nn.functional.layer_norm(x, (8,))

    kernel, reference = Unweighted(8), nn.LayerNorm(8)
    result = verify(kernel, reference, torch.randn(4, 8))
    with pytest.raises(SystemExit, match="Import reproduce"):
        run_script(result, tmp_path)
    with pytest.raises(AssertionError, match="output is wrong"):
        run_script(result, tmp_path, "module")["reproduce"](kernel, reference)
    assert torch.equal(reference.weight, torch.ones(8))


def test_a_script_shows_a_wrong_gradient(tmp_path):
    result = verify(lambda x: x * x.detach(), torch.square, torch.randn(8, 8), gradients=True)
    with pytest.raises(AssertionError, match="gradient of"):
        run_script(result, tmp_path)


def test_the_kernels_exception_is_chained():
    with pytest.raises(AssertionError) as raised:
        verify(lambda x: 1 / 0, torch.exp, torch.randn(4)).raise_if_failed()
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_a_run_is_repeatable_and_leaves_torchs_generator_alone():
    x, state = torch.ones(8, 64), torch.get_rng_state()
    first, second, other = (
        verify(fused.tiled_softmax, fused.softmax, x, seed=s).to_json()["cases"] for s in (0, 0, 1)
    )
    assert first == second != other
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_works_with_gradients_switched_off_around_it(context):
    with context():
        x = torch.randn(8, 8)
        assert verify(fused.tiled_softmax, fused.softmax, x, gradients=True).ok


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1, 1, 3)])
def test_any_shape_will_do(shape):
    assert verify(lambda x: x + x, lambda x: x * 2, torch.randn(shape), gradients=True).ok


def test_empty_inputs_prove_nothing():
    assert verify(torch.sin, torch.cos, torch.randn(0, 4)).verdict == "none"


def test_a_warning_for_an_axis_that_is_named_in_only_one_input():
    result = verify(fused.matmul, fused.matmul, torch.randn(4, 8), torch.randn(8, 2), axes="_ k")
    assert "takes no other size of `k`" in result.warnings[0]


def test_integer_kernels_are_exact():
    x = torch.randint(100, (8, 8))
    assert verify(lambda x: x + x, lambda x: x * 2, x).ok
    assert not verify(lambda x: x * 2 + (x == x.max()), lambda x: x * 2, x).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "tf32"}, "precision is one of"),
        ({"fixed": "w"}, "fixed names `w`, but the tensors are a, b"),
        ({"mutates": 0}, "mutates takes a name"),
        ({"gradients": "c"}, "gradients names `c`"),
        ({"axes": "m k, m n"}, "the axis `m` is 4 in `a` and 8 in `b`"),
        ({"axes": "m"}, "its shape is \\(4, 8\\)"),
        ({"axes": "m k, k n, n"}, "3 patterns"),
        ({"axes": "m 9"}, "or its length, 8"),
        ({"axes": "m _", "sizes": {"k": [1]}}, "sizes names `k`"),
        ({"axes": "m _", "sizes": {"m": [1 << 40]}}, "whole numbers up to"),
        ({"cases": "layouts"}, "'layouts', which is no case"),
        ({"grad_outputs": torch.ones(4, 2)}, "needs gradients=True"),
        ({"gradients": True, "grad_outputs": torch.ones(3)}, "the shape \\(4, 2\\)"),
        ({"device": "nowhere"}, "cannot use the device"),
        ({"kwargs": {"a": 1}}, "both by position and in kwargs"),
        ({"kwargs": {"c": 1}}, "on the example inputs, the reference raises TypeError"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        verify(fused.matmul, fused.matmul, torch.randn(4, 8), torch.randn(8, 2), **options)


def test_wrong_inputs_are_named():
    with pytest.raises(TypeError, match="pass torch tensors"):
        verify(fused.softmax, fused.softmax, np.ones(4))
    with pytest.raises(TypeError, match="one tensor at least"):
        verify(fused.softmax, fused.softmax)
    with pytest.raises(TypeError, match="the reference must be callable"):
        verify(fused.softmax, torch.ones(4))


def test_importing_it_does_not_import_torch():
    code = (
        "import sys; from tensorproof.conformance import verify; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (lambda x: x * 2 if torch.is_grad_enabled() else x, lambda x: x * 2),
        (lambda x: x.mul_(x.detach().clone()), lambda x: x.square_()),
    ],
    ids=["without gradients", "in place"],
)
def test_a_script_takes_the_path_that_failed(kernel, reference, tmp_path):
    result = verify(kernel, reference, torch.randn(4, 4), gradients=True)
    with pytest.raises(AssertionError, match="is wrong in"):
        run_script(result, tmp_path)
