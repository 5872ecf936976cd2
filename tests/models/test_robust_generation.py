"""A model gives the right text after Ctrl-C, from a copy, beside other threads and after a fork."""

import copy
import os
import pickle
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
from models.chats import make_chat_checkpoint
from processes import output_of

import tensorproof
from tensorproof.kernels import layers
from tensorproof.models import load
from tensorproof.models.generation import chat, decoder
from tensorproof.models.generation import loop as generation

PACKAGE = str(Path(tensorproof.__file__).parent)
MODELS = os.path.join(PACKAGE, "models")
GREEDY = {"temperature": 0, "max_tokens": 4}
SCHEMA = {"json_schema": {"type": "string", "format": "date"}, "seed": 1}


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return make_chat_checkpoint(tmp_path_factory.mktemp("talker"))


@pytest.fixture
def small_caches(monkeypatch):
    """So that a few tokens make a cache grow."""
    monkeypatch.setattr(decoder, "CAPACITY_STEP", 2)
    for module in (chat, generation):
        monkeypatch.setattr(module, "FIRST_NEW_TOKENS", 1)


@pytest.fixture(autouse=True)
def own_layers():
    """Unlike a signal, a tracer can raise between a `with` block and its exit."""
    token = layers._path.set(())
    yield
    layers._path.reset(token)


@contextmanager
def interrupted_at(instant, within):
    """Ctrl-C before the line with this number, of those run in a folder. Yields their count."""
    count = [0]

    def on_line(frame, event, _):
        if event == "line":
            count[0] += 1
            if count[0] == instant:
                raise KeyboardInterrupt
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(within) else None)
    try:
        with suppress(KeyboardInterrupt):
            yield count
    finally:
        sys.settrace(None)


def instants(trials, action, within):
    with interrupted_at(0, within) as count:
        action()
    return random.Random(0).sample(range(1, count[0]), min(trials, count[0] - 1))


# The lines of the decoding loop are few beside those of the ops, so they get trials of their own.
LOOP = tuple(os.path.join(MODELS, "generation", f"{n}.py") for n in ("decoder", "loop", "chat"))
TRIALS = [
    pytest.param(40, LOOP, id="loop"),
    pytest.param(15, PACKAGE, id="anywhere"),
    pytest.param(2000, LOOP, id="loop-all", marks=pytest.mark.slow),
    pytest.param(1000, PACKAGE, id="anywhere-many", marks=pytest.mark.slow),
]


@pytest.mark.usefixtures("small_caches")
@pytest.mark.parametrize(("trials", "within"), TRIALS)
def test_a_model_is_as_good_as_new_after_ctrl_c(talker, trials, within):
    model, wanted = load(talker), load(talker).stream("Once", **GREEDY)
    list(wanted)
    streams = []

    def action():
        streams.append(model.stream("Once", **GREEDY))
        list(streams[-1])

    action()
    for instant in instants(trials, action, within):
        with interrupted_at(instant, within):
            action()
        stream = streams.pop() if streams else wanted
        list(stream)  # It goes on where it was, or else it has ended.
        assert stream.tokens == wanted.tokens[: len(stream.tokens)], instant
        assert stream.tokens == wanted.tokens or stream.stop_reason == "cancelled", instant
        streams.clear()
        assert model.generate("Once", **GREEDY) == wanted.text, instant


@pytest.mark.usefixtures("small_caches")
@pytest.mark.parametrize(("trials", "within"), TRIALS)
def test_a_chat_goes_on_as_a_new_one_would_after_ctrl_c(talker, trials, within):
    model = load(talker)

    def begun():
        talk = model.chat(**GREEDY)
        talk.send("A", max_tokens=1)
        return talk

    answers = {}
    for instant in instants(trials, partial(begun().send, "B"), within):
        talk = begun()
        with interrupted_at(instant, within):
            talk.send("B")
        messages = talk.messages
        assert [m["content"] for m in messages[::2]] in (["A"], ["A", "B"]), instant
        if repr(messages) not in answers:
            answers[repr(messages)] = model.chat(messages=messages, **GREEDY).send("C")
        assert talk.send("C") == answers[repr(messages)], instant


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_writes_what_its_model_writes(talker, copied):
    model = load(talker)
    date, text = model.generate("a", **SCHEMA), model.generate("a", seed=2, max_tokens=9)
    stream = model.stream("a", seed=2, max_tokens=9)
    opening = next(stream)

    twin = copied(model)

    assert twin.generate("a", **SCHEMA) == date
    assert opening + "".join(stream) == text
    del model, stream
    assert twin.generate("a", seed=2, max_tokens=9) == text


def jobs_of(model):
    return [
        lambda: model.generate("Once", seed=0, max_tokens=12),
        lambda: model.generate("Twice", seed=1, max_tokens=12),
        lambda: model.generate(["a", "bc"], **SCHEMA),
        lambda: model.chat(**GREEDY).send("Hi"),
    ]


@pytest.fixture
def quick_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("quick_switches")
def test_threads_share_a_model(talker):
    wanted = [job() for job in jobs_of(load(talker))]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda job: job(), jobs_of(load(talker)) * 4)) == wanted * 4


@pytest.mark.usefixtures("quick_switches")
@pytest.mark.parametrize("forks", [2, pytest.param(200, marks=pytest.mark.slow)])
def test_a_child_forked_while_a_thread_generates_writes_the_same(talker, forks):
    jobs, done = jobs_of(load(talker, "cpu")), threading.Event()
    wanted = [job() for job in jobs]

    def keep_writing():
        while not done.is_set():
            assert [job() for job in jobs] == wanted

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(keep_writing)
        try:
            for _ in range(forks):
                if not (child := os.fork()):
                    status = 1
                    try:
                        signal.signal(signal.SIGALRM, signal.SIG_DFL)
                        signal.alarm(120)  # so that a hang is a failure
                        status = [job() for job in jobs] != wanted
                    finally:
                        os._exit(status)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            done.set()
        writer.result()


def test_a_child_forked_in_another_threads_first_constraint_does_not_hang():
    script = """
        import os, signal, sys, threading
        from tensorproof.models.generation.constraints import grammar_of

        begun = threading.Event()

        class Watcher:
            def find_spec(self, name, *_):
                if name.startswith("llguidance."):
                    begun.set()

        sys.meta_path.insert(0, Watcher())
        threading.Thread(target=grammar_of, kwargs={"regex": "a"}).start()
        begun.wait()
        if not (child := os.fork()):
            signal.alarm(60)
            grammar_of(regex="b")
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert output_of(script) == "0"
