"""What `tp.profile` costs when it is off and when it is on, and how well its times add up, on cpu.

python checks/profile_overhead.py [--before REVISION] [--native-before FILE] [--threads N]

Off: fresh processes of this tree and of a revision without the profiler take turns. This tree runs
twice, so the second ratio shows the noise. Both have this tree's compiled module, unless
--native-before names that revision's own.

On: a clock outside the block gives the wall time. `(other Python)` makes the rows add up to the
block's own, so the share that clocks covered is shown too, and so are the ops' rows alone, over the
time of the same work without a profile.

It fails if both runs of this tree are over 3% slower, or if the rows are more than 10% from the
wall time. Where kernels take most of the time, the other two shares must be that close too.
"""

import argparse
import json
import os
import shutil
import site
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import tensorproof as tp
from tensorproof import nn, optim

ROOT = Path(__file__).parents[1]
BEFORE = "d8afad3"
GROUPS, TURNS, ROUNDS = 4, 25, 15
MOST_OFF, TOLERANCE = 1.03, 0.1

Work = Callable[[], object]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        self.norm, self.mlp = nn.RMSNorm(width), nn.GatedMLP(width, 3 * width)
        self.attention = nn.Attention(width, 4)

    def forward(self, x: tp.Tensor, cache: nn.CacheStep | None) -> tp.Tensor:
        x = x + self.attention(self.norm(x), cache)
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, width: int, layers: int, vocabulary: int) -> None:
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.blocks = [Block(width) for _ in range(layers)]

    def forward(self, ids: tp.Tensor, cache: nn.CacheStep | None = None) -> tp.Tensor:
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, cache)
        return self.head(x)


def noise(*shape: int) -> tp.Tensor:
    return tp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def repeated(work: Work, count: int) -> Work:
    def run() -> None:
        for _ in range(count):
            work()

    return run


def chain(rows: int, width: int) -> Work:
    x, w = noise(rows, width), noise(width, width)
    return lambda: tp.softmax(tp.gelu(x @ w) * 2.0 + x).sum()


def decoding(model: Gpt, tokens: int) -> Work:
    cache, first = nn.Cache(model, 256), tp.asarray([[1]])

    @tp.capture
    def step(ids: tp.Tensor) -> tp.Tensor:
        with cache.step(1) as now:
            return tp.argmax(model(ids, now), axis=-1)

    def decode() -> None:
        cache.rewind(0)
        ids = first
        for _ in range(tokens):
            ids = step(ids)
            ids.item()

    return decode


def training(model: Gpt, rows: int) -> Work:
    ids, optimizer = tp.asarray(np.arange(rows * 64).reshape(rows, 64) % 65), optim.AdamW(model)
    loss_and_grads = nn.value_and_grad(model, lambda ids: tp.cross_entropy(model(ids), ids))

    @tp.capture
    def step(ids: tp.Tensor) -> tp.Tensor:
        loss: tp.Tensor
        loss, grads = loss_and_grads(ids)
        optimizer.update(grads)
        return loss

    return lambda: step(ids).item()


def small_work() -> dict[str, Work]:
    """Where Python takes nearly all the time, so that any added cost would show."""
    x, linear = noise(4, 8), nn.Linear(8, 8)
    replay, gradient = tp.capture(tp.exp), tp.value_and_grad(lambda x: tp.gelu(x).sum())
    return {
        "add": repeated(lambda: x + x, 500),
        "six small ops": repeated(chain(4, 8), 100),
        "a slice": repeated(lambda: x[1:], 100),
        "a small module": repeated(lambda: linear(x), 100),
        "a small gradient": repeated(lambda: gradient(x), 10),
        "a replay of one op": repeated(lambda: replay(x), 200),
        "to the device and back": repeated(lambda: tp.asarray([1.0]).item(), 50),
        "decoding, width 16": decoding(Gpt(16, 2, 65), 16),
    }


