"""The text model of a multimodal checkpoint, against transformers' model of the whole."""

import json
import shutil
from functools import cache

import numpy as np
import peft
import pytest
import torch
import transformers
from models.agreement import IDS, assert_close, exact_logits, exact_model, write_random
from models.checkpoints import edit_json, edit_tensors
from models.dense import config_of

from tensorproof.models import convert, finetune, load, merge

WHOLE = transformers.AutoModelForImageTextToText
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "patch_size": 2}
SQUARE = VISION | {"image_size": 4}
PIXTRAL = {"vision_config": SQUARE | {"model_type": "pixtral", "head_dim": 8}}
PIXTRAL |= {"image_token_index": 999, "tie_word_embeddings": False}
GEMMA4 = {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4}
AUDIO = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 8}
# By the text model's case.
WHOLES = {
    "gemma3": ("gemma3", {"vision_config": SQUARE, "mm_tokens_per_image": 4}),
    "gemma4-shared": ("gemma4", {"vision_config": VISION | GEMMA4, "audio_config": AUDIO}),
    "mistral": ("mistral3", PIXTRAL),
    "ministral3": ("mistral3", PIXTRAL),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(case):
        kind, options = WHOLES[case]
        # Published ones have no cap, and transformers' class for a whole Gemma 3 ignores it.
        uncapped = {"final_logit_softcapping": None} if kind == "gemma3" else {}
        text = config_of(case, pad_token_id=0, **uncapped)
        config = transformers.AutoConfig.for_model(kind, text_config=text, **options)
        folder = write_random(tmp_path_factory.mktemp(case), config, auto=WHOLE)
        return folder, exact_logits(folder, auto=WHOLE)

    return make


@pytest.fixture
def gemma3(made, tmp_path):
    """A copy to change."""
    return shutil.copytree(made("gemma3")[0], tmp_path / "gemma3")


@pytest.mark.parametrize("case", WHOLES)
def test_the_text_model_is_read_and_written_alone(made, tmp_path, case):
    folder, wanted = made(case)
    assert_close(wanted, load(folder)(IDS).numpy())
    convert(folder, tmp_path / "text")
    config = json.loads((tmp_path / "text" / "config.json").read_text())
    assert config["model_type"] == config_of(case).model_type
    peer = exact_model(tmp_path / "text")
    assert type(peer).__name__ == config["architectures"][0]
    assert_close(wanted, exact_logits(peer))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_either_generation_of_names_loads_and_no_other_model_is_read(made, gemma3, prefix):
    def renamed(tensors):
        text = {n.split("model.")[-1]: x for n, x in tensors.items() if "language_model" in n}
        start = "model." * prefix.startswith("model.")
        others = {start + name: np.ones(3, "u1") for name in tensors if "language" not in name}
        assert others
        return {prefix + name: x for name, x in text.items()} | others

    edit_tensors(gemma3, renamed)
    assert_close(made("gemma3")[1], load(gemma3)(IDS).numpy())
    edit_tensors(gemma3, lambda tensors: tensors | {"model.other_tower.weight": np.ones(3, "f4")})
    with pytest.raises(ValueError, match=r"1 unexpected \(other_tower.weight\)"):
        load(gemma3)


def test_the_whole_gives_the_end_tokens(gemma3, tmp_path):
    (gemma3 / "generation_config.json").unlink()
    edit_json(gemma3 / "config.json", eos_token_id=[1, 106], hidden_size=42)
    (model := load(gemma3)).save(tmp_path / "saved")
    for each in (model, load(tmp_path / "saved")):
        assert (each._generator.bos, each._generator.eos) == ((256,), (1, 106))


@pytest.mark.parametrize(
    ("outer", "inner", "message"),
    [
        ({"text_config": None}, {}, "text_config must be the config of a text model, but is null"),
        ({"logit_scale": 2}, {}, "not run: logit_scale;"),
        ({"hidden_size": 43}, {}, "not run: hidden_size;"),
        ({"auto_map": {"AutoModel": "own.Model"}}, {}, "auto_map is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "'awq' is not supported"),
        ({}, {"logit_scale": 2}, "not run: text_config.logit_scale;"),
        ({}, {"model_type": "llama"}, r"text_config.model_type .* \(gemma3_text\), but is .llama"),
    ],
    ids=str,
)
def test_options_at_either_level_are_refused_by_name(gemma3, outer, inner, message):
    text = json.loads((gemma3 / "config.json").read_text())["text_config"]
    edit_json(gemma3 / "config.json", **({"text_config": text | inner} | outer))
    with pytest.raises(ValueError, match=message):
        load(gemma3)


def test_an_adapter_for_the_whole_changes_the_text_model(made, tmp_path):
    folder, bare = made("gemma3")
    options = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    peer = peft.get_peft_model(exact_model(folder, WHOLE), options)
    assert any("vision_tower" in name and "lora" in name for name in peer.state_dict())
    peer.save_pretrained(adapter := tmp_path / "adapter")
    wanted = exact_logits(peer)
    assert abs(wanted - bare).max() > 0.1
    merge(folder, adapter, tmp_path / "merged")
    convert(folder, tmp_path / "text")
    for base, own in ((folder, adapter), (tmp_path / "text", adapter), (tmp_path / "merged", None)):
        assert_close(wanted, load(base, adapter=own)(IDS).numpy())


@pytest.mark.usefixtures("without_plots")
def test_our_adapter_fits_the_whole_in_peft(made, tmp_path):
    (folder, bare), adapter = made("gemma4-shared"), tmp_path / "adapter"
    (text := tmp_path / "text.txt").write_text("The ferry left at seven. " * 40)
    finetune(folder, text, adapter, steps=2, warmup=0, lr=0.02, context=16, rank=2)
    wanted = exact_logits(peft.PeftModel.from_pretrained(exact_model(folder, WHOLE), adapter))
    assert abs(wanted - bare).max() > 0.1
    assert_close(wanted, load(folder, adapter=adapter)(IDS).numpy())
