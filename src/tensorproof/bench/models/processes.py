"""An engine in a process of its own, seen from the benchmark."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tensorproof.bench.models import engines
from tensorproof.bench.models.passages import Passage, Seconds
from tensorproof.bench.ops.workloads import Array

# An idle thread pool spins for up to this long, on the cores that the next side needs.
_SETTLING_SECONDS = 0.2
# A prompt's length is run, recorded and made ready for replay, in a call each.
WARMING_CALLS = 3


class EngineError(ValueError):
    """An engine's process ended. The message holds its last words."""


class EngineProcess:
    def __init__(self, name: str, kind: str, **settings: object) -> None:
        self.name = name
        # -P, or this folder's modules would hide the libraries' own of the same names.
        self._command = [sys.executable, "-P", engines.__file__, kind, json.dumps(settings)]
        self._process: subprocess.Popen[str] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._records = kind != "llama.cpp"

    def start(self, prompt: Sequence[int]) -> float:
        """Start it anew. Returns the seconds until it has the token that follows `prompt`."""
        self.stop()
        began = time.perf_counter()
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=self._log, text=True
        )
        self.ask("time", [prompt], 0)
        return time.perf_counter() - began

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def ask(self, *request: object) -> Any:
        assert self._process
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):  # It has ended, and the rest says why.
            print(json.dumps(request), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        status = self._process.wait()
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().splitlines()
        cause = said[-1] if said and status > 0 else f"it ended with the status {status}"
        raise EngineError(f"{self.name} failed: {cause}")

    def _begin(self, passage: Passage, read: int, taken: int) -> None:
        """The start of a text as long as the passage, so that a cache kept by its size stays."""
        prompts = [prompt[:read] for prompt in passage.prompts]
        self.ask("begin", prompts, passage.length + passage.steps + 1 - len(prompts[0]), taken)

    def warm(self, passage: Passage) -> None:
        """A long prompt warms its own later parts, and reading it twice would double the wait."""
        if self._records and passage.kind == "short" and "prefill" in passage.phases:
            for _ in range(WARMING_CALLS):
                self._begin(passage, passage.length, 2)
        else:
            self._begin(passage, 2, 1 + min(WARMING_CALLS, passage.steps))

    def time(self, passage: Passage) -> Seconds:
        time.sleep(_SETTLING_SECONDS)
        self._begin(passage, 2, 1)
        prefill, step = self.ask("time", passage.prompts, passage.steps)
        return {"prefill": prefill, "decode": step}

    def logits(self, parts: Sequence[Sequence[int]], folder: Path) -> Array:
        self.ask("logits", parts, str(folder / "logits.npy"))
        with (folder / "logits.npy").open("rb") as file:
            return np.stack([np.load(file) for _ in parts])
