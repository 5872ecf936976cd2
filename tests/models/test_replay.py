"""Our own steps are replayed. One that `capture` declines is still right, and only slow."""

import pytest
from models.checkpoints import make_checkpoint
from processes import run_here

from tensorproof.kernels.capturing import function as capturing
from tensorproof.models import load


@pytest.fixture
def outcomes(monkeypatch):
    record, kinds = capturing._record, []

    def watched(*arguments):
        known, returned = record(*arguments)
        kinds.append(type(known))
        return known, returned

    monkeypatch.setattr(capturing, "_record", watched)
    return kinds


def test_generation_is_replayed(outcomes, tmp_path):
    model = load(make_checkpoint(tmp_path), "cpu")

    model.generate("The ferry", max_tokens=20, top_p=0.9, seed=0)

    assert set(outcomes) == {capturing._Captured}
    assert len(outcomes) < 10


@pytest.mark.parametrize("command", [["train", "--layers", 1, "--width", 16], ["finetune", "base"]])
def test_training_is_replayed(outcomes, tmp_path, without_plots, command):
    make_checkpoint(tmp_path / "base")
    (tmp_path / "text.txt").write_text("the ferry left at seven " * 40)
    options = "--out", "out", "--steps", 12, "--context", 8, "--device", "cpu"

    done = run_here(*command, "text.txt", *options, cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert set(outcomes) == {capturing._Captured}
    assert len(outcomes) < 10


def test_prompts_of_new_lengths_share_one_walk_of_the_model_until_it_changes(tmp_path, monkeypatch):
    model, traversals, walk = load(make_checkpoint(tmp_path), "cpu"), [], capturing.Surroundings
    monkeypatch.setattr(
        capturing, "Surroundings", lambda roots: traversals.append(roots) or walk(roots)
    )

    def texts():
        return [model.generate("The ferry"[:n], max_tokens=6, temperature=0) for n in (3, 5, 7)]

    def of_the_model():
        return sum(model.module in getattr(roots[0], "args", ()) for roots in traversals)

    before = texts()
    assert of_the_model() == 1
    model.module.transformer.ln_f.eps = 1e3
    assert texts() != before
    assert of_the_model() == 2
    model.module.transformer.h[0].mlp.activation = lambda x: x * factor[0]
    factor = [1.0]
    after = texts()
    factor[0] = -40.0
    assert texts() != after
