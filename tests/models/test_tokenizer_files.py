"""A folder's ids, special tokens and templates, against AutoTokenizer's from the same folder."""

import json
import struct

import pytest
import transformers
from models.vocabularies import QWEN_WORDS, byte_pairs, llama, random_text
from tokenizers import normalizers, processors

from tensorproof.models.formats.source import Folder
from tensorproof.models.formats.tokenizer_files import (
    chat_template_of,
    copy_companions,
    read_plain_special_tokens,
    read_special_tokens,
    read_tokenizer,
)
from tensorproof.models.text.encoding import encode
from tensorproof.models.text.tokenizer_steps import QWEN35_WORDS

TEXTS = [
    "",
    "a",
    " a",
    "a.\n",
    "</s>b",
    "a <new> b",
    *(random_text(seed, 25) for seed in range(16)),
]
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
KINDS = {
    "gpt2": ("gpt2", None, byte_pairs),
    "gpt_neox": ("gpt_neox", None, lambda: byte_pairs(composes=True)),
    "qwen2": ("qwen2", "LlamaTokenizerFast", lambda: byte_pairs(QWEN_WORDS, composes=True)),
    "qwen3": ("qwen3", None, lambda: byte_pairs(QWEN_WORDS, composes=True)),
    "smollm": ("llama", "GPT2Tokenizer", byte_pairs),
    "llama2": ("llama", "LlamaTokenizer", llama),
    "codegen": ("gpt2", "CodeGenTokenizer", byte_pairs),
    "metaspace": ("llama", "LlamaTokenizerFast", lambda: llama("always")),
    "misnamed": ("llama", "LlamaTokenizerFast", lambda: byte_pairs(QWEN_WORDS)),
    "unnamed": ("llama", None, llama),
    "generic": ("gpt2", "PreTrainedTokenizerFast", lambda: byte_pairs(prefix=True)),
    "phi3": ("phi3", "LlamaTokenizer", llama),
    "phi4": ("phi3", "GPT2Tokenizer", lambda: byte_pairs(QWEN_WORDS)),
    "mistral": ("mistral", "LlamaTokenizer", lambda: llama("first")),
    "qwen3_moe": ("qwen3_moe", None, lambda: byte_pairs(QWEN_WORDS, composes=True)),
    "qwen3_5": ("qwen3_5", "Qwen2Tokenizer", lambda: byte_pairs(QWEN35_WORDS, composes=True)),
}
WITH_PAIRS = ("gpt2", "gpt_neox", "qwen2", "qwen3", "smollm", "qwen3_moe")
QUICK = {(kind, True) for kind in ("gpt_neox", "qwen2", "llama2", "misnamed", "generic")}
QUICK |= {("qwen3", False), ("smollm", False)}


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def make(folder, kind, files=None, whole=True, tokenizer=None):
    model_type, name, build = KINDS[kind]
    tokenizer, files = tokenizer or build(), dict(files or {})
    if name:
        files[CONFIG] = {"tokenizer_class": name} | files.get(CONFIG, {})
    save(
        folder, {"config.json": {"model_type": model_type, "transformers_version": "5.0.0"}} | files
    )
    if whole:
        tokenizer.save(str(folder / "tokenizer.json"))
    else:
        tokenizer.model.save(str(folder))
    return folder


