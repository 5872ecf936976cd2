"""Times decoding, prefill and training beside an earlier release, the two taking turns.

python checks/release_speed.py OTHER_PYTHON TEXT [--rounds N] [--only WORD]

OTHER_PYTHON is an interpreter that imports that release, and TEXT a text of some 100 kB or more to
train on. Both sides run this file, on documented names alone. A ratio is that release's time over
ours, as the median of the rounds.
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PROMPT = "The ferry left at seven, and by noon the wind had turned. " * 18
NEW_TOKENS = 64

Seconds = dict[str, float]


def serve(name: str) -> None:
    """Answers each line with the times of one generation. The first is the load's."""
    began = time.perf_counter()
    from tensorproof.models import load

    model = load(name, "cpu")
    model.generate("A", max_tokens=1)
    print(json.dumps({"start": time.perf_counter() - began}), flush=True)
    for number, _ in enumerate(sys.stdin):
        # Most real prompts have a length that has not come before, and that is not replayed.
        fresh = model.stream(PROMPT + " a" * (number + 1), max_tokens=NEW_TOKENS, temperature=0)
        next(fresh.by_token())
        fresh.close()
        text = model.stream(PROMPT, max_tokens=NEW_TOKENS, temperature=0)
        list(text)
        seconds = {"prefill": text.prefill_seconds, "new prefill": fresh.prefill_seconds}
        seconds["decoding"] = text.decode_seconds / (len(text.tokens) - 1)
        print(json.dumps(seconds), flush=True)
        del fresh, text


def in_turns(sides: list[Callable[[], Seconds]], rounds: int) -> Iterator[str]:
    """The side that goes first alternates."""
    times: list[list[Seconds]] = [[], []]
    for number in range(rounds):
        for side in (number % 2, 1 - number % 2):
            times[side].append(sides[side]())
    for phase in times[0][0]:
        theirs, ours = ([seconds[phase] for seconds in side] for side in times)
        low, ratio, high = statistics.quantiles(a / b for a, b in zip(theirs, ours, strict=True))
        medians = (f"{1000 * statistics.median(side):.2f} ms" for side in (theirs, ours))
        spread = f"quartiles {low:.3f} and {high:.3f}"
        yield f"{phase}: {' then, '.join(medians)} now; {ratio:.3f}x, {spread}"


def generation(pythons: list[str], name: str, rounds: int) -> Iterator[str]:
    def start(python: str) -> "subprocess.Popen[str]":
        command, pipe = [python, __file__, "--serve", name], subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def answer(worker: "subprocess.Popen[str]", ask: bool = True) -> Seconds:
        assert worker.stdin is not None
        assert worker.stdout is not None
        if ask:
            print(file=worker.stdin, flush=True)
        seconds: Seconds = json.loads(worker.stdout.readline())
        return seconds

    def cold(python: str) -> Seconds:
        with start(python) as worker:
            return answer(worker, ask=False)

    yield from in_turns([partial(cold, python) for python in pythons], max(3, rounds // 4))
    with start(pythons[0]) as theirs, start(pythons[1]) as ours:
        for ask in (False, True, True, True):  # A step is run, recorded and built, in three calls.
            answer(theirs, ask), answer(ours, ask)
        yield from in_turns([partial(answer, theirs), partial(answer, ours)], rounds)


def command(python: str, *arguments: object) -> list[str]:
    return [python, "-m", "tensorproof", *map(str, arguments), "--device", "cpu"]


@contextmanager
def paused_run(python: str, arguments: list[object], steps: int) -> Iterator[Callable[[], Seconds]]:
    """A long run that goes on only for its turn, of `steps` lines in its log.

    A shared machine drifts by a tenth between two whole runs, and little between two such turns.
    """
    with tempfile.TemporaryDirectory() as name:
        log = Path(name, "out", "log.jsonl")
        endless = ["--steps", 10**6, "--held-out", 0, "--out", log.parent]
        run = subprocess.Popen(command(python, *arguments, *endless), stderr=subprocess.DEVNULL)

        def logged() -> int:
            return log.read_bytes().count(b"\n") if log.exists() else 0

        def wait_for(lines: int) -> tuple[int, float]:
            goal = logged() + lines
            while (now := logged()) < goal:
                if run.poll() is not None:
                    sys.exit(f"{python} ended its run with status {run.returncode}")
                time.sleep(0.002)
            return now, time.perf_counter()

        def turn() -> Seconds:
            run.send_signal(signal.SIGCONT)
            (first, began), (last, ended) = wait_for(2), wait_for(steps)
            run.send_signal(signal.SIGSTOP)
            return {"step": (ended - began) / (last - first)}

        try:
            turn()  # which records the step
            yield turn
        finally:
            run.kill()
            run.wait()


def training(pythons: list[str], arguments: list[object], steps: int, rounds: int) -> Iterator[str]:
    with ExitStack() as stack:
        sides = [stack.enter_context(paused_run(python, arguments, steps)) for python in pythons]
        yield from in_turns(sides, rounds)


def main(other: str, text: Path, rounds: int, only: str) -> None:
    pythons = [other, sys.executable]
    with tempfile.TemporaryDirectory() as name:
        small = Path(name, "small")

        def at_4_bits() -> Iterator[str]:
            convert = command(other, "convert", SMOLLM, "--bits", 4, "--out", small)
            subprocess.run(convert, check=True, capture_output=True)
            return generation(pythons, str(small), rounds)

        trained = partial(training, pythons, rounds=rounds)
        works: dict[str, Callable[[], Iterator[str]]] = {
            "GPT-2": partial(generation, pythons, GPT2, rounds),
            "SmolLM2": partial(generation, pythons, SMOLLM, rounds),
            "SmolLM2 at 4 bits": at_4_bits,
            "train": partial(trained, ["train", text], 20),
            "train llama": partial(trained, ["train", text, "--family", "llama"], 20),
            "finetune SmolLM2": partial(trained, ["finetune", SMOLLM, text, "--context", 64], 2),
        }
        for title, work in works.items():
            for line in work() if only in title else ():
                print(f"{title}, {line}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2])
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("other")
        parser.add_argument("text", type=Path)
        parser.add_argument("--rounds", type=int, default=24)
        parser.add_argument("--only", default="")
        main(**vars(parser.parse_args()))
