"""A user's `llama-bench` program as a side: llama.cpp's own, or that of a fork."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tensorproof.bench.models.passages import Passage, Phase, Seconds
from tensorproof.bench.models.processes import EngineError
from tensorproof.bench.report import Report
from tensorproof.text import printable

_HELP_SECONDS = 30
# llama-bench gives these a 0 or a 1. llama-batched-bench takes them bare, or not at all.
_SWITCHES = frozenset(
    """-rtr --run-time-repack -mqkv --merge-qkv -muge --merge-up-gate-experts -rcache --rope-cache
    -thp --transparent-huge-pages -ger --grouped-expert-routing -nkvo --no-kv-offload
    """.split()  # noqa: SIM905
)


def _run(
    command: Sequence[str], seconds: float | None = None, folder: str | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=seconds,
        cwd=folder,
    )


@dataclass(frozen=True)
class Program:
    path: Path
    arguments: tuple[str, ...]
    is_ik: bool
    """ik_llama.cpp asks for decoding after a prompt with -gp, and llama.cpp with -d."""

    @classmethod
    def named(cls, text: str) -> "Program":
        """`text` is a path, which further arguments may follow. It is split, but no shell runs."""
        try:
            name, *arguments = [text] if os.path.isfile(text) else shlex.split(text) or [""]
        except ValueError as error:
            raise ValueError(f"cannot split {text!r} into arguments: {error}") from None
        name = os.path.expanduser(name)
        if not (found := shutil.which(name) or shutil.which(os.path.abspath(name))):
            raise ValueError(f"{name!r} is no program that can be run")
        try:
            usage = _run([found, "--help"], _HELP_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ValueError(f"cannot run {found}: {error}") from None
        flags = set(re.findall(r"-[\w-]+", usage.stdout + usage.stderr))
        if "--n-prompt" not in flags or not flags & {"-gp", "--n-depth"}:
            raise ValueError(
                f"{found} is no llama-bench, or too old a one: its --help must list --n-prompt, "
                f"and --n-depth or -gp{_last_words(usage) if usage.returncode else ''}"
            )
        return cls(Path(found).absolute(), tuple(arguments), "--n-depth" not in flags)

    @property
    def name(self) -> str:
        return shlex.join([*["ik"] * self.is_ik, "llama-bench", *self.arguments])


def _last_words(finished: subprocess.CompletedProcess[str]) -> str:
    lines = finished.stderr.strip().splitlines()
    said = [line for line in lines if "error" in line.lower()] or lines
    return f" (status {finished.returncode}{f': {printable(said[-1])[:200]}' if said else ''})"


def _tests_in(output: str) -> Iterator[Report]:
    """Each test's object. A fork may print other lines among them."""
    for start in re.finditer(r'\{\s*"', output):
        with suppress(ValueError):
            yield json.JSONDecoder().raw_decode(output, start.start())[0]


def _last_sample(test: Report) -> object:
    samples = test.get("samples_ns")
    return samples[-1] if isinstance(samples, list) and samples else test.get("avg_ns")


def _for_batched_bench(arguments: Sequence[str]) -> Iterator[str]:
    rest = iter(arguments)
    for argument in rest:
        if argument not in _SWITCHES or next(rest, "1") != "0":
            yield argument


