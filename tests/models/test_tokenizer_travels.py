"""A tokenizer on its way through `train`, `convert`, an adapter and `merge`."""

import json
import shutil
import sys

import pytest
import transformers
from models.gguf_files import tiny_llama, write
from models.lora import make_adapter, make_base
from models.test_gguf_tokenizer import BYTE_PAIRS
from models.test_tokenizer_files import ADDED, CONFIG, TOOLS_FILE, save
from models.vocabularies import PARTS, QWEN_WORDS, byte_pairs, llama, random_text
from processes import run_here
from training.tiny_runs import TINY

from tensorproof.models import load
from tensorproof.models.families import BUILT_IN

ARCHITECTURES = [name for name, family in BUILT_IN.items() if family.architecture]

TEXT = random_text(0, 600, [part for part in PARTS if "\r" not in part])
TOKENIZERS = {
    "characters": None,
    "qwen": lambda: byte_pairs(QWEN_WORDS, composes=True),
    "prefixed": lambda: byte_pairs(prefix=True, marks=()),
    "llama": llama,
}


def succeed(*arguments):
    finished = run_here(*arguments)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.usefixtures("without_plots")
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *((f, "prefixed") for f in ARCHITECTURES if f != "qwen2"),
        *(("qwen2", k) for k in TOKENIZERS),
    ],
)
def test_transformers_gives_the_ids_that_a_new_model_learnt(tmp_path, monkeypatch, family, kind):
    save(tmp_path, {"text.txt": TEXT})
    options, out = ["--family", family, *TINY, "--steps", 1], tmp_path / "out"
    learnt = [sorted(set(TEXT)).index(character) for character in TEXT]
    if TOKENIZERS[kind]:
        tokenizer = TOKENIZERS[kind]()
        tokenizer.save(str(tmp_path / "given.json"))
        options += ["--tokenizer", tmp_path / "given.json"]
        learnt = tokenizer.encode(TEXT).ids
    succeed("train", tmp_path / "text.txt", "--out", out, *options)
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    assert theirs(TEXT).input_ids == load(out).encode(TEXT) == learnt
    assert theirs.decode(learnt, skip_special_tokens=True) == load(out).decode(learnt)
    needs_key = family in ("qwen2", "qwen3_5_moe_text") and kind != "qwen"
    assert ("auto_map" in json.loads((out / CONFIG).read_text())) == needs_key
    if needs_key:
        modules = str(tmp_path / "modules")
        monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
        monkeypatch.syspath_prepend(modules)
        monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
        succeed("convert", out, "--out", copy := tmp_path / kind)
        trusting = transformers.AutoTokenizer.from_pretrained(copy, trust_remote_code=True)
        assert trusting(TEXT).input_ids == learnt


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A base whose files add a token and hold two templates, and an adapter with no such files."""
    root = tmp_path_factory.mktemp("travels")
    base = make_base(root / "base", "gpt2", vocab_size=410)
    templates = [{"name": name, "template": "base{{ eos_token }}"} for name in ("default", "rag")]
    save(base, {CONFIG: {"chat_template": templates}, ADDED: {"<new>": 257}})
    return base, make_adapter(base, root / "adapter")


def prompt_of(model):
    return model.chat().stream("a").prompt_tokens


@pytest.mark.parametrize(
    ("files", "text", "names"),
    [
        ({}, "base<|endoftext|>", ["rag"]),
        ({"chat_template.jinja": "own<new>{{ eos_token }}"}, "own<new><|endoftext|>", []),
        ({"chat_template.jinja": "own", TOOLS_FILE: "tools"}, "own", ["tool_use"]),
        ({CONFIG: {"chat_template": "own{{ eos_token }}", "eos_token": "<new>"}}, "own<new>", []),
        ({CONFIG: {"eos_token": "<new>"}}, "base<new>", ["rag"]),
        ({"tokenizer.json": byte_pairs().to_str()}, "base<|endoftext|>", ["rag"]),
    ],
    ids=["none", "template", "templates", "settings", "end", "vocabulary"],
)
def test_an_adapters_files_win_when_it_is_loaded_and_once_merged(
    made, tmp_path, files, text, names
):
    base, adapter = made[0], save(shutil.copytree(made[1], tmp_path / "adapter"), files)
    succeed("merge", base, adapter, "--out", tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    own = "tokenizer.json" in files
    expected = byte_pairs().encode("ab<new>").ids if own else load(base).encode("ab<new>")
    assert own or expected[-1] == 257
    assert theirs("ab<new>").input_ids == expected
    assert theirs.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == text
    for model in (load(base, adapter=adapter), load(tmp_path / "out")):
        assert model.encode("ab<new>") == expected
        assert prompt_of(model) == theirs(text).input_ids
        assert list(model._generator.chat_template().others) == names


def test_an_adapters_files_win_over_a_gguf_files(tmp_path):
    metadata, tensors = tiny_llama()
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in BYTE_PAIRS.items()}
    base = write(tmp_path / "base.gguf", metadata | {"tokenizer.chat_template": "base"}, tensors)
    succeed("convert", base, "--out", tmp_path / "folder")
    adapter = make_adapter(tmp_path / "folder", tmp_path / "adapter")
    save(adapter, {"chat_template.jinja": "1234{{ eos_token }}"})
    succeed("merge", base, adapter, "--out", tmp_path / "out")
    assert prompt_of(load(base, adapter=adapter)) == prompt_of(load(tmp_path / "out")) == [258, 260]
