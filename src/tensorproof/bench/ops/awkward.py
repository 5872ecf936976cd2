"""Calls off a model's main path, where a kernel tuned for that path alone loses to PyTorch."""

from dataclasses import replace

from tensorproof.bench.ops import workloads as w
from tensorproof.bench.ops.catalog import CATALOG
from tensorproof.bench.ops.catalog.entry import Request
from tensorproof.bench.ops.workloads import Operand, Shape, Workload, label
from tensorproof.kernels.dtypes import as_dtype

_SMALL, _SQUARE = (8, 16), (1024, 1024)


def from_catalog(op: str, shape: Shape, *dtypes: str, **settings: str) -> list[Workload]:
    built = CATALOG[op].build(Request(op, shape, as_dtype(dtypes[0]), settings=settings))
    return [replace(one, dtypes=dtypes) for one in (built if isinstance(built, list) else [built])]


AWKWARD = (
    Workload(
        "subscript",
        f"{label(*_SMALL)} [2]",
        (Operand(_SMALL),),
        ours=lambda x: x[2],
        peer=lambda torch, x: x[2],
        exact=True,
        is_view=True,
        dtypes=("float32", "bfloat16", "float64"),
    ),
    Workload(
        "add",
        f"{label(*_SQUARE)} both transposed",
        (Operand(_SQUARE),) * 2,
        ours=lambda x, y: x.T + y.T,
        # PyTorch would leave its result transposed, and ours is dense.
        peer=lambda torch, x, y: (x.T + y.T).contiguous(),
        dtypes=("float32", "bfloat16", "float64"),
    ),
    *from_catalog("mean", (32, 64, 56, 56), "float32", "float64", axis="0,2,3"),
    Workload(
        "pow",
        f"{label(*_SQUARE)} ** 2",
        (Operand(_SQUARE),),
        ours=lambda x: x**2,
        peer=lambda torch, x: x**2,
        dtypes=("float32", "bfloat16"),
    ),
    *from_catalog("take_along_axis", _SQUARE, "float32", "bfloat16", count="64"),
    *(
        replace(workload, dtypes=("bfloat16",))
        for workload in (
            w.linear(2048, 2048, 2048),
            w.matmul(1024, 1024, 1024),
            w.batched_matmul(16, 512, 512, 512),
        )
    ),
    *from_catalog("gelu", _SQUARE, "bfloat16"),
    *from_catalog("cast", _SQUARE, "bfloat16", to="float32"),
    *(one for op in ("exp", "tanh", "sin") for one in from_catalog(op, _SQUARE, "float64")),
    *from_catalog("softmax", _SQUARE, "float64", axis="0"),
    *from_catalog("cumsum", _SQUARE, "float64"),
    *from_catalog("sum", (262144, 4), "float64", axis="1"),
    *from_catalog("concat", _SQUARE, "float64"),
    Workload(
        "multiply",
        f"{label(*_SMALL)} * 2.5",
        (Operand(_SMALL),),
        ours=lambda x: x * 2.5,
        peer=lambda torch, x: x * 2.5,
        dtypes=("float64",),
    ),
)
