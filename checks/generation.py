"""Times what generation adds to a model's steps. docs/bench/measurements.md has the figures.

python checks/generation.py {sampling,forcing,length} [MODEL] [--device D]
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast
from unittest import mock

import numpy as np

from tensorproof.models import Model, load
from tensorproof.models.generation.constraints import Constraint
from tensorproof.models.generation.decoder import Decoder
from tensorproof.models.generation.logprobs import Rater
from tensorproof.models.generation.options import Options, Request
from tensorproof.models.generation.penalties import Tally

QUESTION = "Describe Ada Lovelace, a mathematician of 36 from London, in JSON."
FIELDS = {
    "first_name": {"type": "string", "maxLength": 20},
    "last_name": {"type": "string", "maxLength": 20},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "home_city": {"type": "string", "maxLength": 20},
    "is_student": {"type": "boolean"},
    "account_type": {"enum": ["free", "standard", "premium"]},
}
PERSON = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {},
    {"temperature": 0.8, "top_k": 50},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 3, "top_p": 0.9},
    {"min_p": 0.05},
    {"temperature": 0.8, "top_k": 50, "repetition_penalty": 1.1, "presence_penalty": 0.5},
]
LENGTH, PARTS = 2000, 4
LEAST_GAIN, MOST_GROWTH = 1.5, 1.25


def median_seconds(work: Callable[[], object], times: int) -> float:
    samples = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def sampling(model: Model) -> None:
    logits = model([model.encode("The ferry left at seven, and the")])[:, -1]
    mask = np.random.default_rng(0).bytes(-(-logits.size // 8))
    for settings in SETTINGS:
        request = Request.of(cast(Options, settings))
        tallies = [] if request.penalties.are_off else [Tally(request.penalties, range(1000))]
        draw = partial(request.sampler(model.device), logits, tallies=tallies)
        free, masked = (median_seconds(partial(draw, m), 200) for m in ((), [mask]))
        print(f"{settings}: {free * 1e6:.0f} us, and {masked * 1e6:.0f} us with a mask")
    seconds = median_seconds(partial(Rater(5, model.tokenizer), logits, [0]), 200)
    print(f"A log-probability with 5 alternatives: {seconds * 1e6:.0f} us")


def forcing(model: Model) -> None:
    """The whole call, with the prompt's prefill and the schema's compilation."""
    write = partial(model.generate, QUESTION, json_schema=PERSON, temperature=0)

    def write_singly() -> str:
        with mock.patch.object(Constraint, "forced", return_value=[]):
            return write()

    with mock.patch.object(Decoder, "feed", autospec=True, side_effect=Decoder.feed) as feed:
        text, passes = write(), feed.call_count
        same = write_singly() == text
    print(f"{text}\nthe same singly: {same}; {passes} passes against {feed.call_count - passes}")
    rounds = [(median_seconds(write, 1), median_seconds(write_singly, 1)) for _ in range(7)]
    together, singly = map(statistics.median, zip(*rounds, strict=True))
    print(f"{together * 1e3:.0f} ms against {singly * 1e3:.0f} ms: {singly / together:.2f}x")
    if not same or singly < LEAST_GAIN * together:
        sys.exit(f"The text must be the same, and come {LEAST_GAIN} times as fast.")


def length(model: Model) -> None:
    """The model's own time grows as attention's does. The rest must not."""
    feed, in_model, marks = Decoder.feed, [0.0], []

    def timed_feed(decoder: Decoder, ids: Any) -> Any:
        start = time.perf_counter()
        logits = feed(decoder, ids)
        in_model[0] += time.perf_counter() - start
        return logits

    people = {"type": "array", "items": PERSON, "minItems": LENGTH}
    run = model.stream(QUESTION, json_schema=people, max_tokens=2 * LENGTH, seed=0)
    with mock.patch.object(Decoder, "feed", timed_feed):
        for count, _ in zip(range(LENGTH + 1), run.by_token(), strict=False):
            if count % (LENGTH // PARTS) == 0:
                marks.append((time.perf_counter() - in_model[0], in_model[0]))
    seconds = np.diff(marks, axis=0) * PARTS / LENGTH
    for part, (rest, steps) in enumerate(seconds, 1):
        print(
            f"to token {part * LENGTH // PARTS}: {rest * 1e6:.0f} us a token for the grammar and "
            f"the draw, and {steps * 1e3:.2f} ms for the model"
        )
    if seconds[-1, 0] > MOST_GROWTH * seconds[0, 0]:
        sys.exit("The cost of a token grows.")


if __name__ == "__main__":
    checks = {check.__name__: check for check in (sampling, forcing, length)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    checks[arguments.check](load(arguments.model, arguments.device))
