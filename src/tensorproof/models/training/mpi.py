"""Ranks that an MPI launcher started."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof.extras import install_hint
from tensorproof.models.training.launchers import Launch
from tensorproof.models.training.ranks import Ranks, Tensors

# Large enough that a message's latency is lost in it, and small beside the model.
BUCKET_BYTES = 2**25


class FailedElsewhereError(Exception):
    """Another rank has failed, and says why."""

    def __str__(self) -> str:
        return "another rank has failed, and says why"


def _finalize(mpi: Any, has_failed_together: bool) -> None:
    """Not if the program has since failed on this rank alone, since the others may never come."""
    if not mpi.Is_finalized() and (has_failed_together or not hasattr(sys, "last_value")):
        mpi.Finalize()


def buckets(tensors: Tensors, most_bytes: int) -> Iterator[Tensors]:
    bucket: Tensors = {}
    held = 0
    for name, tensor in tensors.items():
        size = tensor.size * tensor.dtype.itemsize
        if bucket and held + size > most_bytes:
            yield bucket
            bucket, held = {}, 0
        bucket[name], held = tensor, held + size
    yield bucket


class MpiRanks(Ranks):
    def __init__(self, launch: Launch) -> None:
        alone = f"For a run of one process, unset {launch.sign}"
        try:
            import mpi4py

            # Finalizing waits for the others. A rank that fails alone must just exit, which makes
            # the launcher end them.
            mpi4py.rc.finalize = False
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise OSError(
                f"training under a launcher needs mpi4py and an MPI library ({install_hint('mpi')}"
                f"): {str(error).splitlines()[0]}. {alone}"
            ) from error
        self._mpi: Any = MPI
        self._world: Any = MPI.COMM_WORLD
        self.index, self.count = self._world.Get_rank(), self._world.Get_size()
        if self.count < launch.least:
            raise OSError(
                f"{launch.sign} tells of {launch.least} processes or more, but MPI joins "
                f"{self.count}. Use the mpiexec of the MPI that mpi4py uses, or give srun the "
                f"--mpi that fits it. {alone}"
            )
        self.has_failed_together = False
        machine = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.index_on_machine = machine.Get_rank()
        # A launcher that binds its ranks gives them different cores.
        first_core = min(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
        sharers = machine.Split(first_core)
        self.sharing_cores = sharers.Get_size()
        for communicator in (sharers, machine):
            communicator.Free()

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Around a run. MPI cannot start twice, so it is finalized only when the process ends."""
        atexit.unregister(_finalize)
        try:
            yield
        except Exception:
            if self.has_failed_together:
                atexit.register(_finalize, self._mpi, True)
            raise
        atexit.register(_finalize, self._mpi, False)

    def _reduced(self, values: Any, how: Any) -> Any:
        self._world.Allreduce(self._mpi.IN_PLACE, values, how)
        return values

    def add_numbers(self, number: float) -> float:
        return float(self._reduced(np.array([number], np.float64), self._mpi.SUM)[0])

    def add_tensors(self, tensors: Tensors) -> Tensors:
        sums = {}
        for bucket in buckets(tensors, BUCKET_BYTES):
            flat = tp.concat([tp.reshape(tensor, (tensor.size,)) for tensor in bucket.values()])
            total = tp.asarray(self._reduced(flat.numpy(), self._mpi.SUM), device=flat.device)
            at = 0
            for name, tensor in bucket.items():
                sums[name] = tp.reshape(total[at : at + tensor.size], tensor.shape)
                at += tensor.size
        return sums

    def agree(self, digest: bytes) -> bool:
        own = np.frombuffer(digest, np.uint8)
        least, most = (self._reduced(own.copy(), how) for how in (self._mpi.MIN, self._mpi.MAX))
        return bool((least == most).all())

    def _first_to_fail(self, has_failed: bool) -> int:
        own = np.array([self.index if has_failed else self.count])
        first = int(self._reduced(own, self._mpi.MIN)[0])
        self.has_failed_together = first < self.count
        return first

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self._first_to_fail(True) == self.index:
                raise
            raise FailedElsewhereError from None
        if self._first_to_fail(False) < self.count:
            raise FailedElsewhereError
