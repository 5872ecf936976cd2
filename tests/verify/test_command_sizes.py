"""Reading a user's file, and reducing its sizes."""

import sys
import textwrap

import pytest
import torch

from tensorproof.conformance.verification.command.problem import model_and_inputs, reduced_sizes
from tensorproof.conformance.verification.command.source_file import SourceFile

CONVOLUTION = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, a, b, kernel_size, groups, bias_shape):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(a, b, kernel_size), nn.GroupNorm(groups, b)
        self.bias = nn.Parameter(torch.randn(bias_shape))
    def forward(self, x):
        return self.norm(self.conv(x)) + self.bias

batch_size = 4096
in_channels, out_channels = 64, 96 * 4
height = width = 4095
kernel_size = 9
groups = 48
bias_shape = (out_channels, 1, 1)
raise_if_run = 1 / 0

def get_inputs():
    return [torch.rand(batch_size, in_channels, height, width).cuda()]
def get_init_inputs():
    return [in_channels, out_channels, kernel_size, groups, bias_shape]
"""
NEEDS = ("Model", "get_inputs", "get_init_inputs")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def write(text, name="problem.py"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return SourceFile(path)

    yield write
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def test_terabytes_become_a_small_valid_model_and_nothing_else_is_run(file):
    found = reduced_sizes(file(CONVOLUTION), 1 << 17)

    sizes = found.sizes
    module = file(CONVOLUTION.replace(".cuda()", "")).run_for(NEEDS, sizes)
    model, (x,) = model_and_inputs(module)
    y = model(x)
    assert x.numel() + y.numel() < found.elements <= 1 << 17
    assert min(y.shape) > 1
    assert module.out_channels > module.groups
    assert (sizes["height"], sizes["height"] % 2) == (sizes["width"], 1)
    assert (module.kernel_size, found.original["out_channels"]) == (9, 384)


def test_a_setting_is_kept_while_the_other_sizes_are_reduced(file):
    found = reduced_sizes(file(CONVOLUTION), 1 << 18, {"out_channels": 96})

    assert "out_channels" not in found.sizes
    assert found.elements <= 1 << 18


def test_sizes_that_differ_stay_apart_and_small_ones_stay_as_they_are(file):
    product = file("""
        import torch
        M, K, N = 2048, 8192, 4096
        Model = lambda: torch.matmul
        get_init_inputs = list
        def get_inputs():
            return [torch.rand(M, K), torch.rand(K, N)]
    """)

    assert reduced_sizes(product, 1 << 16).sizes == {"M": 32, "K": 256, "N": 128}
    assert reduced_sizes(product, 1 << 40).sizes == {}


def test_a_reference_that_needs_values_is_sized_by_its_inputs(file):
    problem = file("""
        import torch
        shape = (1 << 20, 1 << 20)
        Model = lambda: lambda x: x[x > x.mean().item()]
        get_init_inputs = list
        def get_inputs():
            return [torch.rand(shape)]
    """)

    assert reduced_sizes(problem, 1 << 12).sizes == {"shape": (32, 32)}


def test_a_neighbour_that_is_imported_for_the_sizes_keeps_real_tensors(file):
    file("import torch\nTABLE = torch.ones(3)", "tables.py")
    problem = file("""
        import torch
        from tables import TABLE
        n = 1 << 30
        Model = lambda: lambda x: x * TABLE
        get_init_inputs = list
        def get_inputs():
            return [torch.rand(n, 3)]
    """)

    module = problem.run(reduced_sizes(problem, 1 << 10).sizes)

    assert (module.n, module.TABLE.tolist()) == (128, [1, 1, 1])


def test_what_is_derived_from_a_setting_follows_it(file):
    text = "height = width = 128\nshape = (height, width)\ndef area(h=height): return h * width\n"

    module = file(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()).run({"height": 2})

    assert (module.shape, module.area()) == ((2, 128), 256)
    assert module.area.__code__.co_firstlineno == 3


def test_two_files_of_one_name_each_get_their_own_neighbours(file):
    for folder in "ab":
        file(f"WHOSE = {folder!r}", f"{folder}/helpers_of_mine.py")
    first, second = (file("from helpers_of_mine import WHOSE", f"{f}/model.py") for f in "ab")

    assert (first.run({}).WHOSE, second.run({}).WHOSE) == ("a", "b")


def test_a_relative_import_works_and_a_file_hides_no_library(file):
    file("VALUE = 3\ndef later():\n    import triton", "kernels_of_mine/parts.py")
    relative = file("from .parts import VALUE", "kernels_of_mine/fused.py")

    assert relative.run({}).VALUE == 3
    assert (relative.imports("triton"), relative.imports("jax")) == (True, False)
    assert file("VALUE = 4", "torch.py").run({}).VALUE == 4
    assert sys.modules["torch"] is torch
