"""How often a sound kernel has an element outside the bounds of `verify`.

The kernels are plain PyTorch, which makes every rounding that "eager" allows, and the fused ones of
the tests. The reference's own error excuses nothing here, so each element counts.

    python checks/false_alarms.py [--seeds 20]
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorproof.conformance.verification.verify.examiner import Fault
from tensorproof.conformance.verification.verify.options import Options
from tensorproof.conformance.verification.verify.pairing import Pairing

Function = Callable[..., Any]


def block(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    hidden = F.relu(F.layer_norm(x, x.shape[-1:]) @ up)
    return (x + hidden @ down).log_softmax(-1)


def image(x: Tensor, weight: Tensor) -> Tensor:
    return F.max_pool2d(F.silu(F.conv2d(x, weight)) * 0.3 + 0.1, 2).tanh()


def pairs(dtype: torch.dtype) -> Iterator[tuple[str, Function, Function, Any]]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    for name, kind in import_module("verify.fused").KINDS.items():
        yield f"{name}, plain", kind.reference, kind.reference, kind.inputs(dtype)
        yield f"{name}, fused", kind.sound, kind.reference, kind.inputs(dtype)
    for function, shapes in (
        (block, [(128, 64), (64, 128), (128, 64)]),
        (image, [(2, 4, 24, 24), (8, 4, 3, 3)]),
    ):
        inputs = [(torch.randn(shape) / 3).to(dtype) for shape in shapes]
        yield f"{function.__name__}, plain", function, function, inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=20)
    seeds = parser.parse_args().seeds
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        elements = outside = cases = 0
        for seed in range(seeds):
            torch.manual_seed(seed)
            for name, kernel, reference, inputs in pairs(dtype):
                pairing = Pairing(kernel, reference, inputs, {}, Options(gradients=True, seed=seed))
                examiner, trial = pairing.examiner, pairing.example
                outcome = examiner.call(trial)
                assert not isinstance(outcome, Fault), outcome
                cases += 1
                for found in examiner.compared(trial, outcome, examiner.allowance("eager")):
                    elements += int(found.bound.isfinite().sum())
                    outside += int(found.wrong.sum())
                    if found.worst > 1:
                        print(f"  {name}, seed {seed}: {found.name} at {found.worst:.2f}")
        print(f"{dtype}: {outside} of {elements:,} elements outside, in {cases} cases", flush=True)


if __name__ == "__main__":
    main()
