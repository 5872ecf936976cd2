"""Which of PyTorch's ops `verify` derives a bound for, and whether PyTorch itself stays within it.

Each op runs as a reference on PyTorch's own test samples, forward and backward. Nothing is set
aside here: a sample on which PyTorch misses the bound is counted.

    python checks/aten_coverage.py [--dtype bfloat16] [--samples 6] [NAME ...]
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db

from tensorproof.conformance.verification.bounds.shadows import NoBound
from tensorproof.conformance.verification.verify.comparison import worst_ratio
from tensorproof.conformance.verification.verify.options import Options
from tensorproof.conformance.verification.verify.pairing import Pairing


def outcomes(op: Any, dtype: torch.dtype, most: int) -> Iterator[tuple[str, str]]:
    """For each sample, "within", "outside" or "no bound", and the particulars."""
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=has_gradient))
    for sample in samples[:: max(len(samples) // most, 1)][:most]:
        args, options = (sample.input, *sample.args), Options(gradients=has_gradient)
        try:
            pairing = Pairing(op.op, op.op, args, sample.kwargs, options)
        except (TypeError, ValueError):  # no tensor, a sparse one, or no gradient after all
            continue
        examiner, trial = pairing.examiner, pairing.example
        try:
            found = examiner.compared(trial, trial.plain, examiner.allowance("eager"))
        except NoBound as error:
            yield "no bound", str(error)
            continue
        if worst_ratio(found) <= 1:
            yield "within", ""
        else:
            worst = max(found, key=lambda comparison: comparison.worst)
            yield "outside", f"{worst.name} at {worst.worst:.3g} times its bound"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--samples", type=int, default=6)
    options = parser.parse_args()
    dtype, ops, samples = getattr(torch, options.dtype), Counter[str](), Counter[str]()
    warnings.simplefilter("ignore")
    for op in op_db:
        if (options.names and op.name not in options.names) or not op.supports_dtype(dtype, "cpu"):
            continue
        found = dict(every := list(outcomes(op, dtype, options.samples)))
        samples.update(status for status, _ in every)
        status = next((each for each in ("no bound", "outside", "within") if each in found), None)
        if status is not None:
            ops[status] += 1
        if status in ("no bound", "outside"):
            print(f"{op.full_name}: {status}: {found[status][:160]}", flush=True)
    print(f"ops: {dict(ops)}\nsamples: {dict(samples)}")


if __name__ == "__main__":
    main()
