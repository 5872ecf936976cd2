"""What the command makes of two files. The worker's job runs in this process, which is quicker."""

import json
import os
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
from processes import run_here

from tensorproof.conformance.verification.command import reports
from tensorproof.conformance.verification.command.judging import Judge
from tensorproof.conformance.verification.command.loading import Loader
from tensorproof.conformance.verification.command.request import BadRequest, Request

REFERENCE = """
import torch
batch_size, features = 1 << 20, 1 << 14
bias_shape = (features,)

class Model(torch.nn.Module):
    def __init__(self, features, bias_shape):
        super().__init__()
        self.linear = torch.nn.Linear(features, features, bias=False)
        self.bias = torch.nn.Parameter(torch.randn(bias_shape))
    def forward(self, x):
        return self.linear(x) + self.bias

def get_inputs():
    return [torch.rand(batch_size, features, device="cuda")]
def get_init_inputs():
    return [features, bias_shape]
"""
KERNEL = """
import torch
features = 1 << 14
batch_size = 7  # which means something else here

class ModelNew(torch.nn.Module):
    def __init__(self, n, bias_shape):
        super().__init__()
        assert (n, batch_size) == (features, 7)
        self.w = torch.nn.Linear(n, n, bias=False).cuda().weight
        self.b = torch.nn.Parameter(torch.randn(bias_shape))
    def forward(self, x):
        return torch.addmm(self.b, x, self.w.T)
"""
TWICE = "import torch\ndef twice(x):\n    return 2 * x\n"


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("reference.py").write_text(REFERENCE)
    Path("twice.py").write_text(TWICE)
    with mock.patch.dict(os.environ):
        yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def judged(reference, kernel, **options):
    request = Request(reference, kernel, **{"device": "cpu", "case": ["example"]} | options)
    return reports.finished(Judge(request, lambda **message: None).run(), request)


def judged_beside_twice(text, **options):
    Path("mine.py").write_text("import torch\n" + textwrap.dedent(text))
    return judged("twice.py:twice", "mine.py:kernel", input=["float32:4x8"], **options)


def test_kernelbenchs_convention_at_reduced_sizes_with_gradients():
    Path("kernel.py").write_text(KERNEL)

    report = judged("reference.py", "kernel.py", gradients=True, max_elements=1 << 12)

    assert report["verdict"] == "pass", reports.as_text(report)
    assert report["command"]["reduced"]["features"] == {"from": 1 << 14, "to": 32}
    assert "features=32 (from 16384)" in reports.as_text(report)
    assert "put on cuda are on the CPU" in reports.as_text(report)


def test_one_file_with_both_takes_settings_and_a_dtype():
    Path("both.py").write_text(REFERENCE + "class ModelNew(Model): pass\n")
    settings = ["features=24", "batch_size=3"]
    loader = Loader(Request("both.py", "both.py", set=settings, dtype="bf16", device="cpu"))

    (kernel, reference), ([x], _) = loader.pair(), loader.inputs()

    assert (x.shape, x.dtype, kernel.bias.dtype) == ((3, 24), torch.bfloat16, torch.bfloat16)
    assert torch.equal(kernel.bias, reference.bias)
    assert kernel.bias is not reference.bias


def test_a_functions_inputs_may_come_from_the_kernels_file():
    Path("mine.py").write_text(
        "import torch\nn = 1 << 36\nkernel = lambda x: x + x\nget_inputs = lambda: torch.rand(n)"
    )

    report = judged("twice.py:twice", "mine.py:kernel", max_elements=256)

    assert (report["verdict"], report["picture"]["shape"]) == ("pass", [128])


def test_inputs_from_flags():
    specs = ["bf16:2x3", "int64:500:-1..1", "bool:9", "float32:50:2..3", "float64:", "1e-5", "None"]
    request = Request("twice.py:twice", "twice.py:twice", input=specs, kwarg=["dims=(0, 1)"])

    (x, index, mask, ranged, scalar, *plain), kwargs = Loader(request).inputs()

    assert (x.shape, x.dtype, mask.dtype, scalar.shape) == ((2, 3), torch.bfloat16, torch.bool, ())
    assert set(index.tolist()) == {-1, 0, 1}
    assert 2 <= ranged.min() < ranged.max() <= 3
    assert (plain, kwargs) == ([1e-5, None], {"dims": (0, 1)})


def test_each_option_reaches_verify():
    overwriting = "def kernel(x):\n    return x.mul_(2).clone()"
    options = {"axes": "x=m n", "sizes": ["n=5,6"], "case": ["size/n"], "skip": ["size/n=6"]}

    failed = judged_beside_twice(overwriting)
    passed = judged_beside_twice(overwriting, mutates=["x"], precision="strict", **options)

    assert failed["failure"]["reason"].endswith("name that with --mutates")
    assert (passed["verdict"], passed["precision_asked"]) == ("pass", "strict")
    assert [case["name"] for case in passed["cases"]] == ["size/n=5"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("def kernel(x):\n    assert x.is_cuda", "a GPU"),
        ("def kernel(x):\n    assert (\n        x.is_cuda\n    )", "a GPU"),
        ("def kernel(x):\n    raise ValueError('x must be a CUDA tensor.')", "a GPU"),
        ("raise OSError('CUDA_HOME environment variable is not set.')", "a GPU"),
        ("raise RuntimeError('0 active drivers ([]). There should only be one.')", "a GPU"),
        ("import a_package_that_nobody_has", "not installed"),
    ],
)
def test_what_the_machine_lacks_is_no_failure(text, reason):
    report = judged_beside_twice(text)

    assert (report["verdict"], report["failure"], report["cases"]) == ("none", None, [])
    assert reason in report["reason"]
    assert "NO VERDICT" in reports.as_text(report)


