"""A module that no family builds, in `Model(module, tokenizer)`."""

import contextlib
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from training.tiny_runs import TEXT

import tensorproof as tp
from tensorproof import models, nn, optim
from tensorproof.bench.models import footprint
from tensorproof.bench.models.engines import Tensorproof, timed
from tensorproof.models import families

CHARACTERS, WIDTH = sorted(set(TEXT)), 32
TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
GREEDY = {"temperature": 0, "max_tokens": 12}
PROMPTS = ["3 squared", "1", "café\n2 squared is"]


class Cached(nn.Module):
    context = 96

    def __init__(self):
        self.embed = nn.Embedding(len(CHARACTERS), WIDTH)
        self.attention = nn.Attention(WIDTH, 2, rotary=nn.RotaryEmbedding(16))
        self.drop = nn.Dropout(0.5)
        self.head = nn.Linear(WIDTH, len(CHARACTERS))

    def hidden(self, ids, cache):
        x = self.embed(ids)
        return x / 8 + 4 * self.drop(self.attention(x, cache))

    def forward(self, ids, cache=None):
        return self.head(self.hidden(ids, cache))


class Tied(Cached):
    def __init__(self):
        super().__init__()
        del self.head

    def forward(self, ids, cache=None):
        return self.hidden(ids, cache) @ self.embed.weight.T


class Uncached(nn.Module):
    """It has no linear layer either."""

    context = 96

    def __init__(self):
        self.embed = nn.Embedding(len(CHARACTERS), WIDTH)
        self.mix = nn.init.normal_(nn.Parameter(tp.zeros((WIDTH, WIDTH))), std=0.2)

    def forward(self, ids):
        x = self.embed(ids)[:, None]
        return tp.attention(x @ self.mix, x, x, causal=True)[:, 0] @ self.mix @ self.embed.weight.T


class Forgetful(Cached):
    def forward(self, ids, cache=None):
        return self.head(self.hidden(ids, None))


each_kind = pytest.mark.parametrize("kind", [Cached, Tied, Uncached])


def model_of(kind, seed=0):
    with tp.default_device("cpu"):
        nn.seed(seed)
        module = kind()
    return models.Model(module, models.character_tokenizer(CHARACTERS), chat_template=TEMPLATE)


def greedy(model, prompt):
    """From the whole text at each token."""
    ids = model.encode(prompt)
    for _ in range(GREEDY["max_tokens"]):
        ids.append(int(model([ids]).numpy()[0, -1].argmax()))
    return model.decode(ids)[len(prompt) :]


def take_steps(model):
    module, ids = model.module, tp.asarray([model.encode(TEXT[:64])], device="cpu")
    optimizer = optim.AdamW(module, lr=0.03)
    loss = nn.value_and_grad(module, lambda: tp.cross_entropy(module(ids[:, :-1]), ids[:, 1:]))
    for _ in range(3):
        optimizer.update(loss()[1])


def weights_of(model):
    return {name: tensor.tolist() for name, tensor in model.module.state_dict().items()}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


@each_kind
def test_it_generates_what_the_whole_text_gives_and_stays_in_training_mode(kind):
    model = model_of(kind)
    wanted = [greedy(model, prompt) for prompt in PROMPTS]

    assert [model.generate(prompt, **GREEDY) for prompt in PROMPTS] == wanted
    assert model.generate(PROMPTS, **GREEDY) == wanted
    assert len(set(wanted)) > 1
    assert model.generate("1", regex="[0-9]{5}").isdigit()
    assert model.perplexity(TEXT[:200]) == model.perplexity(TEXT[:200])
    assert all(part.training for part in model.module.modules())


def test_one_that_forgets_to_pass_its_cache_on_is_refused():
    model = model_of(Forgetful)

    for use in (lambda: model.generate("1"), lambda: model.chat().send("1")):
        with pytest.raises(ValueError, match="pass `cache` to each layer that mixes tokens"):
            use()


@each_kind
def test_it_is_saved_and_traced(kind, tmp_path):
    model, other = model_of(kind), model_of(kind, seed=1)

    model.save(tmp_path / "saved")
    other.module.load_state_dict(tp.load(tmp_path / "saved" / "model.safetensors"))
    trace = model.trace("3 squared is 9")

    assert weights_of(other) == weights_of(model)
    assert (
        models.Model(other.module, tmp_path / "saved").chat(**GREEDY).send("1")
        == greedy(model, "1\n").partition("\n")[0]
    )
    with pytest.raises(ValueError, match="must be registered first"):
        models.load(tmp_path / "saved")
    assert any(row.place.endswith("scores") for row in trace.rows)
    assert 0 < max(row.error for row in trace.rows) < 1e-5


