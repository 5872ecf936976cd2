"""Times attention on one thread of `cpu` as the context grows: whole, in a window, and in 16 bits.

python checks/attention_speed.py
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from tensorproof import kernels as tp
from tensorproof.backends import set_threads
from tensorproof.kernels.ops.attention import attention_backward

HEADS, KEY_HEADS, WIDTH, WINDOW = 8, 4, 128, 512


def least_milliseconds(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.2:
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return 1e3 * min(times)


def normal(*shape: int) -> tp.Tensor:
    return tp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32), device="cpu")


def row(step: str, keys: int) -> list[float]:
    q, sinks = normal(1, HEADS, 1 if step == "decode" else keys, WIDTH), normal(HEADS)
    k, v = (normal(1, KEY_HEADS, keys, WIDTH) for _ in "kv")
    op = partial(attention_backward, q, q) if step == "backward" else partial(tp.attention, q)
    calls = [
        partial(op, k, v, True),
        partial(op, k, v, True, window=WINDOW),
        partial(op, k, v, True, softcap=50),
        partial(op, k, v, True, sinks=sinks),
        partial(op, tp.cast(k, tp.float16), tp.cast(v, tp.float16), True),
    ]
    return [least_milliseconds(call) for call in calls]


def main() -> None:
    set_threads(1)
    print(f"Milliseconds, for {HEADS}:{KEY_HEADS} heads of {WIDTH}\n")
    print(f"| Step | Keys | Plain | Window of {WINDOW} | Cap | Sinks | float16 keys and values |")
    print("|---" * 7 + "|")
    lengths = {"decode": (1024, 8192, 65536), "prefill": (1024, 4096), "backward": (1024, 4096)}
    for step, sizes in lengths.items():
        for keys in sizes:
            print(f"| {step} | {keys:,} |", *(f"{ms:.3g} |" for ms in row(step, keys)), flush=True)


if __name__ == "__main__":
    main()