def variants(tokenizer):
    """Each way in which a folder's other files can change its tokenizer."""
    size = tokenizer.get_vocab_size()
    listed = {i: token.__getstate__() for i, token in tokenizer.get_added_tokens_decoder().items()}
    first = listed[min(listed)]
    new = {"content": "<new>", "lstrip": True, "normalized": False, "special": False}
    yield {}
    for prefix in (True, False):
        for legacy in (True, False):
            yield {CONFIG: {"add_prefix_space": prefix, "legacy": legacy}}
    yield {CONFIG: {"legacy": True}}
    yield {CONFIG: {"add_bos_token": True, "add_eos_token": True}}
    yield {CONFIG: {"add_bos_token": False, "split_special_tokens": True}}
    yield {CONFIG: {"added_tokens_decoder": listed | {size: new}}}
    yield {CONFIG: {"added_tokens_decoder": listed | {size: new}, "eos_token": "<new>"}}
    yield {CONFIG: {"added_tokens_decoder": listed | {size: {"content": "<new>"}}}}
    yield {CONFIG: {"added_tokens_decoder": listed | {min(listed): first | {"rstrip": True}}}}
    yield {
        CONFIG: {"added_tokens_decoder": listed},
        MAP: {"eos_token": "<new>"},
        ADDED: {"<other>": size},
    }
    yield {ADDED: {"<other>": size + 1, "<new>": size}, MAP: {"pad_token": "<other>"}}
    yield {CONFIG: {"eos_token": "<other>", "bos_token": None}, MAP: {"eos_token": "<new>"}}
    yield {CONFIG: {"pad_token": "<new>", "sep_token": "<other>", "image_token": "ab"}}
    yield {CONFIG: {"pad_token": {"__type": "AddedToken", **new}}}
    yield {MAP: {"pad_token": new, "additional_special_tokens": ["<other>"]}}
    yield {CONFIG: {"additional_special_tokens": ["<other>", "<new>"], "extra_special_tokens": {}}}
    yield {CONFIG: {"extra_special_tokens": ["<new>"]}, MAP: {"extra_special_tokens": ["<other>"]}}
    yield {
        CONFIG: {
            "extra_special_tokens": {"image_token": "<new>"},
            "additional_special_tokens": ["<other>"],
        }
    }


def assert_as_transformers(folder, case=None):
    ours, theirs = (
        read_tokenizer(Folder(folder)),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    for text, ids in zip(TEXTS, theirs(TEXTS).input_ids, strict=True):
        assert encode(ours, text) == ids, (case, text)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), (case, text)
    assert read_special_tokens(Folder(folder)).items() <= theirs.special_tokens_map.items(), case


@pytest.mark.parametrize(
    ("kind", "whole"),
    [
        pytest.param(kind, whole, marks=() if (kind, whole) in QUICK else pytest.mark.slow)
        for whole, kinds in ((True, KINDS), (False, WITH_PAIRS))
        for kind in kinds
    ],
)
def test_a_folder_gives_the_ids_of_transformers(tmp_path, kind, whole):
    for number, files in enumerate(variants(KINDS[kind][2]())):
        assert_as_transformers(make(tmp_path / str(number), kind, files, whole), files)


@pytest.mark.parametrize(("kind", "legacy"), [("phi3", False), ("mistral", True)])
def test_some_families_overrule_the_class_that_their_folders_name(tmp_path, kind, legacy):
    assert_as_transformers(make(tmp_path, kind, {CONFIG: {"legacy": legacy}}))


def test_a_qwen3_5_that_names_the_class_of_qwen2_splits_in_its_own_way(tmp_path):
    ours, whole = (
        read_tokenizer(Folder(make(tmp_path, "qwen3_5", whole=False))),
        KINDS["qwen3_5"][2](),
    )
    text = "a\u0323\u0323 b\u0323\u0323."
    assert ours.pre_tokenizer.pre_tokenize_str(text) == whole.pre_tokenizer.pre_tokenize_str(text)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox"])
def test_the_frame_and_the_prefix_of_tokenizer_json_fare_as_in_transformers(tmp_path, kind):
    tokenizer = byte_pairs(composes=kind == "gpt_neox", prefix=True)
    frame = [("<|endoftext|>", 400)]
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", None, frame)
    assert_as_transformers(make(tmp_path, kind, tokenizer=tokenizer))