@each_kind
def test_its_folder_loads_and_is_timed_once_a_family_builds_it(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(families, "_registered", {})
    model, ids = model_of(kind), [[1, 2, 3, 4]]
    model.save(tmp_path / "8", bits=8)
    models.register(models.Family(kind.__name__.lower(), lambda config: kind()))

    small = models.load(tmp_path / "8", "cpu")
    engine = Tensorproof(str(tmp_path / "8"), tp.backends.get_threads(), "cpu", None, None)

    wanted = model(ids).numpy()
    assert 0 < np.std(small(ids).numpy() - wanted) < np.std(wanted) / 50
    assert small.generate("1", **GREEDY) == greedy(small, "1")
    assert min(timed(engine.tokens, ids[0], 3)) > 0
    np.testing.assert_allclose(
        list(engine.logits([[1, 2, 3], [4]])), small(ids).numpy()[0, 2:], atol=1e-4
    )
    growth = footprint.cache_bytes(small._model, 11) - footprint.cache_bytes(small._model, 1)
    assert growth == (0 if kind is Uncached else 10 * 2 * WIDTH * 4)
    assert footprint.weights_of(small._model) == ("float32" if kind is Uncached else "8-bit")


@each_kind
def test_generation_follows_training(kind):
    model = model_of(kind)
    before = [model.generate(PROMPTS[0], **GREEDY) for _ in range(2)]  # recorded, and replayed

    for _ in range(2):  # The first makes the weights writable, and the second writes in place.
        take_steps(model)
        after = model.generate(PROMPTS[0], **GREEDY)
        assert after == greedy(model, PROMPTS[0])
    assert after not in before


@each_kind
def test_a_chat_follows_training(kind):
    model = model_of(kind)
    options = {"regex": "[a-z0-9]{12}", "temperature": 0}
    chat = model.chat(**options)
    chat.send("3 squared is")

    for _ in range(2):
        take_steps(model)
        fresh = model.chat(messages=chat.messages, **options)
        assert chat.send("4") == fresh.send("4")


class Steered(Cached):
    def __init__(self):
        super().__init__()
        self.steer, self.gains = nn.Buffer(tp.zeros(WIDTH)), [1.0]

    def hidden(self, ids, cache):
        return 4 * self.attention(self.embed(ids) * self.gains[0] + self.steer, cache)


CHANGES = {
    "a buffer": lambda module: module.steer.assign(tp.linspace(-2.0, 2.0, WIDTH, device="cpu")),
    "a list": lambda module: module.gains.__setitem__(0, -2.0),
    "an attribute": lambda module: setattr(module.attention.attend.rotary, "magnitude", -4.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_chat_follows_any_change(change):
    model, options = model_of(Steered), {"regex": "[a-z0-9]{12}", "temperature": 0}
    chat = model.chat(**options)
    chat.send("3 squared is")

    CHANGES[change](model.module)

    fresh = model.chat(messages=chat.messages, **options)
    assert chat.send("4") == fresh.send("4")


class Remembering(Cached):
    """Its state begins as a parameter."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(tp.zeros((1, 1, WIDTH)))

    def new_cache(self, size):
        return nn.LayerCache(total=tp.broadcast_to(self.first, (size.batch, 1, WIDTH)))

    def hidden(self, ids, cache):
        x = self.embed(ids)
        state = None if cache is None else cache[self]
        totals = (self.first if state is None else state.total) + tp.cumsum(x, axis=1)
        if state is not None:
            state.total = totals[:, -1:]
        return totals / 8 + 4 * self.attention(x, cache)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (Remembering, lambda module: module.first.assign(8 * module.embed.weight[:1][None])),
        (Steered, CHANGES["an attribute"]),
    ],
)
def test_the_next_text_has_no_cache_from_before_a_change(kind, change):
    model = model_of(kind)
    before = model.generate(PROMPTS[0], **GREEDY)

    change(model.module)

    assert model.generate(PROMPTS[0], **GREEDY) == greedy(model, PROMPTS[0]) != before


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model([[1, 2, 3]]).tolist(),
        lambda model: model.generate("3 squared", max_tokens=1, temperature=0),
    ],
)
def test_dropout_stays_off_in_one_thread_when_another_ends(use):
    model = model_of(Cached)
    wanted, hidden = use(model), model.module.hidden
    has_begun, may_go_on, later = threading.Event(), threading.Event(), []

    def overlapping(*arguments):
        if later:
            has_begun.set()
            assert may_go_on.wait(60)
            assert not model.module.drop.training
        else:
            later.append(None)
            later[0] = pool.submit(use, model)
            assert has_begun.wait(60)
        return hidden(*arguments)

    model.module.hidden = overlapping
    with ThreadPoolExecutor(1) as pool:
        first = use(model)
        may_go_on.set()

    assert first == later[0].result() == wanted
    assert all(part.training for part in model.module.modules())


@each_kind
def test_train_starts_from_it_and_leaves_it_alone(kind, text, tmp_path):
    model = model_of(kind)
    before, options = weights_of(model), {"context": 16, "lr": 0.02, "warmup": 0, "plot": False}
    seen = []

    result = models.train(
        text, tmp_path / "out", init=model, steps=5, progress=seen.append, **options
    )

    assert weights_of(model) == before
    assert result.held_out_loss < seen[0].held_out_loss
    model.module.load_state_dict(tp.load(result.folder / "model.safetensors"))
    assert all(weights != before[name] for name, weights in weights_of(model).items())


def test_finetune_leaves_it_alone_and_merge_takes_the_adapter(text, tmp_path):
    model = model_of(Tied)
    before, options = weights_of(model), {"context": 16, "steps": 2, "lr": 0.1, "plot": False}

    models.finetune(model, text, tmp_path / "adapter", targets=["v_proj"], **options)
    models.merge(model, tmp_path / "adapter", tmp_path / "merged")

    assert weights_of(model) == before
    assert model.module.trainable_parameters().keys() == before.keys()
    merged = tp.load(tmp_path / "merged" / "model.safetensors")
    assert [n for n in before if merged[n].tolist() != before[n]] == ["attention.v_proj.weight"]
    with pytest.raises(ValueError, match=r"no nn\.Linear but its head"):
        models.finetune(model_of(Uncached), text, tmp_path / "none", **options)


def test_a_given_dropout_replaces_the_modules_own(text, tmp_path):
    def first_loss(out, **options):
        options |= {"context": 16, "steps": 1, "plot": False}
        return models.train(text, tmp_path / out, init=model_of(Cached), **options).loss

    assert first_loss("own") == first_loss("same", dropout=0.5) != first_loss("none", dropout=0)
    with pytest.raises(ValueError, match=r"`dropout=` needs nn\.Dropout layers, and Uncached has"):
        models.train(text, tmp_path / "out", init=model_of(Uncached), context=16, dropout=0.1)


def test_a_whole_text_gives_a_character_tokenizer_ids_without_gaps():
    tokenizer = models.character_tokenizer("hello world", ["<end>"])
    assert tokenizer.encode("held<end>").ids == [0, 1, 2, 7, 8]
    with pytest.raises(ValueError, match="'world' is not a single character"):
        models.character_tokenizer(["a", "world"])
    with pytest.raises(TypeError, match="list of tokens"):
        models.character_tokenizer("ab", "<end>")


def test_a_length_of_prompt_is_recorded_once_it_comes_again():
    class Counted(Cached):
        def forward(self, ids, cache=None):
            if cache is not None and ids.shape[1] == len(PROMPTS[0]):
                print(end=".")
            return super().forward(ids, cache)

    model, runs, texts = model_of(Counted), [], set()
    for _ in range(4):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            texts.add(model.generate(PROMPTS[0], **GREEDY))
        runs.append(len(printed.getvalue()))
    assert (runs, len(texts)) == ([1, 1, 0, 0], 1)


@pytest.mark.parametrize(
    "setting", [lambda t: t.enable_truncation(4), lambda t: t.enable_padding(length=32)]
)
def test_a_tokenizer_neither_cuts_nor_pads_a_prompt(setting):
    plain, tokenizer = model_of(Cached), models.character_tokenizer(CHARACTERS)
    setting(tokenizer)

    assert models.Model(plain.module, tokenizer).encode("3 squared") == plain.encode("3 squared")
    assert tokenizer.truncation or tokenizer.padding
    setting(plain.tokenizer)
    with pytest.raises(ValueError, match="set to cut or pad"):
        plain.generate("3 squared")


def test_train_leaves_a_frozen_parameter_alone_unless_all_are(text, tmp_path, monkeypatch):
    def build(config=None):
        module = Cached()
        module.head.bias.requires_grad = False
        return module

    def unchanged(out):
        models.train(text, tmp_path / out, init=model, context=16, steps=1, lr=0.1, plot=False)
        after = tp.load(tmp_path / out / "model.safetensors")
        return [name for name, x in weights_of(model).items() if after[name].tolist() == x]

    monkeypatch.setattr(families, "_registered", {"own": models.Family("own", build)})
    tokenizer = models.character_tokenizer(CHARACTERS)
    model = models.Model(build(), tokenizer, config={"model_type": "own"})

    model.module.embed.freeze()
    assert unchanged("some") == ["embed.weight", "head.bias"]
    model.module.freeze()
    assert unchanged("all") == ["head.bias"]


def test_a_module_named_as_a_family_must_be_what_that_builds(tmp_path, monkeypatch):
    def build(config):
        module = Cached()
        module.attention.attend.rotary.magnitude = config.positive("magnitude", default)
        return module

    monkeypatch.setattr(families, "_registered", {"cached": models.Family("cached", build)})

    for default, message in ((3, "would load as another model"), (None, "give Model a `config=`")):  # noqa: B007
        with pytest.raises(ValueError, match=message):
            model_of(Cached).save(tmp_path / "out")
    default = 1
    model_of(Cached).save(tmp_path / "out")
    assert weights_of(models.load(tmp_path / "out", "cpu")) == weights_of(model_of(Cached))