@pytest.mark.parametrize(
    ("text", "case", "reason"),
    [
        ("def kernel(x:", "import", "while importing mine.py, it raises SyntaxError"),
        ("raise SystemExit(0)", "import", "it raises SystemExit"),
        ("def kernel(x):\n    return my_cuda(x)", "example", "it raises NameError"),
        ("def kernel(x):\n    open('/my/cuda/kernel_cuda.cu')", "example", "FileNotFoundError"),
        ("class kernel(torch.nn.Module):\n    __init__ = lambda s: 1 / 0", "build", "ZeroDivision"),
    ],
)
def test_the_kernels_own_error_is_a_failure(text, case, reason):
    report = judged_beside_twice(text)

    assert (report["verdict"], report["failure"]["case"]) == ("fail", case)
    assert reason in report["failure"]["reason"]
    assert "verification/" not in report["failure"]["traceback"]


def test_a_fallback_is_judged_and_said_to_be_one():
    report = judged_beside_twice("kernel = lambda x: x if x.is_cuda else x + x")

    assert report["verdict"] == "pass"
    assert "may judge only its fallback" in reports.as_text(report)


def test_dropout_gives_no_verdict_until_eval_turns_it_off():
    Path("drop.py").write_text("from torch.nn import Dropout as Model, Dropout as ModelNew")

    training, evaluating = (
        judged("drop.py", "drop.py", input=["float32:8"], eval=flag) for flag in (False, True)
    )

    assert (training["verdict"], evaluating["verdict"]) == ("none", "pass")
    assert "pass --eval for" in training["reason"]


def test_a_kernel_may_refuse_reduced_sizes():
    Path("kernel.py").write_text(KERNEL.replace("== (features, 7)", "== (16384, 7)"))

    report = judged("reference.py", "kernel.py")

    assert report["verdict"] == "none"
    assert "refuses the reduced sizes" in report["reason"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("1 / 0", "while importing bad.py, the reference raises ZeroDivisionError"),
        ("f = lambda x: x @ x\nget_inputs = lambda: [torch.ones(2, 3)]", "raises RuntimeError"),
        ("f = abs\nget_inputs = lambda: [torch.ones(1 << 40)]", "no module-level size reduces"),
    ],
)
def test_a_reference_that_cannot_run_gives_no_verdict(text, reason):
    Path("bad.py").write_text(f"import torch\n{text}")

    report = judged("bad.py:f", "twice.py:twice")

    assert report["verdict"] == "none"
    assert reason in report["reason"]


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        ("twice.py", {}, "has no `ModelNew`; name the kernel as twice.py:NAME, of twice"),
        ("twice.py:torch", {}, "is a module, and not callable"),
        ("twice.py:twice", {"input": []}, "neither file has `get_inputs`"),
        ("twice.py:twice", {"set": ["n=4"]}, "neither file sets `n`"),
        ("twice.py:twice", {"fixed": ["y"]}, "--fixed names `y`"),
        ("twice.py:twice", {"case": ["exampel"]}, "--case names 'exampel'"),
        ("twice.py:twice", {"device": "nowhere"}, "--device: torch cannot use 'nowhere'"),
    ],
)
def test_bad_usage_is_no_verdict_of_any_kind(kernel, options, message):
    with pytest.raises(BadRequest, match=message):
        judged("twice.py:twice", kernel, **{"input": ["float32:4"]} | options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.py:f", "absent.py is no file"),
        ("twice.py .", ". is a folder"),
        ("twice.py --input float16:64*2", "is not as float16:64x256"),
        ("twice.py --input float17:4", "'float17' is none of"),
        ("twice.py --input int64:4", "integers need their range"),
        ("twice.py --input int64:4:9..1", "no range of int64"),
        ("twice.py --set n", "--set takes NAME=VALUE"),
        ("twice.py --set n=many", "not a Python literal"),
        ("twice.py --sizes n=a", "--sizes takes whole numbers"),
        ("twice.py --dtype int8", "--dtype is one of"),
        ("twice.py --precision loose", "--precision is one of"),
        ("twice.py --timeout 0", "is not a time"),
        ("twice.py --grad-output 1.0", "needs --gradients"),
        ("twice.py:twice --script twice.py", "a file that the command reads"),
    ],
)
def test_bad_usage_is_refused_in_one_line_before_a_worker_starts(line, message):
    with mock.patch("subprocess.Popen", side_effect=AssertionError):
        finished = run_here("verify", *line.split())

    assert (finished.returncode, finished.stdout, finished.stderr.count("\n")) == (2, "", 1)
    assert message in finished.stderr


def test_a_rerun_asks_for_the_same():
    line = "twice.py:twice twice.py:twice --input -1.5 --input f16:2 --kwarg a=1 --set n=2 --eval"
    line += " --keep-sizes --gradient x --axes n --sizes n=1,2 --nondeterministic --timeout 1.5m"
    asked = []

    def supervise(request, *_):
        asked.append(request)
        raise BadRequest

    with mock.patch(f"{reports.__package__}.supervisor.supervise", supervise):
        run_here("verify", *line.split())
        run_here(*asked[0].arguments())

    assert asked[0] == asked[1]
    assert (asked[0].timeout, asked[0].options().gradients) == (90, ("x",))


def test_diff_says_what_such_a_report_is():
    Path("v.json").write_text(json.dumps(judged_beside_twice("kernel = lambda x: x + x")))

    finished = run_here("diff", "v.json", "v.json")

    assert finished.returncode == 2
    assert "v.json: it is a report of `tensorproof verify`" in finished.stderr
