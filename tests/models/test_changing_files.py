"""A load reads one version of each file, with work in proportion to its tensors."""

import copy
import json
import os
import pickle
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from models.checkpoints import edit_json, make_checkpoint
from models.gguf_files import tiny_llama, write
from models.lora import make_adapter
from safetensors.numpy import load_file, save_file

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models import Config, load
from tensorproof.models.families import BUILT_IN
from tensorproof.models.formats import filling
from tensorproof.models.formats.checkpoint import named_once
from tensorproof.models.formats.microgpt import write_microgpt
from tensorproof.models.formats.source import read_config
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.lora.config import AdapterConfig
from tensorproof.models.quantization.conversion import write_folder
from tensorproof.serialization import reader
from tensorproof.serialization.pinned import PinnedFile

IDS = [[1, 2, 0]]
FORMATS = ["single", "shards", "gguf", "adapter", "microgpt"]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


@pytest.fixture(scope="module")
def originals(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    shutil.copytree(tiny, root / "single")
    make_checkpoint(root / "shards", shard_size="30KB")
    make_adapter(tiny, root / "adapter")
    for name in ("gguf", "microgpt"):
        (root / name).mkdir()
    write(root / "gguf" / "model.gguf", *tiny_llama())
    meta = {"vocab_size": 3, "chars": ["a", "b"]}
    nn.seed(0)
    write_microgpt(root / "microgpt", meta, BUILT_IN["microgpt"].build(Config(root, meta)))
    return root


class Model:
    """A copy of one format's files, and another version of each that holds weights."""

    def __init__(self, kind, originals, tmp_path):
        self.folder = shutil.copytree(originals / kind, tmp_path / kind)
        self.files = [p for p in self.folder.iterdir() if p.suffix in (".safetensors", ".gguf")]
        self.arguments = {"name_or_folder": self.files[0] if kind == "gguf" else self.folder}
        if kind == "adapter":
            self.arguments = {"name_or_folder": originals / "single", "adapter": self.folder}

    def logits(self):
        return load(**self.arguments)(IDS).numpy()

    def renew(self, in_place=False):
        for path in self.files:
            data = bytearray(path.read_bytes())
            data[-64:] = np.full(16, 0.5, "f4").tobytes()
            with open(
                path if in_place else path.with_suffix(".new"), "r+b" if in_place else "wb"
            ) as f:
                f.write(data)
            if not in_place:
                path.with_suffix(".new").replace(path)


@pytest.fixture(params=FORMATS)
def model(request, originals, tmp_path):
    return Model(request.param, originals, tmp_path)


@contextmanager
def at_first_weight(action):
    """Do this just before the first numbers of any tensor reach a device, by either way."""
    done = []

    def watching(function):
        def watched(*arguments, **options):
            if not done:
                done.append(action())
            return function(*arguments, **options)

        return watched

    with (
        mock.patch.object(tp, "asarray", watching(tp.asarray)),
        mock.patch.object(filling, "_run_all", watching(filling._run_all)),
    ):
        yield
    assert done


def test_a_rename_over_the_weights_is_not_seen(model):
    before = model.logits()
    with at_first_weight(model.renew):
        during = load(**model.arguments)
    np.testing.assert_array_equal(during(IDS).numpy(), before)
    assert not np.array_equal(model.logits(), before)


def test_a_write_to_the_weights_is_an_error(model):
    refusal = pytest.raises(OSError, match="changed while it was being read")
    with at_first_weight(lambda: model.renew(in_place=True)), refusal:
        model.logits()
    refusal = pytest.raises(OSError, match="changed while it was being read")
    with at_first_weight(lambda: [os.truncate(path, 100) for path in model.files]), refusal:
        model.logits()


def test_a_conversion_reads_one_version(originals, tmp_path):
    model = Model("shards", originals, tmp_path)
    before = model.logits()
    with at_first_weight(model.renew):
        write_folder(open_checkpoint(model.folder), tmp_path / "out", device="cpu")
    np.testing.assert_array_equal(load(tmp_path / "out")(IDS).numpy(), before)


def test_shards_that_are_replaced_as_they_are_opened_are_not_mixed(originals, tmp_path):
    model, parse = Model("shards", originals, tmp_path), reader._parse
    with (
        mock.patch.object(reader, "_parse", lambda file: model.renew() or parse(file)),
        pytest.raises(OSError, match=r"00001-of.* changed while"),
    ):
        model.logits()


def test_a_config_may_be_saved_again_but_not_changed(tiny, folder):
    def load_with(**changes):
        config, parse = folder / "config.json", reader._parse
        save = lambda file: edit_json(config, **changes) or parse(file)  # noqa: E731
        edit_json(config)
        with mock.patch.object(reader, "_parse", save):
            return load(folder)(IDS).numpy()

    np.testing.assert_array_equal(load_with(), load(tiny)(IDS).numpy())
    with pytest.raises(OSError, match=r"config\.json changed while"):
        load_with(activation_function="relu")


def test_a_conversion_takes_no_tokenizer_that_came_after_its_weights(folder, tmp_path):
    checkpoint = open_checkpoint(folder)
    edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(OSError, match=r"tokenizer\.json changed while"):
        write_folder(checkpoint, tmp_path / "out", device="cpu")


def test_a_loaded_model_needs_its_files_no_more(model):
    (model.folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    opened, begin = [], PinnedFile.__init__
    with mock.patch.object(PinnedFile, "__init__", lambda f, p: opened.append(f) or begin(f, p)):
        loaded = load(**model.arguments)
    template = load(**model.arguments)._generator.chat_template()
    shutil.rmtree(model.folder)
    assert (template is None) == (model.folder.name in ("gguf", "microgpt"))
    for other in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        assert other._generator.chat_template() == template
    for file in (file for file in opened if file.path in model.files):
        with pytest.raises(ValueError, match="was closed"):
            file.read(0, 1)


def test_a_broken_template_stops_only_a_chat(folder):
    (folder / "chat_template.jinja").write_bytes(b"\xff")
    loaded = load(folder)
    with pytest.raises(ValueError, match=r"chat_template\.jinja is not UTF-8"):
        loaded.chat()


def test_a_git_lfs_pointer_is_called_one(model):
    for path in sorted(set(model.folder.iterdir()) - {model.folder / "README.md"}):
        data = path.read_bytes()
        path.write_text(POINTER)
        with pytest.raises(ValueError, match=f"{path.name} is a Git LFS pointer.*git lfs pull"):
            model.logits()
        path.write_bytes(data)


def test_a_pointer_in_place_of_a_file_that_is_not_needed_does_no_harm(folder):
    (folder / "tokenizer.model").write_text(POINTER)
    assert load(folder).encode("a")


def test_a_broken_link_is_not_an_absent_file(folder):
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").symlink_to("../blobs/1f")
    with pytest.raises(FileNotFoundError, match=r"generation_config\.json is a link to"):
        load(folder)


def test_each_byte_of_a_file_of_many_tensors_is_read_about_once(tmp_path):
    config = {"model_type": "gpt2", "n_embd": 2, "n_head": 1, "n_layer": 40, "vocab_size": 3}
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_positions": 4}))
    with nn.without_weights():
        tensors, _ = named_once(BUILT_IN["gpt2"].build(read_config(tmp_path / "config.json")))
    path = tmp_path / "model.safetensors"
    save_file({name: np.ones(slot.stored_shape, "f4") for name, slot in tensors.items()}, path)
    with (
        mock.patch("os.preadv", wraps=os.preadv) as read,
        mock.patch("os.open", wraps=os.open) as o,
    ):
        load(tmp_path)
    assert [call.args[0] for call in o.call_args_list].count(path) == 1
    total = sum(len(call.args[1][0]) for call in read.call_args_list)
    assert 0 <= total - path.stat().st_size < 1000


def test_an_adapter_that_names_each_module_compiles_no_pattern(tmp_path):
    names = [f"model.layers.{i}.mlp.up_proj" for i in range(500)]
    ranks = {name: 1 + i for i, name in enumerate(names)}
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps({"target_modules": names, "rank_pattern": ranks}))
    with mock.patch.object(AdapterConfig, "_compiled", side_effect=AssertionError):
        config = AdapterConfig(path)
    assert {name: config.rank(name) for name in names if config.targets(name)} == ranks
    assert not config.targets("model.layers.500.mlp.up_proj")


def test_a_damaged_header_is_refused_just_where_the_library_refuses_it(tmp_path):
    path, random, verdicts = Path(tmp_path, "t.safetensors"), np.random.default_rng(0), []
    tensors = {"a": np.arange(6, dtype="f4").reshape(2, 3), "b": np.ones((4, 1), "f2")}
    save_file(tensors | {"c": np.ones((0, 2), "i8")}, path)
    data = path.read_bytes()
    digits = [at for at in range(8, len(data) - 32) if data[at] in b'0123456789",[]{}']
    for at in [*range(8), *random.choice(digits, 300)]:
        path.write_bytes(data[:at] + bytes([random.choice(list(b"0123468-. "))]) + data[at + 1 :])
        try:
            theirs = {name: (x.shape, x.tobytes()) for name, x in load_file(path).items()}
        except Exception:
            theirs = None
        try:
            stored = reader.tensors_in(path)
            is_known = all(t.dtype_code in reader.DTYPES for t in stored)
            ours = {t.name: (t.shape, t.rows(0, t.shape[0]).tobytes()) for t in stored if is_known}
        except ValueError:
            ours = None
        assert (ours or None) == theirs, path.read_bytes()
        verdicts.append(theirs is None)
    assert set(verdicts) == {True, False}
