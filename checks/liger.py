"""`verify` on Liger-Kernel, without a GPU: its kernels today, and either side of six of its fixes.

    python checks/liger.py PATH_TO_CLONE [NAME ...] [--details]

The clone needs its history, and is only read. Beside each verdict is that of `allclose` on the
example's outputs and gradients, at 1e-4 in float32 and 1e-2 in bfloat16.
"""

import argparse
import importlib
import io
import mmap
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorproof.conformance import verify
from tensorproof.conformance.verification.verify.interpreter.record import Record
from tensorproof.conformance.verification.verify.interpreter.session import Session

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2}
ROWS, WIDTH, EPS = 6, 100, 1e-6


@dataclass(frozen=True)
class Problem:
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    # In float32. The floats are cast to the dtype of the run.
    inputs: Callable[[], list[Tensor]]
    options: Mapping[str, Any] = field(default_factory=dict)


def liger(module: str, name: str, *constants: object) -> Callable[..., Any]:
    """An autograd function of whichever revision is on the path."""

    def kernel(*inputs: object) -> Any:
        function = getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name)
        return function.apply(*inputs, *constants)

    kernel.__name__ = name
    return kernel


def randn(*shapes: int | tuple[int, ...]) -> Callable[[], list[Tensor]]:
    return lambda: [torch.randn(shape) for shape in shapes]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Widened, like the next and the embedding: on a CPU, PyTorch sums their gradients narrow."""
    return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), EPS).to(x.dtype)


def group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.group_norm(x.float(), 2, weight.float(), bias.float(), EPS).to(x.dtype)


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    powers = (x**3, x**2, x)
    normed = [p * torch.rsqrt(p.square().mean(-1, keepdim=True) + EPS) for p in powers]
    return weight[0] * normed[0] + weight[1] * normed[1] + weight[2] * normed[2] + bias


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Each angle serves two columns, so the tables are half as wide as a head."""
    cos, sin = cos[:, None], sin[:, None]
    halves = (x.chunk(2, -1) for x in (q, k))
    return tuple(torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves)


def liger_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    tables = (torch.cat([table, table], -1) for table in (cos, sin))
    return liger("rope", "LigerRopeFunction")(q, k, *tables)


def rope_inputs() -> list[Tensor]:
    angles = torch.rand(2, 3, 12) * 6
    return [torch.randn(2, 4, 3, 24), torch.randn(2, 2, 3, 24), angles.cos(), angles.sin()]


def sparsemax(x: Tensor) -> Tensor:
    ordered = x.sort(-1, descending=True).values
    thresholds = (ordered.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1)
    return (x - thresholds.amax(-1, keepdim=True)).relu()


def jensen_shannon(log_q: Tensor, log_p: Tensor) -> Tensor:
    p, q = log_p.exp(), log_q.exp()
    log_mean = ((p + q) / 2).log()
    return (p * (log_p - log_mean) + q * (log_q - log_mean)).sum() / (2 * len(p))


def distributions(*functions: Callable[[Tensor, int], Tensor]) -> Callable[[], list[Tensor]]:
    return lambda: [function(torch.randn(ROWS, WIDTH), -1) for function in functions]


def labels(classes: int) -> Tensor:
    return torch.randint(classes, (ROWS,)).index_fill(0, torch.tensor(2), -100)


def cross_entropy(reduction: str) -> Problem:
    loss = liger("cross_entropy", "LigerCrossEntropyFunction", None, -100, 0.0, 0.0, reduction)
    return Problem(
        lambda logits, target: loss(logits, target)[0],
        lambda logits, target: F.cross_entropy(logits, target, reduction=reduction),
        lambda: [torch.randn(ROWS, WIDTH), labels(WIDTH)],
        {"mutates": "logits", "axes": "_ classes"},
    )


def linear_cross_entropy(reduction: str) -> Problem:
    constants = None, None, -100, 0.0, 0.0, reduction
    loss = liger("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction", *constants)
    return Problem(
        lambda x, weight, target: loss(x, weight, target)[0],
        lambda x, weight, target: F.cross_entropy(
            (x @ weight.T).float(), target, reduction=reduction
        ),
        lambda: [torch.randn(ROWS, 24), torch.randn(40, 24) / 5, labels(40)],
        {"axes": "_ width, _ width"},
    )


