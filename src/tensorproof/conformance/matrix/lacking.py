"""What a half-finished back end has yet to register."""

from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.dtypes import ALL
from tensorproof.kernels.backend import Backend
from tensorproof.kernels.op import OPS

# These need a kernel, and have no contract of their own to give their dtypes.
_INTERNAL = {"copy": ALL, "write": ALL, "iota": ("int64",)}


def required_kernels() -> dict[str, tuple[str, ...]]:
    """Each op that has no body to fall back on, with its dtypes."""
    # The body of reshape only copies what no view can express, and then needs the view.
    names = (name for name, op in OPS.items() if op.body is None or name == "reshape")
    return {name: tuple(_INTERNAL.get(name) or CONTRACTS[name].dtypes) for name in names}


def lacking_kernels(backend: Backend) -> dict[str, list[str]]:
    """The dtypes of each required op for which the back end has no builder."""
    served = {(op, str(dtype)) for op, dtype, _ in backend.table.rows}
    lacking = {
        op: [dtype for dtype in ALL if dtype in dtypes and (op, dtype) not in served]
        for op, dtypes in required_kernels().items()
    }
    return {op: dtypes for op, dtypes in lacking.items() if dtypes}
