"""Keeping a kernel from torch.compile compiled, however many layouts and sizes it meets."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo

_NO_LIMIT = 1 << 16


@contextmanager
def always_compiled() -> Iterator[None]:
    """Past its limit of recompilations, Dynamo would run the uncompiled function, and that pass."""
    dynamo: Any = torch._dynamo
    graphs = dynamo.utils.counters["stats"]["unique_graphs"]
    try:
        with dynamo.config.patch(recompile_limit=_NO_LIMIT, accumulated_recompile_limit=_NO_LIMIT):
            yield
    finally:
        # Otherwise our graphs would use up that limit for the user's own calls.
        if dynamo.utils.counters["stats"]["unique_graphs"] > graphs + 1:
            dynamo.reset_code_caches()
