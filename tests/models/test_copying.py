"""A model of any family can be pickled, whichever kind of checkpoint it came from."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from models.checkpoints import VOCABULARY, byte_tokenizer

from tensorproof.models import Config, Family, Model, Sizes, load
from tensorproof.models.families import BUILT_IN

IDS = [[3, 1, 4, 1, 5]]
SIZES = Sizes(vocab_size=VOCABULARY, context=16, width=32, layers=6, heads=2)


@pytest.mark.parametrize("kind", [name for name, family in BUILT_IN.items() if family.gguf])
def test_a_pickled_model_gives_the_same_logits_and_still_saves(kind, tmp_path):
    family = BUILT_IN[kind]
    config = {"model_type": kind, **family.new_config(SIZES)}
    new = Model(family.build(Config(Path(kind), config)), byte_tokenizer(), config=config)
    pickle.loads(pickle.dumps(new)).save(tmp_path / "folder")
    pickle.loads(pickle.dumps(load(tmp_path / "folder"))).save(tmp_path / "model.gguf")

    twin = pickle.loads(pickle.dumps(load(tmp_path / "model.gguf")))

    np.testing.assert_allclose(twin(IDS).numpy(), new(IDS).numpy(), atol=1e-4)


def test_a_fault_in_the_template_is_copied_and_waits_for_a_chat(folder):
    (folder / "tokenizer_config.json").write_text('{"chat_template": 5}')

    twin = pickle.loads(pickle.dumps(load(folder)))

    assert twin(IDS).shape[:2] == (1, 5)
    with pytest.raises(ValueError, match="chat_template must be text"):
        twin.chat()


def test_a_family_that_is_not_ours_is_pickled_by_value():
    own = Family("llama", BUILT_IN["gpt2"].build, prefix="own.")

    assert pickle.loads(pickle.dumps(own)) == own
