"""The products by experts on `cpu`, beside one dense product of as many bytes and operations.

python checks/experts.py [THREADS]

The sizes are those of one projection of Qwen3-30B-A3B, with a quarter of its experts. A step takes
other experts each time, so that the weights come from memory.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import count
from time import perf_counter

import numpy as np

import tensorproof as tp
from tensorproof.backends import set_threads
from tensorproof.conformance.contracts import blocks_cases
from tensorproof.kernels.ops.experts import expert_matmul_backward
from tensorproof.kernels.quantized_matrix import Quantized, Weight, bytes_of

EXPERTS, CHOICES, N, K = 32, 8, 768, 2048
RNG = np.random.default_rng(0)


def stacks() -> Iterator[tuple[str, Weight]]:
    """Each as one matrix."""
    rows = EXPERTS * N
    floats = tp.asarray(RNG.random((rows, K), np.float32), device="cpu")
    yield "float32", floats
    yield "bfloat16", tp.cast(floats, tp.bfloat16)
    codes = tp.asarray(RNG.integers(0, 2**32, (rows, K // 8), np.uint32), device="cpu")
    yield "4-bit", Quantized(codes, tp.ones((rows, K // 32), tp.float16, "cpu"), None, 4)
    for name in ("q4_k", "e2m1"):
        parts = (part.draw(RNG).values for part in blocks_cases.matrix(name, rows, K))
        yield name, Quantized.of_blocks(name, *(tp.asarray(part, device="cpu") for part in parts))


def least_seconds(runs: int, *calls: Callable[[int], object]) -> list[float]:
    """They take turns, and each gets the number of its call."""
    best, turn = [float("inf")] * len(calls), count()
    for _ in range(runs):
        for place, call in enumerate(calls):
            number, start = next(turn), perf_counter()
            call(number)
            best[place] = min(best[place], perf_counter() - start)
    return best


def by_experts(stack: Weight, x: tp.Tensor, experts: tp.Tensor) -> tp.Tensor:
    if isinstance(stack, Quantized):
        return stack.project_by_experts(x, experts, EXPERTS)
    return tp.expert_matmul(x, tp.reshape(stack, (EXPERTS, N, K)), experts)


def dense(stack: Weight, x: tp.Tensor) -> tp.Tensor:
    return stack.project(x) if isinstance(stack, Quantized) else x @ stack.T


def routed(tokens: int) -> tuple[tp.Tensor, tp.Tensor]:
    experts = RNG.random((tokens, EXPERTS)).argsort(1)[:, :CHOICES]
    x = RNG.standard_normal((tokens, K), np.float32)
    return tp.asarray(x, device="cpu"), tp.asarray(experts, device="cpu")


def report(name: str, stack: Weight) -> None:
    quarters = EXPERTS // CHOICES
    runs = [tp.arange(CHOICES, device="cpu")[None] + CHOICES * n for n in range(quarters)]
    parts = [stack[n * CHOICES * N : (n + 1) * CHOICES * N] for n in range(quarters)]
    (row, _), (rows, experts) = routed(1), routed(128)
    step = least_seconds(
        40,
        lambda n: by_experts(stack, row, runs[n % quarters]),
        lambda n: dense(parts[n % quarters], row),
    )
    each = rows[: len(rows) // quarters]
    chunk = least_seconds(
        4, lambda _: by_experts(stack, rows, experts), lambda _: dense(stack, each)
    )
    rates = [bytes_of(parts[0]) / seconds / 1e9 for seconds in step]
    rates += [2 * experts.size * N * K / seconds / 1e9 for seconds in chunk]
    print(f"| {name} | " + " | ".join(f"{rate:.1f}" for rate in rates) + " |", flush=True)


def main() -> None:
    if len(sys.argv) > 1:
        set_threads(int(sys.argv[1]))
    print("| Weights | One token, GB/s | Dense | 128 tokens, GFLOP/s | Dense |")
    print("|---|---|---|---|---|")
    for name, stack in stacks():
        report(name, stack)
    x, experts = routed(256)
    g = tp.ones((*experts.shape, N), device="cpu")
    left, right = tp.reshape(g, (EXPERTS, -1, N)).mT, x[: experts.size // EXPERTS]
    seconds = least_seconds(
        4, lambda _: expert_matmul_backward(g, x, experts, EXPERTS), lambda _: left @ right
    )
    ours, batched = (2 * g.size * K / each / 1e9 for each in seconds)
    print(f"\nThe weights' gradient for 256 tokens: {ours:.1f} GFLOP/s, and batched {batched:.1f}")


if __name__ == "__main__":
    main()
