"""`Model.save` writes the model that is in memory, or says why it cannot."""

import json

import numpy as np
import pytest
from models.checkpoints import END_OF_TEXT, edit_json
from models.gguf_files import tiny_llama, write

import tensorproof as tp
from tensorproof import nn
from tensorproof.models import Model, load

IDS = [[5, 17, 200, 0, 42, 7]]


def assert_same_logits(model, folder):
    wanted = model(IDS).numpy()
    np.testing.assert_allclose(load(folder)(IDS).numpy(), wanted, atol=1e-4 * wanted.std())


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_a_gguf_model_is_saved(kind, tmp_path):
    write(tmp_path / "model.gguf", *tiny_llama(kind))
    model = load(tmp_path / "model.gguf")

    model.save(tmp_path / "out")

    assert_same_logits(model, tmp_path / "out")


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.mlp, "activation", tp.relu),
        lambda block: setattr(block.ln_1, "eps", 0.1),
        lambda block: setattr(block, "dropout", nn.ReLU()),
    ],
)
def test_a_change_that_no_file_would_hold_is_refused(change, tiny, tmp_path):
    model = load(tiny)
    change(model.module.transformer.h[0])

    with pytest.raises(ValueError, match="would load as another model"):
        model.save(tmp_path / "out")

    assert not (tmp_path / "out").exists()


def test_a_config_that_builds_the_change_saves_it(tiny, tmp_path):
    model = load(tiny)
    for block in model.module.transformer.h:
        block.mlp.activation = tp.relu
    config = model.config | {"activation_function": "relu", "eos_token_id": 9}

    Model(model.module, model.tokenizer, config=config).save(tmp_path / "out")

    assert_same_logits(model, tmp_path / "out")
    saved = load(tmp_path / "out").config
    assert (saved["bos_token_id"], saved["eos_token_id"]) == (END_OF_TEXT, 9)


@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"dtype": "float64"}, {"compute": "bfloat16"}]
)
def test_neither_precision_nor_dropout_counts_as_a_change(options, tiny, tmp_path):
    model = load(tiny, **options)
    model.module.train().transformer.drop.p = 0.5

    model.save(tmp_path / "out")

    assert load(tmp_path / "out", **options)(IDS).tolist() == model(IDS).tolist()


def test_a_module_without_a_config_does_not_pass_for_a_built_in_family(tiny, tmp_path):
    Model(load(tiny).module).save(tmp_path / "out")

    with pytest.raises(ValueError, match=r"own_gpt2.*must be registered first"):
        load(tmp_path / "out")


def test_the_defaults_for_generation_come_along(folder, tmp_path):
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6)

    load(folder).save(tmp_path / "out")

    saved = json.loads((tmp_path / "out" / "generation_config.json").read_text())
    assert (saved["do_sample"], saved["temperature"]) == (True, 0.6)
