"""Speculative decoding beside plain decoding, on work where guesses succeed and where they fail.

    python checks/speculation.py [MODEL] [--draft MODEL] [--spoil] [--compute T] [--work NAME ...]

The sides write at once, taking turns every few tokens, so both meet the same machine. The times
are those after the first token, and include recording each new width and reading the draft's
prompt. It also says whether the sides wrote the same tokens, with the same log-probabilities.
"""

import argparse
from itertools import islice
from typing import Any

from tensorproof.models import Generation, Model, load

TURN_TOKENS = 16
PASSAGE = (
    "The ferry left the harbour at seven, as it had every morning for thirty years. Its captain, "
    "a quiet woman named Ines, kept a notebook of the birds that she saw on the crossing. In "
    "winter the list was short: gulls, a cormorant, sometimes a lone gannet far out. In spring it "
    "ran to two pages, and the passengers would come up to the bridge to ask what she had found. "
    "When the council proposed a bridge, it was the notebook that she brought to the meeting."
)
CODE = '''\
def summarize(orders, tax_rate):
    """Totals for each customer, with tax."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        totals[order["customer"]] = totals.get(order["customer"], 0) + amount
    for customer in totals:
        totals[customer] = round(totals[customer] * (1 + tax_rate), 2)
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)
'''
STORY = "Write a long story about a lighthouse."
WORK: dict[str, tuple[str, float]] = {
    "copying": (f"Repeat this text exactly, word for word:\n\n{PASSAGE}", 0),
    "editing": (f"Rename `totals` to `sums` in this code, and show all of it:\n\n{CODE}", 0),
    "answering": ("Explain how a refrigerator works.", 0),
    "inventing": (STORY, 0.8),
    "noise": (STORY, 1e4),
}


def written_in_turns(streams: list[Generation]) -> None:
    tokens = [stream.by_token() for stream in streams]
    while sum([len(list(islice(each, TURN_TOKENS))) for each in tokens]):
        pass


def compare(model: Model, sides: dict[str, dict[str, Any]], work: str, most: int) -> None:
    prompt, temperature = WORK[work]
    messages = [{"role": "user", "content": prompt}]
    options: dict[str, Any] = {"temperature": temperature, "max_tokens": most, "logprobs": 0}
    for held in (model, *(side["draft"] for side in sides.values() if "draft" in side)):
        held._model.spare.clear()  # so that every side records its own steps
    plain, *others = streams = [
        model.stream(messages, seed=0, **options, **side) for side in ({}, *sides.values())
    ]
    written_in_turns(streams)

    def rate(stream: Generation) -> float:
        return (len(stream.tokens) - 1) / stream.decode_seconds

    for name, stream in zip(sides, others, strict=True):
        sameness = "the same tokens" if stream.tokens == plain.tokens else "OTHER tokens"
        print(
            f"{work:10} {name:7} {len(plain.tokens):4} tokens at {rate(plain):5.1f} a second: "
            f"{rate(stream) / rate(plain):.2f}x, {stream.right_guesses} of {stream.guesses} right, "
            + ("the same bits" if stream.logprobs == plain.logprobs else sameness),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or ''")
    parser.add_argument("--spoil", action="store_true", help="make the draft always wrong")
    parser.add_argument("--compute")
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--tokens", type=int, default=200)
    given = parser.parse_args()
    sides: dict[str, dict[str, Any]] = {"lookup": {"prompt_lookup": True}}
    if given.draft:
        sides["draft"] = {"draft": (draft := load(given.draft, compute="fastest"))}
        if given.spoil:
            last_norm = [parameter for parameter in draft.parameters() if parameter.ndim == 1][-1]
            last_norm.assign(-last_norm)
    model = load(given.model, compute=given.compute)
    for work in given.work:
        compare(model, sides, work, given.tokens)


if __name__ == "__main__":
    main()
