"""`verify` on KernelBench's levels 1 and 2 at reduced sizes, beside KernelBench's own `allclose`.

    python checks/kernelbench.py CHECKOUT {itself,compiled,mutants} [--dtype bfloat16] [--only 2/14]

`itself` takes each reference for its own kernel, `compiled` takes torch.compile of every fourth,
and `mutants` takes seeded mutations of each that change its result in float64.
"""

import argparse
import copy
import random
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from mutations import mutated, mutations
from torch import Tensor

from tensorproof.conformance import VerifyResult, verify
from tensorproof.conformance.verification.command.problem import reduced_sizes
from tensorproof.conformance.verification.command.source_file import SourceFile

# KernelBench's own: the relative and the absolute tolerance, and the number of draws of inputs.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2, torch.float16: 1e-2}
DRAWS = 5


class _WideAvgPool3d(torch.nn.AvgPool3d):
    """On a CPU torch has none in 16 bits, and here the reference has to run as a kernel too."""

    def forward(self, input: Tensor) -> Tensor:
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        return super().forward(wide).to(input.dtype)


class Problem:
    def __init__(self, path: Path, dtype: torch.dtype, elements: int) -> None:
        file = SourceFile(path)
        self.name, self.dtype = f"{path.parent.name[-1]}/{path.stem}", dtype
        self._module = file.run(reduced_sizes(file, elements).sizes)
        torch.manual_seed(0)
        self.model = self._module.Model(*self._module.get_init_inputs()).to(dtype)
        for part in self.model.modules():  # With dropout on, there is no one right answer.
            if isinstance(part, torch.nn.Dropout):
                part.eval()
            elif isinstance(part, torch.nn.AvgPool3d):
                part.__class__ = _WideAvgPool3d

    def inputs(self, seed: int = 0) -> list[Any]:
        torch.manual_seed(seed)
        return _floats_changed(self._module.get_inputs(), lambda x: x.to(self.dtype))

    @torch.no_grad()
    def is_close(self, kernel: Callable[..., Tensor]) -> bool:
        tolerance = TOLERANCES[self.dtype]
        pairs = (
            (kernel(*self.inputs(seed)), self.model(*self.inputs(seed))) for seed in range(DRAWS)
        )
        return all(torch.allclose(*pair, rtol=tolerance, atol=tolerance) for pair in pairs)

    @torch.no_grad()
    def mutants(self) -> Iterator[tuple[str, torch.nn.Module]]:
        """In a seeded order, those that run, keep the result's form, and change it in float64."""
        found = list(mutations(copy.deepcopy(self.model), self.inputs()))
        random.Random(self.name).shuffle(found)
        wide = copy.deepcopy(self.model).double()
        example = _floats_changed(self.inputs(), Tensor.double)
        probes = [example, _floats_changed(example, torch.randn_like)]
        wanted, own = [wide(*inputs) for inputs in probes], self.model(*self.inputs())
        for mutation in found:
            mutant = mutated(copy.deepcopy(self.model), mutation)
            try:
                narrow = mutant(*self.inputs())
                got = [copy.deepcopy(mutant).double()(*inputs) for inputs in probes]
            except Exception:  # It does not apply to that call.
                continue
            if isinstance(narrow, Tensor) and (narrow.shape, narrow.dtype) == (
                own.shape,
                own.dtype,
            ):
                pairs = zip(got, wanted, strict=True)
                if any(not torch.allclose(a, b, 1e-9, 1e-12, equal_nan=True) for a, b in pairs):
                    yield str(mutation), mutant


def _floats_changed(inputs: list[Any], change: Callable[[Tensor], Tensor]) -> list[Any]:
    return [change(x) if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs]


def kernels(problem: Problem, part: str, count: int) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    if part == "itself":
        yield "", copy.deepcopy(problem.model), {}
    elif part == "compiled":
        torch.compiler.reset()
        # Each layout and each batch would be compiled anew.
        yield "", torch.compile(copy.deepcopy(problem.model)), {"skip": ["layout", "batch"]}
    else:
        yield from ((label, mutant, {}) for label, mutant in islice(problem.mutants(), count))


def tally(result: VerifyResult, counts: Counter[str]) -> None:
    counts[f"verify: {result.verdict}"] += 1
    counts["no worse than an inexact reference"] += any("no worse" in w for w in result.warnings)
    counts["the example is like zeros"] += any("example inputs" in w for w in result.warnings)
    for case in result.to_json()["cases"]:
        counts["cases"] += 1
        is_aside = case["status"] == "set-aside"
        counts["cases set aside"] += is_aside
        counts["cases set aside, as PyTorch misses the bound"] += is_aside and "off" in case["note"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("part", choices=["itself", "compiled", "mutants"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--elements", type=int, default=1 << 16, help="the size to reduce to")
    parser.add_argument("--mutants", type=int, default=6, help="for each problem")
    parser.add_argument("--only", nargs="+", metavar="LEVEL/NUMBER", help="these, in full")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    paths = {
        f"{level}/{int(path.name.partition('_')[0])}": path
        for level in (1, 2)
        for path in (options.checkout / "KernelBench" / f"level{level}").glob("*.py")
    }
    if not paths:
        parser.error(f"{options.checkout} has no KernelBench/level1")
    names = sorted(paths, key=lambda name: [int(part) for part in name.split("/")])
    counts, seconds = Counter[str](), []
    for name in options.only or names[:: 4 if options.part == "compiled" else 1]:
        problem = Problem(paths[name], getattr(torch, options.dtype), options.elements)
        for label, kernel, chosen in kernels(problem, options.part, options.mutants):
            result = verify(kernel, problem.model, *problem.inputs(), **chosen)
            is_close = problem.is_close(kernel)
            tally(result, counts)
            counts[f"allclose: {'pass' if is_close else 'fail'}"] += 1
            seconds.append(result.to_json()["seconds"])
            is_unexpected = result.verdict != ("fail" if options.part == "mutants" else "pass")
            print(f"{problem.name} {label}: {result.verdict}, allclose {is_close}", flush=True)
            if is_unexpected or options.only:
                print("    " + str(result).replace("\n", "\n    "), flush=True)
    print(*(f"{name}: {count}" for name, count in sorted(counts.items())), sep="\n")
    print(f"seconds: median {statistics.median(seconds):.1f}, most {max(seconds):.1f}")


if __name__ == "__main__":
    main()