def rms_norm_of_distant_rows(x: Tensor, weight: Tensor) -> Tensor:
    """Rows 2^30 elements apart, in memory that is reserved but not touched.

    Offsets then pass 2^31 as they do in an 8 GiB tensor. Liger's wrapper would make the rows
    contiguous, so this launches its kernel.
    """
    (rows, width), stride = x.shape, 1 << 30
    size = (rows * stride) * x.element_size()
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    distant = torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, (stride, 1)).copy_(x)
    out, scales = x.new_empty(x.shape), torch.empty(rows)
    kernel = importlib.import_module("liger_kernel.ops.rms_norm")._rms_norm_forward_kernel
    kernel[(rows,)](
        out, width, distant, stride, weight.contiguous(), 1, scales, 1, width, EPS, 0.0, 0, 128
    )
    return out


MATRIX = (ROWS, WIDTH)
AT_HEAD = {
    "rms_norm": Problem(
        liger("rms_norm", "LigerRMSNormFunction", EPS),
        rms_norm,
        randn(MATRIX, WIDTH),
        {"mutates": "grad_output", "axes": "_ n, n"},
    ),
    "fused_add_rms_norm": Problem(
        liger("fused_add_rms_norm", "LigerFusedAddRMSNormFunction", EPS),
        add_rms_norm,
        randn(MATRIX, MATRIX, WIDTH),
        {"axes": "_ n, _ n, n"},
    ),
    "layer_norm": Problem(
        liger("layer_norm", "LigerLayerNormFunction", EPS),
        layer_norm,
        randn(MATRIX, WIDTH, WIDTH),
        {"axes": "_ n, n, n"},
    ),
    "group_norm": Problem(
        liger("group_norm", "LigerGroupNormFunction", 4, 2, EPS),
        group_norm,
        randn((2, 4, 50), 4, 4),
        {"axes": "_ _ n"},
    ),
    "poly_norm": Problem(
        liger("poly_norm", "LigerPolyNormFunction", EPS),
        poly_norm,
        randn(MATRIX, 3, ()),
        {"mutates": "grad_output", "axes": "_ n"},
    ),
    "softmax": Problem(
        liger("softmax", "LigerSoftmaxFunction"),
        lambda x: x.softmax(-1),
        randn(MATRIX),
        {"axes": "_ n"},
    ),
    "sparsemax": Problem(
        liger("sparsemax", "LigerSparsemaxFunction", -1),
        lambda x: sparsemax(x.float()).to(x.dtype),
        randn(MATRIX),
        {"axes": "_ n"},
    ),
    "swiglu": Problem(
        liger("swiglu", "LigerSiLUMulFunction"),
        lambda a, b: F.silu(a) * b,
        randn(MATRIX, MATRIX),
        {"mutates": ("a", "b"), "axes": "_ n, _ n"},
    ),
    "geglu": Problem(
        liger("geglu", "LigerGELUMulFunction"),
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        randn(MATRIX, MATRIX),
        {"mutates": ("a", "b"), "axes": "_ n, _ n"},
    ),
    "relu_squared": Problem(
        liger("relu_squared", "LigerReLUSquaredFunction"),
        lambda x: x.relu().square(),
        randn(MATRIX),
        {"axes": "_ n"},
    ),
    "rope": Problem(
        liger_rope,
        rope,
        rope_inputs,
        {
            "mutates": ("q", "k", "grad_output[0]", "grad_output[1]"),
            "fixed": ("cos", "sin"),
            "axes": "_ heads _ _",
        },
    ),
    "cross_entropy": cross_entropy("mean"),
    "linear_cross_entropy": linear_cross_entropy("mean"),
    "kl_div": Problem(
        liger("kl_div", "LigerKLDivLossFunction"),
        lambda log_q, p: F.kl_div(log_q, p, reduction="batchmean").float(),
        distributions(torch.log_softmax, torch.softmax),
        {"gradients": "log_q"},
    ),
    "jsd": Problem(
        liger("jsd", "LigerJSDFunction"),
        jensen_shannon,
        distributions(torch.log_softmax, torch.log_softmax),
        {"gradients": "log_q"},
    ),
    "tvd": Problem(
        liger("tvd", "LigerTVDLossFunction"),
        lambda p, q: (p - q).abs().float().sum() / (2 * len(p)),
        distributions(torch.softmax, torch.softmax),
        {"gradients": "p"},
    ),
    "embedding": Problem(
        liger("experimental.embedding", "LigerEmbeddingFunction"),
        lambda table, ids: F.embedding(ids, table.float()).to(table.dtype),
        lambda: [torch.randn(10, WIDTH), torch.randint(10, (200,))],
        {"axes": "_ n"},
    ),
}
FIXES = {
    # Its backward pass of that time asks CUDA for the number of multiprocessors.
    "f4a51fb8": (
        replace(AT_HEAD["layer_norm"], options={"gradients": False, "axes": "_ n, n, n"}),
        torch.float32,
    ),
    "d7c78df1": (AT_HEAD["rope"], torch.float32),
    "05b43a14": (cross_entropy("none"), torch.float32),
    "9ac26bb8": (linear_cross_entropy("none"), torch.float32),
    # Only from 32,768 rows on does it take the kernel that was fixed. That summed just 16 rows in
    # bfloat16, which is not twice the error of plain PyTorch, so it meets "eager".
    "7d54ff88": (
        replace(
            AT_HEAD["rms_norm"],
            inputs=randn((32768, 16), 16),
            options={
                "precision": "strict",
                "mutates": "grad_output",
                "cases": ("example", "values/cancelling"),
            },
        ),
        torch.bfloat16,
    ),
    "b27b4c5f": (
        Problem(rms_norm_of_distant_rows, rms_norm, randn((3, WIDTH), WIDTH), {"gradients": False}),
        torch.float32,
    ),
}


