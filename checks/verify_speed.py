"""How long `verify` takes on sound kernels of typical sizes, in bfloat16.

python checks/verify_speed.py
"""

import statistics
import sys
from importlib import import_module
from pathlib import Path

import torch

from tensorproof.conformance import verify

SHAPES: dict[str, list[tuple[int, ...]]] = {
    "add_rms_norm": [(256, 4096), (256, 4096), (4096,)],
    "swiglu": [(256, 4096), (256, 4096)],
    "linear_cross_entropy": [(256, 256), (4096, 256)],
    "attention": [(1, 4, 512, 64)] * 3,
    "split_k": [(512, 2048), (2048, 512)],
    "softmax": [(1024, 1024)],
}
TURNS = 3


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    torch.manual_seed(0)
    for name, kind in import_module("verify.fused").KINDS.items():
        inputs = [torch.randn(shape, dtype=torch.bfloat16) for shape in SHAPES[name]]
        if name == "linear_cross_entropy":
            inputs = [inputs[0], inputs[1] / 16, torch.randint(4096, (256,))]
        for gradients in (False, True):
            results = [
                verify(kind.sound, kind.reference, *inputs, gradients=gradients)
                for _ in range(TURNS)
            ]
            seconds = statistics.median(result.to_json()["seconds"] for result in results)
            print(
                f"{name}, gradients={gradients}: {results[0].verdict} in {seconds:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