class LlamaBench:
    """It loads the model anew for each turn, and reports its own times."""

    def __init__(
        self, name: str, program: Program, model: Path, threads: int, *, on_gpu: bool
    ) -> None:
        self.name, self._program = name, program
        self._common = [
            "-m",
            os.path.abspath(model),
            "-t",
            str(threads),
            *([] if on_gpu else ["-ngl", "0"]),
        ]
        self.description: Report = {"name": name, "program": str(program.path)}

    def warm(self, passage: Passage) -> None:
        """The program warms itself up."""

    def time(self, passage: Passage) -> Seconds:
        if passage.kind == "batch":
            return {"decode": self._batched(passage)}
        length, steps = str(passage.length), str(passage.steps)
        runs: list[tuple[tuple[Phase, ...], list[str]]] = []
        if self._program.is_ik:
            flags = ["-p", length if "prefill" in passage.phases else "0", "-n", "0"]
            flags += ["-gp", f"{length},{steps}"] * ("decode" in passage.phases)
            # Its warm-up reads one token, so its first prompt pays for new pages. Ours does not.
            repeats = "2" if passage.kind == "short" and "prefill" in passage.phases else "1"
            runs.append((passage.phases, [*flags, "-r", repeats]))
        else:
            # Its warm-up reads the whole prompt, which is a long time for what a long one gains.
            warming = ["--no-warmup"] * (passage.kind == "long")
            by_phase = {
                "prefill": ["-p", length, "-n", "0", *warming],
                "decode": ["-p", "0", "-n", steps, "-d", length],
            }
            runs += (((phase,), [*by_phase[phase], "-r", "1"]) for phase in passage.phases)
        seconds: Seconds = {}
        for phases, flags in runs:
            command = [*flags, "-o", "json", *self._program.arguments]
            tests = list(_tests_in(self._output(self._program.path, command)))
            seconds |= {phase: self._fastest(tests, passage, phase) for phase in phases}
        return seconds

    def _fastest(self, tests: Sequence[Report], passage: Passage, phase: Phase) -> float:
        """Arguments such as `-fa 0,1` make several tests of the same work."""
        # Each is n_prompt, n_gen and n_depth.
        work = (passage.length, 0, 0)
        if phase == "decode" and self._program.is_ik:
            work = (passage.length, passage.steps, 0)
        elif phase == "decode":
            work = (0, passage.steps, passage.length)
        times = [
            nanoseconds / 1e9
            for test in tests
            if (test.get("n_prompt"), test.get("n_gen"), test.get("n_depth", 0)) == work
            and isinstance(nanoseconds := _last_sample(test), int | float)
            and 0 < nanoseconds < 1e18
        ]
        if not times:
            raise EngineError(f"{self.name} printed no time for its {phase}")
        self.description["build"] = printable(str(tests[0].get("build_commit", "unknown")))
        return min(times) / (passage.steps if phase == "decode" else 1)

    def _batched(self, passage: Passage) -> float:
        path = self._program.path.resolve().with_name("llama-batched-bench")
        if not path.is_file():
            raise EngineError(f"{self.name} has no {path.name} beside it")
        sizes = passage.length, passage.steps, len(passage.prompts)
        flags = ["-c", (sizes[0] + sizes[1]) * sizes[2], "-npp", sizes[0], "-ntg", sizes[1]]
        flags += ["-npl", sizes[2], *_for_batched_bench(self._program.arguments)]
        # ik_llama.cpp's writes llama.log where it runs, over any file of that name.
        with tempfile.TemporaryDirectory(prefix="tensorproof-") as folder:
            output = self._output(path, list(map(str, flags)), folder)
        # Of its table's columns, the first three are the sizes and the eighth is decoding's rate.
        opening = r"\| *{} *\| *{} *\| *{} *".format(*sizes)
        found = re.search(opening + r"(?:\|[^|\n]*){4}\| *(\d+\.?\d*) *\|", output)
        if not found or not float(found[1]):
            raise EngineError(f"{path.name} printed no time for its decoding")
        return len(passage.prompts) / float(found[1])

    def _output(self, path: Path, flags: Sequence[str], folder: str | None = None) -> str:
        try:
            finished = _run([str(path), *self._common, *flags], folder=folder)
        except OSError as error:
            raise EngineError(f"{path.name} cannot be run: {error.strerror}") from None
        if finished.returncode:
            raise EngineError(f"{path.name} failed{_last_words(finished)}")
        # ik_llama.cpp prints its table of batches on standard error.
        return finished.stdout + finished.stderr
