import cProfile
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from training.tiny_runs import TEXT

from tensorproof.models.training.data import IGNORED, Corpus
from tensorproof.models.training.hyperparameters import Hyperparameters
from tensorproof.models.training.new_tokenizer import FORMATS, read_corpus


def pairs_in(batches):
    return Counter(
        (int(token), int(target))
        for batch in batches
        for token, target in zip(batch.ids.flat, batch.targets.flat, strict=True)
        if target != IGNORED
    )


@given(st.lists(st.lists(st.booleans(), max_size=40), max_size=12), st.integers(1, 20))
def test_each_marked_target_is_in_exactly_one_row(marks, context):
    documents = [(range(100 * n, 100 * n + len(own)), own) for n, own in enumerate(marks)]
    corpus = Corpus.of_documents(documents, 2000, context, 0.2)
    training, held_out = (pairs_in(part.spread(1000, 3)) for part in corpus[:2])
    marked = [(t - 1, t) for ids, own in documents for t, m in zip(ids, own, strict=True) if m]
    assert training + held_out == Counter(pair for pair in marked if pair[1] % 100)
    assert not {t // 100 for t, _ in training} & {t // 100 for t, _ in held_out}


def test_an_epoch_has_each_document_once_and_in_an_order_of_its_own():
    rows = Corpus.of_documents((([n, n], None) for n in range(20)), 20, 4, 0).training
    batches = [rows.for_step(Hyperparameters(batch=8), step)[0] for step in range(5)]
    first, second = np.concatenate([batch.ids[:, 0] for batch in batches]).reshape(2, 20).tolist()
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second


def test_windows_start_anywhere_but_never_reach_the_held_out_text():
    corpus = Corpus.of_text(np.arange(40, dtype=np.uint8), 8, 0.25)
    (batch,) = corpus.training.for_step(Hyperparameters(batch=400), 0)
    assert set(batch.ids[:, 0]) == set(range(22))
    assert (batch.targets == batch.ids + 1).all()
    assert pairs_in(corpus.held_out.spread(9, 4)) == Counter((n, n + 1) for n in range(30, 39))


@pytest.mark.parametrize(("form", "most"), [("text", 1.5), ("lines", 2)])
def test_a_corpus_of_characters_is_held_in_about_a_byte_for_each(text, form, most):
    text.write_text(TEXT * 200, encoding="utf-8")
    tracemalloc.start()
    try:
        corpus, _ = read_corpus(text, form, 64, 0.1, None, False, {"version": 2})
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert corpus.training.ids.dtype == np.uint8
    assert held < most * len(TEXT) * 200


@pytest.mark.parametrize("form", FORMATS)
def test_ten_times_the_corpus_takes_at_most_ten_times_the_calls_and_memory(text, chats, form):
    file = chats if form == "chat" else text
    content = file.read_bytes()

    def cost(copies):
        file.write_bytes(content * copies)
        tracemalloc.start()
        try:
            with cProfile.Profile() as profile:
                read_corpus(file, form, 64, 0.1, None, False, {"version": 2})
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        return np.array([sum(entry.callcount for entry in profile.getstats()), peak])

    cost(1)  # which pays for the imports
    assert (cost(50) <= 10 * cost(5)).all()