@contextmanager
def revision(clone: Path, name: str) -> Iterator[None]:
    archive = subprocess.run(["git", "-C", clone, "archive", name, "src"], capture_output=True)
    if archive.returncode:
        sys.exit(f"cannot read {name} from {clone}: {archive.stderr.decode().strip()}")
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        sys.path.insert(0, f"{folder}/src")
        # Older revisions raise here when there is no GPU.
        vars(importlib.import_module("liger_kernel.utils"))["infer_device"] = lambda: "cpu"
        try:
            yield
        finally:
            sys.path.remove(f"{folder}/src")
            for module in [module for module in sys.modules if module.startswith("liger_kernel")]:
                del sys.modules[module]


def results(function: Callable[..., Any], inputs: list[Tensor], wanted: list[int]) -> list[Tensor]:
    """The outputs, and the gradients of the inputs at the positions `wanted`."""
    leaves = [x.clone().requires_grad_(at in wanted) for at, x in enumerate(inputs)]
    returned = function(*(leaf.clone() for leaf in leaves))
    outputs = [returned] if isinstance(returned, Tensor) else list(returned)
    found = [output.detach().clone() for output in outputs]
    if wanted:
        source = torch.Generator().manual_seed(1)
        incoming = [torch.randn(y.shape, generator=source).to(y.dtype) for y in outputs]
        found += torch.autograd.grad(outputs, [leaves[at] for at in wanted], incoming)
    return [result.double() for result in found]


def is_close(problem: Problem, inputs: list[Tensor], dtype: torch.dtype) -> bool:
    gradients, fixed = problem.options.get("gradients", True), problem.options.get("fixed", ())
    wanted = [
        at
        for at, name in enumerate(problem.reference.__code__.co_varnames[: len(inputs)])
        if inputs[at].is_floating_point() and name not in fixed and gradients in (True, name)
    ]
    with Session(Record(), fill=0).active():
        got = results(problem.kernel, inputs, wanted)
    pairs = zip(got, results(problem.reference, inputs, wanted), strict=True)
    return all(torch.allclose(a, b, TOLERANCES[dtype], TOLERANCES[dtype]) for a, b in pairs)


def judge(name: str, problem: Problem, dtype: torch.dtype, details: bool) -> None:
    torch.manual_seed(0)
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in problem.inputs()]
    options = {"gradients": True, **problem.options}
    result = verify(problem.kernel, problem.reference, *inputs, **options)
    report = result.to_json()
    if result.verdict == "none":
        close, note = "", report["reason"]
    else:
        close, note = "pass" if is_close(problem, inputs, dtype) else "fail", result.precision
    if failure := report["failure"]:
        note = f"{failure['case']}: {failure['reason']} ({result.cause})"
    cells = name, str(dtype).removeprefix("torch."), close, result.verdict, note
    print(f"| {' | '.join(cells)} |", flush=True)
    if details:
        print(f"\n{result}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("clone", type=Path)
    parser.add_argument("names", nargs="*", help="kernels or fixes; all by default")
    parser.add_argument("--details", action="store_true", help="print each result whole")
    arguments = parser.parse_args()
    names = arguments.names or [*AT_HEAD, *FIXES]
    if unknown := set(names) - {*AT_HEAD, *FIXES}:
        parser.error(f"{min(unknown)} is not one of {', '.join([*AT_HEAD, *FIXES])}")
    importlib.import_module("triton")
    print("| Kernel | dtype | allclose | verify | Level, or failure |\n|---|---|---|---|---|")
    with revision(arguments.clone, "HEAD"):
        for name in (name for name in names if name in AT_HEAD):
            for dtype in TOLERANCES:
                judge(name, AT_HEAD[name], dtype, arguments.details)
    for fix in (name for name in names if name in FIXES):
        for commit in (f"{fix}^", fix):
            with revision(arguments.clone, commit):
                judge(commit, *FIXES[fix], arguments.details)


if __name__ == "__main__":
    main()