@pytest.mark.parametrize("kind", ["smollm", "qwen2", "llama2"])
def test_steps_of_its_own_in_tokenizer_json_are_kept_where_transformers_drops_them(tmp_path, kind):
    tokenizer = llama("first") if kind == "llama2" else byte_pairs(r"\p{N}")
    tokenizer.normalizer = normalizers.Lowercase()
    ours = read_tokenizer(Folder(make(tmp_path, kind, tokenizer=tokenizer)))
    expected = [tokenizer.encode(text).ids for text in TEXTS]
    assert [encode(ours, text) for text in TEXTS] == expected
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS).input_ids != expected


def test_a_qwen2_folder_that_names_the_generic_class_keeps_its_tokenizer_whole(tmp_path):
    tokenizer = byte_pairs(prefix=True)
    make(
        tmp_path, "qwen2", {CONFIG: {"tokenizer_class": "PreTrainedTokenizerFast"}}, True, tokenizer
    )
    assert read_tokenizer(Folder(tmp_path)).to_str() == tokenizer.to_str()


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_code_llama_marks_spaces_as_in_transformers(tmp_path, settings):
    files = {CONFIG: {"tokenizer_class": "CodeLlamaTokenizer", **settings}}
    ours = read_tokenizer(Folder(make(tmp_path, "llama2", files)))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [encode(ours, text) for text in TEXTS[1:]] == theirs(TEXTS[1:]).input_ids