def seconds_of(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def serve() -> None:
    works = small_work()
    for _ in sys.stdin:
        least = {name: min(seconds_of(work) for _ in range(3)) for name, work in works.items()}
        print(json.dumps(least), flush=True)


def best_times(trees: list[Path]) -> list[dict[str, float]]:
    """Of a new process for each tree."""
    best: list[dict[str, float]] = [{} for _ in trees]
    with ExitStack() as stack:
        workers = []
        for tree in trees:  # Without `site`, an editable install cannot stand in for the tree.
            path = os.pathsep.join([str(tree), *site.getsitepackages()])
            command, pipe = [sys.executable, "-S", __file__, "--serve"], subprocess.PIPE
            environment = os.environ | {"PYTHONPATH": path}
            worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
            workers.append(stack.enter_context(worker))
        for _ in range(TURNS):
            for worker, times in zip(workers, best, strict=True):
                assert worker.stdin
                assert worker.stdout
                print(file=worker.stdin, flush=True)
                for name, seconds in json.loads(worker.stdout.readline()).items():
                    times[name] = min(seconds, times.get(name, seconds))
    return best


def check_off(revision: str, native_before: Path | None) -> bool:
    from tensorproof.backends.cpu import _native

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", revision, "src"], cwd=ROOT, stdout=subprocess.PIPE, check=True
        )
        subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
        old, new = Path(folder, "src"), shutil.copytree(ROOT / "src", Path(folder, "new"))
        for tree, native in ((old, native_before or _native.__file__), (new, _native.__file__)):
            shutil.copy(native, tree / "tensorproof/backends/cpu")
        groups = [best_times([old, new, new]) for _ in range(GROUPS)]

    print(f"{'Off':28}{'Over ' + revision:>14}{'Over itself':>14}")
    is_kept = True
    for name in groups[0][0]:
        before, now, again = (min(group[side][name] for group in groups) for side in range(3))
        is_slower = min(now, again) / before > MOST_OFF
        print(f"{name:28}{now / before:14.3f}{now / again:14.3f}{'  FAILED' * is_slower}")
        is_kept &= not is_slower
    return is_kept


def figures_of(work: Work) -> list[float]:
    plain = seconds_of(work)
    start = time.perf_counter()
    with tp.profile() as p:
        work()
    wall = time.perf_counter() - start
    *clocked, rest = p.rows(ceilings=False)
    covered = sum(row.seconds for row in clocked)
    in_ops = sum(row.seconds for row in clocked if row.op)
    return [(covered + rest.seconds) / wall, covered / wall, in_ops / plain, wall / plain]


def check_on() -> bool:
    # With each, whether kernels take nearly all of its time.
    works = {
        "eager, 4 x 8": (repeated(chain(4, 8), 2000), False),
        "eager, 32 x 64": (repeated(chain(32, 64), 1000), False),
        "eager, 512 x 512": (repeated(chain(512, 512), 20), True),
        "decoding, width 16": (repeated(decoding(Gpt(16, 2, 65), 200), 5), False),
        "decoding, width 512": (decoding(Gpt(512, 4, 8192), 32), True),
        "training, width 128": (repeated(training(Gpt(128, 4, 65), 12), 3), True),
    }
    print(f"\n{'On':28}{'All rows':>10}{'Clocked':>10}{'Ops':>10}{'Slowdown':>10}")
    is_kept = True
    for name, (work, is_in_kernels) in works.items():
        repeated(work, 3)()
        rounds = zip(*(figures_of(work) for _ in range(ROUNDS)), strict=True)
        *shares, slowdown = map(statistics.median, rounds)
        is_off = any(abs(share - 1) > TOLERANCE for share in shares[: 3 if is_in_kernels else 1])
        cells = "".join(f"{share:10.1%}" for share in shares)
        print(f"{name:28}{cells}{slowdown:9.2f}x{'  FAILED' * is_off}", flush=True)
        is_kept &= not is_off
    return is_kept


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--before", default=BEFORE, metavar="REVISION")
    parser.add_argument("--native-before", type=Path, metavar="FILE")
    parser.add_argument("--threads", type=int, metavar="N")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    if options.threads:
        tp.backends.set_threads(options.threads)
    sys.exit(not all([check_off(options.before, options.native_before), check_on()]))


if __name__ == "__main__":
    main()
