"""An architecture from one file outside the package, through all that a built-in one can do."""

import ast
import json
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from processes import run_here
from training.tiny_runs import CHATS, contents, log_of

import tensorproof as tp
from tensorproof import models, nn
from tensorproof.bench.models import decoding, footprint, processes
from tensorproof.models import families

EXAMPLE = Path(__file__).parents[2] / "examples" / "hybrid_family.py"
WINDOW, CONTEXT = 16, 600
SIZES = {"layers": 2, "width": 32, "heads": 2, "context": CONTEXT}
STEPS = {"steps": 30, "batch_size": 8, "lr": 0.02, "warmup": 2}
TUNING = {"steps": 3, "lr": 0.02, "warmup": 0, "rank": 2}

pytestmark = pytest.mark.usefixtures("without_plots")


def flags(options):
    return [part for name, value in options.items() for part in (f"--{name}", value)]


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(families, "_registered", {})
        patch.syspath_prepend(EXAMPLE.parent)
        yield import_module(EXAMPLE.stem)
        del sys.modules[EXAMPLE.stem]


@pytest.fixture(scope="module")
def home(example, tmp_path_factory):
    """With the conversations, a model of them and an adapter, all made from Python."""
    home = tmp_path_factory.mktemp("hybrid")
    (home / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in CHATS))
    file = home / "chats.jsonl"
    models.train(file, home / "model", family="hybrid", **SIZES, **STEPS, plot=False)
    models.finetune(home / "model", file, home / "adapter", **TUNING, plot=False)
    return home


@pytest.fixture(scope="module")
def model(home):
    return models.load(home / "model", "cpu", "float64")


@pytest.fixture
def unregistered(home, monkeypatch):
    """As in a new process."""
    monkeypatch.setattr(families, "_registered", {})
    monkeypatch.setattr(sys, "path", [*sys.path])


def some_ids(model, count, seed=0):
    return np.random.default_rng(seed).integers(model.config["vocab_size"], size=(1, count))


def stepped(module, cache, ids, *cuts):
    """The logits of `ids`, which go through the cache in the parts that `cuts` makes."""
    logits = []
    for part in np.split(np.asarray(ids), cuts, axis=1):
        with cache.step(part.shape[1]) as step:
            logits.append(module(tp.asarray(part, device=cache.size.device), step).numpy())
    return np.concatenate(logits, axis=1)


