"""PyTorch's calls, each compiled alone by `torch.compile` with its default back end, Inductor."""

from dataclasses import replace

from tensorproof.conformance.audit.adapter import Compiler, Sample
from tensorproof.conformance.audit.causes import Cause
from tensorproof.conformance.audit.libraries import torch as eager
from tensorproof.conformance.matrix.arrays import Arrays
from tensorproof.kernels.errors import DeviceError


class _Compiled(eager.TorchArrays):
    name = "torch.compile"


def _probe(arrays: Arrays) -> None:
    """This also builds the headers that all kernels share, outside any case's time limit."""
    torch = arrays.module
    compiled = torch.compile(lambda x: x + int(torch.compiler.is_compiling()), fullgraph=True)
    try:
        was_compiled = compiled(torch.zeros(1, device=arrays.device)).item()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise DeviceError(f"torch.compile does not work here: {cause}") from None
    if not was_compiled:
        raise DeviceError(
            "torch.compile is turned off here; unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE"
        )


_GRAPH_BREAK = Cause(
    "differs",
    "a call that reads a tensor's value breaks the graph",
    "`torch.compile` would run it partly in eager mode, so those cases are not run.",
)

ADAPTER = replace(
    eager.ADAPTER,
    arrays=_Compiled,
    title="torch.compile",
    refusals={"(?i)data.dependent|dynamic shape operator": _GRAPH_BREAK, **eager.ADAPTER.refusals},
    # The workers already fill the cores, so none gets a pool of compilers.
    environment={"TORCHINDUCTOR_COMPILE_THREADS": "1"},
    sample=Sample(
        dtypes={
            "values": ("bfloat16",),
            "overflow": ("int32", "float32"),
            "special": ("float32",),
            "gradient": ("float32",),
        },
        cases={},
    ),
    # After a reset no limit on recompiling is in reach, and shapes are static as in a first call.
    # With `fullgraph`, whatever would fall back to eager mode is an error.
    compiler=Compiler(
        eager.ADAPTER, "torch.compiler.reset()\nf = torch.compile(f, fullgraph=True)", _probe
    ),
)
