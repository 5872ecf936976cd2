"""A load by name reads one commit, and never takes a failure for an absent file."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import errors, hf_hub_download
from models.checkpoints import edit_json, edit_tensors
from models.gguf_files import tiny_llama, write
from models.lora import make_adapter
from models.mock_hub import serving
from processes import run_here

from tensorproof.models import load
from tensorproof.models.formats import hub as hub_module
from tensorproof.models.formats.source import open_source
from tensorproof.models.lora.config import plain_config

NAME, IDS = "someone/tiny", [[5, 250, 17]]
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
# What each program asks for when it loads a model with its tokenizer.
OF_RELEASE = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
OF_TRANSFORMERS = [*OF_RELEASE, "adapter_config.json", "tokenizer_config.json", "vocab.json"]
OF_TRANSFORMERS += ["merges.txt", "added_tokens.json", "special_tokens_map.json"]
OF_TRANSFORMERS += ["chat_template.jinja"]
FAILURES = ["down", "hanging", "gated"]


@pytest.fixture
def hub(monkeypatch, tmp_path, folder):
    edit_json(folder / "generation_config.json", eos_token_id=7)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "README.md").write_text("A model.")
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.first = hub.push(NAME, folder)
        hub.snapshot = tmp_path / "cache" / "models--someone--tiny" / "snapshots" / hub.first
        yield hub


@pytest.fixture
def newer(folder, tmp_path):
    """Of the same shapes, so that nothing but the logits would show a mixture."""
    newer = shutil.copytree(folder, tmp_path / "newer")
    edit_json(newer / "config.json", activation_function="relu")
    edit_tensors(newer, lambda tensors: {name: 2 * x for name, x in tensors.items()})
    return newer


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return make_adapter(tiny, tmp_path_factory.mktemp("adapter"))


def logits(name, **options):
    return load(name, **options)(IDS).numpy()


def fill_cache(filenames):
    for filename in filenames:
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(NAME, filename)


@pytest.mark.parametrize("has_api", [True, False])
def test_a_push_between_two_requests_is_not_seen(hub, folder, newer, has_api):
    hub.has_api = has_api
    hub.interfere = lambda file: len(hub.requests) == 2 and not hub.push(NAME, newer)
    np.testing.assert_array_equal(logits(NAME), logits(folder))
    assert hub.refs[NAME]["main"] != hub.first
    assert "README.md" not in hub.requests


def test_a_revision_is_a_branch_or_a_commit(hub, folder, newer):
    hub.push(NAME, newer, "refs/pr/1")
    np.testing.assert_array_equal(logits(f"{NAME}@refs/pr/1"), logits(newer))
    np.testing.assert_array_equal(logits(NAME), logits(folder))
    hub.push(NAME, newer)
    hub.fail("down")
    np.testing.assert_array_equal(logits(NAME, revision="refs/pr/1"), logits(newer))
    np.testing.assert_array_equal(logits(NAME, revision=hub.first), logits(folder))


def test_the_hubs_own_client_moves_a_cached_model_to_a_newer_commit(hub, folder, newer):
    load(NAME)
    hub.push(NAME, newer)
    np.testing.assert_array_equal(logits(NAME), logits(folder))
    fill_cache(["config.json"])
    np.testing.assert_array_equal(logits(NAME), logits(newer))


def test_an_old_commit_without_its_weights_is_not_completed(hub, newer):
    fill_cache(["config.json", "tokenizer.json"])
    hub.push(NAME, newer)
    np.testing.assert_array_equal(logits(NAME), logits(newer))


def test_adapters_tokenizers_and_gguf_files_have_revisions(hub, folder, adapter, tmp_path):
    (files := tmp_path / "files").mkdir()
    path = write(files / "m[1].gguf", *tiny_llama())
    hub.push("someone/gguf", files, "v1")
    hub.push("someone/adapter", adapter, "v1")
    hub.push("someone/tokenizer", folder, "v1")
    for _ in range(2):
        hub.requests.clear()
        np.testing.assert_array_equal(logits("someone/gguf/m[1].gguf@v1"), logits(path))
        adapted = logits(folder, adapter="someone/adapter@v1")
        np.testing.assert_array_equal(adapted, logits(folder, adapter=adapter))
        found = open_source("someone/tokenizer@v1").find("tokenizer.json")
        assert found.read_bytes() == (folder / "tokenizer.json").read_bytes()
    assert hub.requests == []
    with pytest.raises(FileNotFoundError, match=r"other\.gguf does not exist in someone/gguf@v1"):
        load("someone/gguf/other.gguf@v1")


def test_peft_finds_the_revision_of_a_base_under_its_own_key():
    config = plain_config(f"{NAME}@v1", ["c_attn"], rank=2, alpha=4, transposed=True)
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, "v1")


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("someone/absent", None, "neither a folder nor a model on"),
        ("someone--tiny", None, "neither a folder nor a model on"),
        (NAME, "v9", "tiny@v9: .* no such branch"),
        (f"{NAME}@", None, "a revision is a branch"),
        (f"{NAME}@a/../b", None, "a revision is a branch"),
        (f"{NAME}@v1", "v2", "give only one"),
        (".", "v1", "only a name on the Hub"),
        (Path(NAME), None, "does not exist"),
    ],
    ids=str,
)
def test_a_wrong_name_is_one_line(hub, name, revision, message):
    with pytest.raises((OSError, ValueError), match=message) as raised:
        load(name, revision=revision)
    assert "\n" not in str(raised.value)


def test_a_folder_may_have_an_at_sign(hub, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    load(folder.rename("run@3").name)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("has_api", "file"),
    [
        (True, ""),
        (True, "config.json"),
        (True, "generation_config.json"),
        (True, "tokenizer.json"),
        (False, "adapter_config.json"),
        (False, "tokenizer_config.json"),
    ],
)
def test_a_failed_request_is_an_error_until_it_succeeds(hub, has_api, file):
    hub.has_api = has_api
    hub.fail("down", only=file)
    for _ in range(2):
        with pytest.raises(ConnectionError, match=r"did not supply it \(status 503\)$"):
            load(NAME)
    hub.interfere = lambda file: None
    assert load(NAME)._generator.eos == (7,)


def test_a_gated_model_says_what_to_do(hub):
    hub.fail("gated")
    with pytest.raises(PermissionError, match="accept its terms"):
        load(NAME)


@pytest.mark.parametrize("has_api", [True, False])
def test_after_one_load_no_command_asks_the_hub(hub, folder, tmp_path, has_api):
    hub.has_api = has_api
    load(NAME)
    hub.requests.clear()
    assert load(NAME)._generator.chat_template().text == TEMPLATE
    assert run_here("convert", NAME, "--out", tmp_path / "out").returncode == 0
    assert hub.requests == []

    (hub.snapshot / "chat_template.jinja").unlink()
    hub.fail("down")
    with pytest.raises(ConnectionError, match=r"chat_template\.jinja of .* is not cached"):
        load(NAME).chat()


def test_a_cache_that_transformers_filled_is_enough(hub, caplog):
    fill_cache(OF_TRANSFORMERS)
    hub.requests.clear()
    checkpoint = load(NAME)._generator
    assert (checkpoint.eos, checkpoint.chat_template().text) == ((7,), TEMPLATE)
    assert (hub.requests, caplog.messages) == ([], [])


@pytest.mark.parametrize("how", FAILURES)
def test_an_older_cache_loads_after_one_brief_question(hub, tmp_path, caplog, monkeypatch, how):
    fill_cache(OF_RELEASE)
    hub.requests.clear()
    hub.fail(how)
    monkeypatch.setattr(hub_module, "BRIEF_SECONDS", 0.2)
    model = load(NAME)
    assert model._generator.eos == (7,)
    assert len(hub.requests) <= 1
    assert ["cached files alone" in message for message in caplog.messages] == [True]
    with pytest.raises(ConnectionError, match="does not tell whether"):
        model.chat()
    refused = run_here("convert", NAME, "--out", tmp_path / "out")
    assert (refused.returncode, "does not tell whether" in refused.stderr) == (1, True)


def test_an_older_cache_gains_the_files_that_it_lacks(hub, folder, adapter, tmp_path):
    both = shutil.copytree(adapter, shutil.copytree(folder, tmp_path / "both"), dirs_exist_ok=True)
    hub.push(NAME, both)
    fill_cache(OF_RELEASE)
    for _ in range(2):
        hub.requests.clear()
        np.testing.assert_array_equal(logits(NAME), logits(folder, adapter=adapter))
    assert hub.requests == []


def test_an_older_cache_does_not_do_without_a_file_that_is_known_to_exist(hub, folder):
    (folder / "tokenizer_config.json").write_text("{}")
    hub.push(NAME, folder)
    fill_cache(OF_RELEASE)
    hub.fail("down", only="tokenizer_config.json")
    with pytest.raises(ConnectionError, match=r"tokenizer_config\.json of .*status 503"):
        load(NAME)


@pytest.mark.parametrize(("has_api", "cached"), [(True, OF_RELEASE), (True, []), (False, [])])
def test_a_mirror_may_give_no_reason_for_a_404(hub, folder, caplog, has_api, cached):
    fill_cache(cached)
    hub.has_api, hub.gives_reasons = has_api, False
    for _ in range(2):
        hub.requests.clear()
        np.testing.assert_array_equal(logits(NAME), logits(folder))
    assert (hub.requests, caplog.messages) == ([], [])


def test_a_server_that_answers_404_to_everything_marks_nothing_as_absent(hub, caplog):
    fill_cache(OF_RELEASE)
    hub.interfere = lambda file: (404, "")
    load(NAME)
    assert len(caplog.messages) == 1
    hub.interfere = lambda file: None
    assert load(NAME)._generator.chat_template().text == TEMPLATE


@pytest.mark.parametrize("lacking", OF_RELEASE)
def test_a_file_that_is_only_not_cached_is_not_absent(hub, lacking):
    fill_cache([name for name in OF_TRANSFORMERS if name != lacking])
    hub.fail("down")
    with pytest.raises(ConnectionError, match="is not cached"):
        load(NAME)


def test_a_whole_download_loads_though_it_marks_no_file_as_absent(hub, folder):
    (folder / "generation_config.json").unlink()
    (folder / ".gitattributes").touch()
    hub.push(NAME, folder)
    fill_cache(path.name for path in folder.iterdir())
    hub.fail("down")
    np.testing.assert_array_equal(logits(NAME), logits(folder))


def test_offline_does_without_a_generation_config_that_no_mark_calls_absent(
    hub, folder, monkeypatch, caplog
):
    fill_cache(name for name in OF_TRANSFORMERS if name != "generation_config.json")
    hub.fail("down")
    with pytest.raises(ConnectionError, match=r"generation_config\.json"):
        load(NAME)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    np.testing.assert_array_equal(logits(NAME), logits(folder))
    assert "generation_config.json" in caplog.text


def test_templates_in_a_subfolder_are_listed(hub, folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "rag.jinja").write_text(json.dumps(1))
    hub.push(NAME, folder)
    for source in (open_source(NAME), open_source(folder)):
        assert source.names("additional_chat_templates") == ["rag.jinja"]
        assert source.names("absent") == []