def test_the_example_uses_no_private_name():
    nodes = list(ast.walk(ast.parse(EXAMPLE.read_text())))
    imports = [ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
    attributes = [n for n in nodes if isinstance(n, ast.Attribute)]
    names = {n.id for n in nodes if isinstance(n, ast.Name)}
    defined = {n.name for n in nodes if isinstance(n, ast.FunctionDef)}

    assert imports == [
        "from collections.abc import Sequence",
        "import tensorproof as tp",
        "from tensorproof import models, nn",
    ]
    every = names | defined | {node.attr for node in attributes}
    assert {name for name in every if name.startswith("_")} == {"__init__"}
    assert not names & {"getattr", "setattr", "vars", "eval", "exec"}
    for alias, package in {"tp": tp, "nn": nn, "models": models}.items():
        used = {node.attr for node in attributes if ast.unparse(node.value) == alias}
        assert used
        assert used <= set(package.__all__)


def test_it_learns_and_loads_as_it_was_trained(home, model, example):
    log = log_of(home / "model")
    chat = CHATS[-1]  # the one that is held out
    text = f"<user>{chat[0]['content']}<end_turn><assistant>{chat[1]['content']}<end_turn><bos>"

    assert log[-1]["loss"] < log[1]["loss"] / 4
    assert type(model.module) is example.Hybrid
    assert np.log(model.perplexity(text)) == pytest.approx(log[-1]["held_out_loss"], abs=1e-5)


def test_its_layers_are_a_window_and_a_recurrence(model):
    recurrence, attention = (block.mixer for block in model.module.layers)
    x = np.random.default_rng(0).normal(size=(1, 37, 32))
    moved = x + (np.arange(37) == 3)[:, None]

    def through(layer, x):
        return layer(tp.asarray(x, device="cpu"), nn.CacheStep(37, "cpu")).numpy()[0]

    changed = np.abs(through(attention, x) - through(attention, moved)).max(axis=-1) > 0
    assert np.flatnonzero(changed).tolist() == list(range(3, 3 + WINDOW))
    weights = {name: tensor.numpy() for name, tensor in recurrence.state_dict().items()}
    h, wanted = 0, []
    for token in x[0]:
        decay = 1 / (1 + np.exp(-weights["gate.weight"] @ token - weights["gate.bias"]))
        h = decay * h + (1 - decay) * (weights["value.weight"] @ token)
        wanted.append(weights["out.weight"] @ h)
    np.testing.assert_allclose(through(recurrence, x), wanted, atol=1e-12)


def test_its_cache_does_not_grow(model):
    read = footprint.weight_bytes_per_step(model._model)
    short, long = (read + footprint.cache_bytes(model._model, n) for n in (20, CONTEXT))
    weights = model.module.num_parameters() - model.module.tokens.weight.size

    assert short == long == 8 * (weights + 2 * WINDOW * 32 + 32)


def test_cached_logits_are_those_of_the_whole_text(home, device):
    model = models.load(home / "model", device)
    ids = some_ids(model, 3 * WINDOW)

    logits = stepped(model.module, nn.Cache(model.module, 64), ids, 1, 2, 7, 8, 30, 31, 32)

    np.testing.assert_allclose(logits, model(ids).numpy(), atol=1e-4)


def test_padding_changes_no_logit(model):
    ids, padding = some_ids(model, 40), (0, 3, 25)
    cache = nn.Cache(model.module, 40, 3, padding)

    logits = stepped(model.module, cache, ids.repeat(3, axis=0), 10, 30, 31)

    for row, count in zip(logits, padding, strict=True):
        np.testing.assert_allclose(row[count:], model(ids[:, count:]).numpy()[0], atol=1e-10)


def test_a_snapshot_brings_both_states_back(model):
    ids, cache = some_ids(model, 40), nn.Cache(model.module, 64)
    stepped(model.module, cache, ids[:, :20])
    snapshot = cache.snapshot()

    for seed in (1, 2):
        stepped(model.module, cache, some_ids(model, 20, seed), 19)
        cache.restore(snapshot)
    logits = stepped(model.module, cache, ids[:, 20:], 1)

    np.testing.assert_allclose(logits, model(ids).numpy()[:, 20:], atol=1e-10)
    with pytest.raises(ValueError, match="restore a snapshot"):
        cache.rewind(5)


def test_generation_past_the_window_and_the_first_cache_follows_the_whole_text(model):
    allowed = [model.tokenizer.token_to_id(c) for c in "0123456789 Iist"]
    # A cache has room for 512 tokens at first, and then grows.
    written = model.stream(
        "1 + 2? It is " * 18, regex="[0-9 Iist]{330}", temperature=0, max_tokens=330
    )
    text = "".join(written)

    assert re.fullmatch("[0-9 Iist]{330}", text)
    assert len(written.prompt_tokens) < 256 < 512 < len(written.prompt_tokens) + len(text)
    logits = model([written.prompt_tokens + written.tokens]).numpy()[0, -331:-1]
    assert written.tokens == [allowed[i] for i in logits[:, allowed].argmax(axis=1)]


def test_uneven_prompts_share_a_batch(model, example, monkeypatch):
    prompts = ["1", "2 + 2?", "It is 8. It is 10. It is 12.", ""]
    options = {"regex": "[0-9 Iist]{24}", "temperature": 0}
    alone = [model.generate(prompt, **options) for prompt in prompts]
    batches, embed = set(), example.Hybrid.embed

    def watched(self, ids, cache):
        batches.add(ids.shape[0])
        return embed(self, ids, cache)

    monkeypatch.setattr(example.Hybrid, "embed", watched)
    assert model.generate(prompts, **options) == alone
    assert max(batches) == len(prompts)
    assert len(set(alone)) > 1


@pytest.fixture
def draws(monkeypatch):
    """The logits of every draw."""
    from tensorproof.models.generation.sampling import Sampler

    seen, draw = [], Sampler.__call__

    def watched(self, logits, *rest):
        seen.append(logits.numpy())
        return draw(self, logits, *rest)

    monkeypatch.setattr(Sampler, "__call__", watched)
    return seen


def assert_goes_on_as_a_fresh_chat(model, chat, draws):
    fresh = model.chat(messages=chat.messages, temperature=0, max_tokens=8)
    draws.clear()
    answer, seen = chat.send("4 + 4?"), [*draws]
    draws.clear()
    assert fresh.send("4 + 4?") == answer
    np.testing.assert_allclose(seen, draws, atol=1e-10)


def test_a_chat_answers_what_it_learnt(model):
    assert re.fullmatch(r"It is \d+\.", model.chat(temperature=0).send("3 + 3?"))


@pytest.mark.parametrize("ending", ["whole", "stop string", "closed", "unread"])
def test_a_chat_that_rewinds_goes_on_as_a_fresh_one(model, draws, ending):
    chat = model.chat(temperature=0, max_tokens=8)
    chat.send("1 + 1?")

    if ending in ("closed", "unread"):
        answer = chat.stream("2 + 2?")
        if ending == "closed":
            assert [next(answer), next(answer)] == ["I", "t"]
        answer.close()
    else:  # The model has read most of a stop string, which the conversation does not keep.
        answer = chat.send("2 + 2?", stop=" is " if ending == "stop string" else "never")
        assert (answer == "It") == (ending == "stop string")

    assert_goes_on_as_a_fresh_chat(model, chat, draws)


@pytest.mark.parametrize("passes", [0, 1, 3])
def test_a_chat_that_is_interrupted_between_its_layers_goes_on_as_a_fresh_one(
    home, example, draws, monkeypatch, passes
):
    """The recurrence has then taken the token, and the attention has not."""
    monkeypatch.setattr(tp.kernels, "capture", lambda step: step)  # A replay calls no `forward`.
    model = models.load(home / "model", "cpu", "float64")
    chat = model.chat(temperature=0, max_tokens=8)
    chat.send("1 + 1?")
    forward, left = example.SlidingWindowAttention.forward, iter(range(passes, -99, -1))

    def interrupted(*arguments):
        if next(left) == 0:
            raise KeyboardInterrupt
        return forward(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(example.SlidingWindowAttention, "forward", interrupted)
        with pytest.raises(KeyboardInterrupt):
            chat.send("2 + 2?")

    assert_goes_on_as_a_fresh_chat(model, chat, draws)


def test_it_is_saved_adapted_merged_quantized_and_traced(home, tmp_path):
    model, adapted = (models.load(home / "model", adapter=a) for a in (None, home / "adapter"))
    ids = some_ids(model, 40)
    plain, tuned = model(ids).numpy(), adapted(ids).numpy()

    model.save(tmp_path / "saved")
    models.merge(model, home / "adapter", tmp_path / "merged")
    models.convert(tmp_path / "merged", tmp_path / "8", bits=8)
    model.save(tmp_path / "4", bits=4)
    saved, merged, in_8, in_4 = (models.load(tmp_path / n) for n in ("saved", "merged", "8", "4"))

    np.testing.assert_array_equal(saved(ids).numpy(), plain)
    assert np.abs(tuned - plain).max() > 0.1
    np.testing.assert_allclose(merged(ids).numpy(), tuned, atol=1e-4)
    assert 0 < np.std(in_8(ids).numpy() - tuned) < np.std(tuned) / 50
    assert 0 < np.std(in_4(ids).numpy() - plain) < np.std(plain) / 4
    assert in_4.module.layers[1].mixer.qkv.weight.is_quantized
    assert in_8.chat(temperature=0).send("3 + 3?").startswith("It is")
    trace = model.trace("3 + 3? It is 6. 4 + 4? It is 8.")
    places = [row.place for row in trace.rows]
    assert {"block 0", "block 1"} <= {place[:7] for place in places}
    assert any(place.endswith("scores") for place in places)
    assert 0 < max(row.error for row in trace.rows) < 1e-4
    assert in_4.trace("3 + 3?", against=model).kl > 1e3 * trace.kl


def test_a_module_that_was_built_by_hand_is_saved_with_its_config(example, tmp_path):
    sizes = models.Sizes(vocab_size=9, context=20, width=8, layers=2, heads=2)
    config = {"model_type": "hybrid", **example.new_config(sizes)}
    model = models.Model(example.Hybrid(models.Config(Path("mine"), config)), config=config)

    model.save(tmp_path / "saved")

    assert models.load(tmp_path / "saved")([[1, 2]]).tolist() == model([[1, 2]]).tolist()


def test_the_commands_give_what_the_functions_do(home, tmp_path, monkeypatch):
    def command(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(families, "_registered", {})
            done = run_here("--plugin", EXAMPLE, *arguments, "--device", "cpu", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    file, base = home / "chats.jsonl", home / "model"
    command("train", file, "--out", "model", "--family", "hybrid", *flags(SIZES | STEPS))
    command("finetune", base, file, "--out", "adapter", *flags(TUNING))
    command("merge", "model", "adapter", "--out", "merged")
    command("convert", "merged", "--out", "small", "--bits", 8)
    small = models.load(tmp_path / "small", "cpu")
    monkeypatch.setattr(sys, "stdin", (tmp_path / "said").open("w+"))
    with sys.stdin as said:
        said.write("3 + 3?\n")
        said.seek(0)
        answer = command("chat", "small", "--temp", 0)

    assert contents(tmp_path / "model") == contents(base)
    assert contents(tmp_path / "adapter") == contents(home / "adapter")
    assert answer.strip() == small.chat(temperature=0).send("3 + 3?")
    text = command("generate", "small", "--prompt", "It is", "--regex", " [0-9]{20}", "--seed", 1)
    assert text.rstrip("\n").endswith(small.generate("It is", regex=" [0-9]{20}", seed=1))
    (tmp_path / "text").write_text("It is 4.")
    command("perplexity", "small", "text", "--json", "score.json")
    score = json.loads((tmp_path / "score.json").read_text())
    assert score["perplexity"] == pytest.approx(small.perplexity("It is 4."))
    assert "Nothing diverges" in command("trace", "model", "--adapter", "adapter", "--prompt", "1")


@pytest.mark.usefixtures("unregistered")
def test_the_benchmark_runs_the_plugin_in_its_worker_too(home, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "COLD_STARTS", 1)
    monkeypatch.setattr(processes, "_SETTLING_SECONDS", 0)
    monkeypatch.setattr("tensorproof.bench.ceilings.measure_ceilings", lambda *_: {})
    shutil.copy(EXAMPLE, tmp_path / "mine.py")
    options = "--model", home / "model", "--context", 32, "--json", "report.json"

    done = run_here(
        "--plugin", "mine.py", "bench", *options, "--without", "transformers", cwd=tmp_path
    )

    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    timed = [row["phase"] for row in rows if row["ours"]["median"] > 0]
    assert timed == ["prefill", "decode", "batch decode"]


@pytest.mark.usefixtures("unregistered")
def test_an_entry_point_registers_it(home, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="must be registered first"):
        models.load(home / "model")
    source = EXAMPLE.read_text().replace("models.register(HYBRID)", "")
    (tmp_path / "installed_hybrid.py").write_text(source)
    (record := tmp_path / "installed_hybrid-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: installed-hybrid\nVersion: 1\n")
    points = "[tensorproof.families]\nhybrid = installed_hybrid:HYBRID\n"
    (record / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)

    assert type(models.load(home / "model").module).__module__ == "installed_hybrid"
    del sys.modules["installed_hybrid"]


@pytest.mark.usefixtures("unregistered")
def test_a_checkpoint_brings_no_code(home, tmp_path):
    shutil.copy(EXAMPLE, folder := shutil.copytree(home / "model", tmp_path / "model"))

    done = run_here("generate", ".", cwd=folder)

    assert done.returncode == 1
    assert "must be registered first" in done.stderr


@pytest.mark.usefixtures("unregistered")
@pytest.mark.parametrize(
    ("source", "arguments", "status", "message"),
    [
        ("", "--plugin absent.py doctor", 2, "--plugin needs a Python file, and absent.py is none"),
        ("", "generate m --plugin p.py", 2, "--plugin goes before the command"),
        ("\n{}['key']", "--plugin p.py doctor", 1, "p.py failed in line 2: KeyError: 'key'"),
        ("def", "--plugin p.py doctor", 1, "p.py failed: SyntaxError"),
        ("assert __name__ == '__main__'", "--plugin p.py doctor", 1, "line 1: AssertionError"),
    ],
)
def test_a_bad_plugin_is_told_in_a_line(tmp_path, source, arguments, status, message):
    (tmp_path / "p.py").write_text(source)

    done = run_here(*arguments.split(), cwd=tmp_path)

    [line] = done.stderr.splitlines()
    assert done.returncode == status
    assert message in line
