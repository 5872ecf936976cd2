"""The size in memory of each format of stored blocks, and the rates of its kernels.

python checks/block_formats.py [--device cpu] [--shape N K] [--weights MILLIONS] [FORMAT...]

Beside each rate is that of the same weights regrouped as 4- or 8-bit codes with float scales, the
two taking turns. Decoding goes through enough matrices to miss the caches.
"""

import argparse
import math
import time
from collections.abc import Sequence

import numpy as np

import tensorproof as tp
from tensorproof.backends import get_threads, set_threads
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.ops.block_formats import FORMATS
from tensorproof.kernels.ops.layout import copy
from tensorproof.kernels.quantized_matrix import Quantized, bytes_of
from tensorproof.kernels.regrouping import regrouped

# The upper bytes of a block's scales, and a value for them that keeps the weights ordinary.
SCALE_BYTES = {"q4_k": (1, 3), "q5_k": (1, 3), "q6_k": (209,), "mxfp4": (0,)}
SCALE_BYTES |= dict.fromkeys(("q4_0", "q5_0", "q8_0"), (1,))
SMALL_HALF, SMALL_E8M0, FLOAT8_BLOCK = 0x14, 120, 128


def random_matrix(format: str, count: int, width: int, device: str) -> tuple[Quantized, int]:
    """With the bytes that it takes in a file."""
    layout, generator = FORMATS[format], np.random.default_rng(0)
    data = generator.integers(0, 256, (count, layout.bytes_of(width)), np.uint8)
    for at in SCALE_BYTES.get(format, ()):
        data[:, at :: layout.block_bytes] = SMALL_E8M0 if format == "mxfp4" else SMALL_HALF
    if format == "e4m3":
        codes = tp.asarray(data & 0xFE, device=device)
        down, across = -(-count // FLOAT8_BLOCK), -(-width // FLOAT8_BLOCK)
        weight = Quantized.of_blocks(format, codes, tp.ones((count, across), device=device))
        return weight, data.size + 4 * down * across
    scales = None
    if format == "e2m1":
        scales = tp.full((count, width // 32), SMALL_E8M0, tp.uint8, device)
    weight = Quantized.of_blocks(format, tp.asarray(data, device=device), scales)
    return weight, data.size + (0 if scales is None else scales.size)


def best_rates(
    rivals: Sequence[Sequence[Quantized]], rows: int, activation_bits: int | None, rounds: int
) -> list[float]:
    """In billions of weights a second, times the rows of x. Each product is timed on its own."""
    first = rivals[0][0]
    values = np.random.default_rng(1).standard_normal((rows, first.shape[1]), np.float32)
    x, backend = tp.asarray(values, device=first.device), backend_for(first.device)
    # On one thread, what other processes take does not count.
    is_alone = first.device.startswith("cpu") and get_threads() == 1
    clock = time.thread_time if is_alone else time.perf_counter
    times: list[list[float]] = [[] for _ in rivals]
    for _ in range(rounds):
        for matrices, own in zip(rivals, times, strict=True):
            for matrix in matrices:
                start = clock()
                y = matrix.project(x, None, activation_bits)
                backend.synchronize()
                own.append(clock() - start)
                del y
    return [rows * math.prod(first.shape) / np.quantile(own, 0.2) / 1e9 for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(FORMATS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shape", type=int, nargs=2, default=(1024, 2048), metavar=("N", "K"))
    parser.add_argument("--weights", type=float, default=256, help="millions, for decoding")
    parser.add_argument("--rows", type=int, nargs="+", default=(1, 4, 256))
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if options.threads:
        set_threads(options.threads)
    count, width = options.shape
    size = count * width
    columns = [(rows, bits) for rows in options.rows for bits in (None, 8)]
    print("Billions of products a second, as stored / regrouped. GB/s is of the first column.")
    heads = "".join(f"{f'{rows} rows' + (' int8' if bits else ''):>16}" for rows, bits in columns)
    print(f"{'':6}{'file':>7}{'memory':>7}{'regr.':>7}{heads}{'GB/s':>7}")
    for format in options.formats:
        weight, in_file = random_matrix(format, count, width, options.device)
        forms = [weight] + [other for other in [regrouped(weight)] if other.format is None]
        copies = max(1, round(options.weights * 1e6 / size))
        rivals = [[form.map(copy) for _ in range(copies)] for form in forms]
        rates = [
            best_rates([m[: 4 if rows > 8 else None] for m in rivals], rows, bits, 4 + 40 // copies)
            for rows, bits in columns
        ]
        sizes = "".join(f"{8 * n / size:7.3f}" for n in (in_file, *map(bytes_of, forms)))
        cells = "".join(f"{' / '.join(f'{rate:.1f}' for rate in both):>16}" for both in rates)
        rate = rates[0][0] / options.rows[0] * bytes_of(weight) / size
        print(f"{format:6}{sizes:21}{cells}{rate:7.1f}", flush=True)


if __name__ == "__main__":
    main()