def test_an_unknown_class_is_refused_only_where_its_files_disagree(tmp_path):
    def read(prefix):
        files = {CONFIG: {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": prefix}}
        return read_tokenizer(Folder(make(tmp_path, "gpt2", files)))

    assert read(False).to_str() == byte_pairs().to_str()
    with pytest.raises(ValueError, match="disagree on add_prefix_space, and how a RobertaTok"):
        read(True)


def test_an_ordinary_token_that_a_folder_of_ours_names_stays_ordinary(tmp_path):
    files = {CONFIG: {"pad_token": "a"}, "config.json": {"model_type": "llama"}}
    ours = read_tokenizer(Folder(make(tmp_path, "generic", files)))
    assert ours.to_str() == KINDS["generic"][2]().to_str()


def test_the_end_token_is_the_maps_but_for_a_run_that_began_with_the_other(tmp_path):
    files = {CONFIG: {"eos_token": "<other>"}, MAP: {"eos_token": {"content": "<new>"}}}
    source = Folder(make(tmp_path, "gpt2", files))
    assert read_special_tokens(source) == {"eos_token": "<new>"}
    assert read_plain_special_tokens(source) == {"eos_token": "<other>"}


def test_merges_are_never_skipped_at_random(tmp_path):
    tokenizer = byte_pairs()
    tokenizer.model.dropout = 0.5
    assert_as_transformers(make(tmp_path, "gpt2", tokenizer=tokenizer))


def test_files_saved_on_windows_give_the_same_ids(tmp_path):
    clean = read_tokenizer(Folder(make(tmp_path, "smollm", whole=False))).to_str()
    for path in tmp_path.iterdir():
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert read_tokenizer(Folder(tmp_path)).to_str() == clean


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({ADDED: {"<new>": 500}}, "add '<new>' as token 500, but its place after .* is 402"),
        ({ADDED: {"<new>": "next"}}, "'next' in place of a token id"),
        ({CONFIG: {"added_tokens_decoder": [1]}}, "added_tokens_decoder must be an object"),
        ({CONFIG: {"added_tokens_decoder": {"402": {}}}}, "{} in place of a token"),
        ({CONFIG: {"eos_token": 2}}, "2 in place of a token"),
        ({MAP: {"additional_special_tokens": "<new>"}}, "in place of a list of tokens"),
        ({CONFIG: {"add_prefix_space": "yes"}}, "add_prefix_space must be true or false"),
        ({CONFIG: {"fast_tokenizer_files": ["a"]}}, "fast_tokenizer_files is not supported"),
        ({CONFIG: {"tokenizer_class": "CLIPTokenizer"}}, "how a CLIPTokenizer splits text is not"),
    ],
)
def test_files_that_would_give_wrong_ids_are_refused(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        read_tokenizer(Folder(make(tmp_path, "gpt2", files, whole=False)))


def sentencepiece_file(tokens, model_type=2):
    def field(number, payload):
        return bytes([8 * number + 2, len(payload)]) + payload

    def piece(token, text):
        kind = 2 if token == 0 else 3 if token < 3 else 6 if text.startswith("<0x") else 1
        return field(1, text.encode()) + b"\x15" + struct.pack("<f", -token) + bytes([24, kind])

    pieces = b"".join(field(1, piece(*entry)) for entry in enumerate(tokens))
    return pieces + field(2, bytes([24, model_type])) + field(3, field(1, b"identity"))


def test_tokenizer_model_alone_serves_a_llama(tmp_path):
    vocabulary = llama().get_vocab()
    tokens = [*sorted(vocabulary, key=vocabulary.get)[:259], "▁b", "ab", "▁ab", "▁a", "▁", "a", "b"]
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    save(tmp_path, {CONFIG: settings, ADDED: {"<new>": len(tokens)}})
    path = tmp_path / "tokenizer.model"
    path.write_bytes(sentencepiece_file(tokens))
    found = read_tokenizer(Folder(tmp_path)).encode("ab ba</s>b é<new>").tokens
    assert " ".join(found) == "<s> ▁ab ▁b a </s> b ▁ <0xC3> <0xA9> <new>"
    for other in (sentencepiece_file(tokens, model_type=1), path.read_bytes()[:-1], b"IQ== 0\n"):
        path.write_bytes(other)
        assert read_tokenizer(Folder(tmp_path)) is None


NAMED = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
TOOLS_FILE = "additional_chat_templates/tool_use.jinja"


@pytest.mark.parametrize(
    "files",
    [
        {CONFIG: {"chat_template": "key"}, "chat_template.json": {"chat_template": "old"}},
        {CONFIG: {"chat_template": NAMED}},
        {CONFIG: {"chat_template": NAMED}, "chat_template.jinja": "file"},
        {CONFIG: {"chat_template": "key"}, "chat_template.jinja": "file", TOOLS_FILE: "tools"},
    ],
)
def test_templates_are_those_of_transformers(tmp_path, files):
    ours = chat_template_of(Folder(make(tmp_path, "gpt2", files)))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template
    expected = theirs if isinstance(theirs, dict) else {"default": theirs}
    assert {"default": ours.text, **ours.others} == expected


def test_a_processors_template_serves_where_there_is_no_other(tmp_path):
    make(tmp_path, "gpt2", {"chat_template.json": {"chat_template": "old"}})
    assert chat_template_of(Folder(tmp_path)).text == "old"


def test_every_file_of_a_tokenizer_is_copied(tmp_path):
    names = [CONFIG, MAP, ADDED, TOOLS_FILE, "vocab.json", "merges.txt", "tokenizer.model"]
    names += ["tokenizer.json", "chat_template.jinja", "chat_template.json"]
    source = save(tmp_path / "source", {name: name for name in [*names, "README.md"]})
    (out := tmp_path / "out").mkdir()
    copy_companions(Folder(source), out)
    copied = {str(p.relative_to(out)): p.read_text() for p in out.rglob("*") if p.is_file()}
    assert copied == {name: name for name in names}


@pytest.mark.hub
def test_smollm_gives_its_ids_without_tokenizer_json(tmp_path):
    from huggingface_hub import hf_hub_download

    for name in ("config.json", CONFIG, MAP, "vocab.json", "merges.txt"):
        (tmp_path / name).symlink_to(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = theirs.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    ids = encode(read_tokenizer(Folder(tmp_path)), text)
    assert len(ids) == 37
    assert ids == theirs(text).input_ids
