"""One bad prompt, or an early end, loses none of a batch's other texts."""

import json
import pickle

import numpy as np
import pytest
from models.chats import character_tokenizer, make_chat_checkpoint
from models.checkpoints import edit_tensors
from processes import run_here

from tensorproof.models import BatchError, load
from tensorproof.models.generation import generator
from tensorproof.models.generation.decoder import Decoder

CONTEXT = 24
OPTIONS = {"regex": "[abc]{4}", "temperature": 0}
GOOD = [f"{n:b}".replace("0", "a").replace("1", "b") for n in range(200, 0, -1)]
BAD = {
    "a" * (CONTEXT + 1): "the prompt has 25 tokens",
    "aé": "no token for 'é'",
    "a!": "NaN or infinity",
    "a" * (CONTEXT - 2): "does not meet the regex after 2 tokens",
}


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    """The embedding of "!" is NaN. It is token 0, which a careless batch would pad with."""

    def spoil(tensors):
        tensors["transformer.wte.weight"][0] = np.nan
        return tensors

    folder = tmp_path_factory.mktemp("spoilt")
    make_chat_checkpoint(folder, tokenizer=character_tokenizer("!abc"), context=CONTEXT)
    edit_tensors(folder, spoil)
    return folder


@pytest.fixture(scope="module")
def wanted(spoilt):
    texts = load(spoilt).generate(GOOD, **OPTIONS)
    assert len(set(texts)) > 2
    return texts


def run_batch(folder, lines, tmp_path):
    (tmp_path / "prompts").write_text("\n".join(lines))
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    result = run_here("generate", folder, "--batch=prompts", *flags, "--json=r.json", cwd=tmp_path)
    printed = [tuple(json.loads(line).values()) for line in result.stdout.splitlines()]
    return result.returncode, printed, result.stderr, json.loads((tmp_path / "r.json").read_text())


def test_the_error_of_a_list_holds_the_other_texts(spoilt, wanted, device):
    with pytest.raises(BatchError, match=r"^prompts\[2\]: .*25 tokens.*4 of 9 failed") as raised:
        load(spoilt, device).generate([*GOOD[:2], *BAD, *GOOD[-3:]], **OPTIONS)

    error = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, ValueError)
    assert error.texts == [*wanted[:2], None, None, None, None, *wanted[-3:]]
    assert list(error.errors) == [2, 3, 4, 5]
    assert all(cause in str(error.errors[i]) for i, cause in enumerate(BAD.values(), 2))


def test_the_command_prints_the_good_texts_and_names_the_bad_lines(
    spoilt, wanted, tmp_path, monkeypatch
):
    encoded, encode = [], generator.encode
    monkeypatch.setattr(generator, "encode", lambda *a: encoded.append(a[1]) or encode(*a))

    lines = [*GOOD[:50], "", *BAD, *GOOD[50:]]
    status, printed, err, report = run_batch(spoilt, lines, tmp_path)

    assert (status, printed) == (1, list(zip(GOOD, wanted, strict=True)))
    assert report["texts"] == [*wanted[:50], None, None, None, None, *wanted[50:]]
    for number, (cause, error) in enumerate(zip(BAD.values(), report["errors"], strict=True), 52):
        assert (error["line"], cause in error["error"]) == (number, True)
        assert f"line {number}: {error['error']}" in err
    assert "200 of 204 continued" in err
    assert len(encoded) == 204


@pytest.mark.parametrize(("ending", "code"), [(KeyboardInterrupt, 130), (MemoryError, 1)])
def test_an_early_end_keeps_what_was_finished(spoilt, wanted, tmp_path, monkeypatch, ending, code):
    feed = Decoder.feed

    def failing(decoder, ids):
        if ids.shape[1] == 8:  # the longest prompts, which come last
            raise ending
        return feed(decoder, ids)

    monkeypatch.setattr(Decoder, "feed", failing)

    status, printed, _, report = run_batch(spoilt, GOOD, tmp_path)
    with pytest.raises(ending) as raised:
        load(spoilt).generate(GOOD, **OPTIONS)

    assert raised.value.texts == report["texts"]
    kept = [i for i, text in enumerate(report["texts"]) if text is not None]
    assert (status, len(kept), len(report["errors"])) == (code, 112, 88)
    assert printed == [(GOOD[i], wanted[i]) for i in kept]
