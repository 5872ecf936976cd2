"""What `--resume` refuses, and what it leaves alone."""

import json
import os
import random
import shutil

import pytest
from processes import run_here
from safetensors.numpy import load_file, save_file
from training.tiny_runs import TEXT, TINY, as_format_1, contents, log_of

from tensorproof.models import load
from tensorproof.models.training import store
from tensorproof.models.training.store import CHECKPOINT_FILE, Store

pytestmark = pytest.mark.usefixtures("without_plots")
MODEL_FILE = "model.safetensors"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """One run after two steps, and after four. The rate is still rising, whatever the end."""
    folder = tmp_path_factory.mktemp("runs")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorproof.models.training.running.try_plot", lambda store: None)
        for steps in (2, 4):
            options = *TINY, "--warmup", 9, "--steps", steps
            done = run_here("train", "text.txt", "--out", steps, *options, cwd=folder)
            assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def out(made, tmp_path):
    return shutil.copytree(made / "2", tmp_path / "out")


@pytest.fixture
def resume(made, out):
    def run(*options):
        return run_here(
            "train", made / "text.txt", "--out", out, "--resume", "--steps", 4, *options
        )

    return run


def assert_refused(resume, out, words):
    before = contents(out)
    done = resume()
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr
    assert contents(out) == before


def assert_ends_as_the_whole_run(resume, out, made, *options):
    done = resume(*options)
    assert done.returncode == 0, done.stderr
    assert (out / MODEL_FILE).read_bytes() == (made / "4" / MODEL_FILE).read_bytes()


def flip(path, byte, bit):
    with path.open("r+b") as file:
        file.seek(byte)
        flipped = file.read(1)[0] ^ 1 << bit
        file.seek(byte)
        file.write(bytes([flipped]))


def place_of(path, name):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return start + json.loads(data[8:start])[name]["data_offsets"][0]


@pytest.mark.parametrize("count", [500, pytest.param(None, marks=pytest.mark.slow)])
def test_any_flipped_bit_is_refused(out, count):
    path, chance = out / CHECKPOINT_FILE, random.Random(0)
    header = 8 + int.from_bytes(path.read_bytes()[:8], "little")
    bits = [*range(8 * 160), *range(8 * header - 64, 8 * header)]  # the checksum, and the padding
    for first, last in ((0, 8 * header), (8 * header, 8 * path.stat().st_size)):
        bits += chance.sample(range(first, last), count or 8 * header)
    for bit in bits:
        flip(path, *divmod(bit, 8))
        with pytest.raises(ValueError, match=r"damaged|truncated|not a safetensors"):
            Store(out, resume=True)
        flip(path, *divmod(bit, 8))
    assert Store(out, resume=True).saved.step == 2


def test_a_damaged_checkpoint_does_not_replace_the_model(resume, out):
    flip(out / CHECKPOINT_FILE, place_of(out / CHECKPOINT_FILE, "weight/transformer.wte.weight"), 0)
    assert_refused(resume, out, "its checksum does not match")


def test_format_1_resumes_to_the_same_model(resume, out, made):
    as_format_1(out)
    (out / ".tensorproof-drafts").mkdir()
    save_file(load_file(out / MODEL_FILE), out / MODEL_FILE)  # The same numbers, in other bytes.
    assert_ends_as_the_whole_run(resume, out, made)
    assert contents(out).keys() == contents(made / "4").keys()
    assert Store(out, resume=True).saved.format == 2


@pytest.mark.parametrize(
    ("name", "byte", "bit", "words"),
    [
        ("weight/transformer.h.0.attn.c_attn.weight", 0, 0, "one of them is damaged"),
        ("first/transformer.wte.weight", 3, 6, "no gradients give the moments"),
        ("second/transformer.wte.weight", 3, 7, "no gradients give the moments"),
        ("second/transformer.wte.weight", 3, 5, "no gradients give the moments"),
    ],
)
def test_damage_to_format_1_is_refused_where_it_shows(resume, out, name, byte, bit, words):
    as_format_1(out)
    flip(out / CHECKPOINT_FILE, place_of(out / CHECKPOINT_FILE, name) + byte, bit)
    assert_refused(resume, out, words)


def test_a_step_of_format_1_that_its_log_lacks_is_refused(resume, out):
    as_format_1(out, step=3)
    assert_refused(resume, out, "has no step 3")


def test_format_1_resumes_if_its_model_is_a_checkpoint_behind(resume, out, made):
    for name in (CHECKPOINT_FILE, "log.jsonl"):
        shutil.copy(made / "4" / name, out)
    as_format_1(out)
    assert_ends_as_the_whole_run(resume, out, made)
    assert (out / f"{MODEL_FILE}.old").read_bytes() == (made / "2" / MODEL_FILE).read_bytes()


def test_a_run_resumes_if_it_failed_between_its_checkpoint_and_its_model(
    resume, out, made, monkeypatch
):
    move = type(out).replace

    def fails_for_new_weights(draft, target):
        if draft.name == MODEL_FILE and Store(out, resume=True).saved.step == 3:
            raise OSError(5, "Input/output error")
        return move(draft, target)

    with monkeypatch.context() as patch:
        patch.setattr(type(out), "replace", fails_for_new_weights)
        for _ in range(2):
            assert "keeps the checkpoint of step 3" in resume("--save-every", 1).stderr
    assert_ends_as_the_whole_run(resume, out, made, "--save-every", 250)
    assert contents(out).keys() == contents(made / "4").keys()


@pytest.mark.parametrize("is_format_1", [False, True])
def test_a_users_files_stay(resume, out, made, is_format_1, monkeypatch):
    monkeypatch.setattr("tensorproof.models.training.plot.find_spec", lambda _: True)
    if is_format_1:
        as_format_1(out)
    own = {"generation_config.json": b'{"eos_token_id": 3}', "README.md": b"!", "loss.png": b"!"}
    for name, data in own.items():
        (out / name).write_bytes(data)
    for _ in range(2):
        assert_ends_as_the_whole_run(resume, out, made, "--save-every", 1)
        assert contents(out).items() >= own.items()


def test_a_users_weights_or_log_are_refused(resume, out, made):
    save_file({n: 2 * w for n, w in load_file(out / MODEL_FILE).items()}, out / MODEL_FILE)
    assert_refused(resume, out, "model.safetensors is not what this run wrote")
    (out / MODEL_FILE).unlink()
    (out / "log.jsonl").write_text('{"note": "mine"}\n')
    assert_refused(resume, out, "is not this run's log")
    (out / "log.jsonl").unlink()
    assert_ends_as_the_whole_run(resume, out, made)


def test_the_runs_own_config_follows_its_precision(resume, out):
    assert resume("--compute", "float64").returncode == 0
    assert json.loads((out / "config.json").read_text())["dtype"] == "float64"


def test_a_reader_finds_a_whole_model_or_none_after_every_rename(made, tmp_path, monkeypatch):
    out, move, moved, models = tmp_path / "out", type(made).replace, [], set()

    def moves_and_reads(draft, target):
        move(draft, target)
        moved.append(draft.name)
        if (out / "config.json").exists():
            assert contents(made / "2").keys() - {"log.jsonl"} <= {f.name for f in out.iterdir()}
            models.add(load(out)([[1, 2]]).numpy().tobytes())

    monkeypatch.setattr(type(out), "replace", moves_and_reads)
    options = *TINY, "--steps", 2, "--save-every", 1
    assert run_here("train", made / "text.txt", "--out", out, *options).returncode == 0
    assert len(models) == len(log_of(out)) == 3
    renewed = {name for name in moved if moved.count(name) > 1 and name[0] != "."}
    assert renewed == {CHECKPOINT_FILE, MODEL_FILE}


def test_the_log_and_each_draft_are_synced_before_the_checkpoint_is_replaced(
    resume, out, monkeypatch
):
    synced, move = set(), type(out).replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))

    def moves_what_is_synced(draft, target):
        files = [draft, out / "log.jsonl"] if draft.name == CHECKPOINT_FILE else [draft]
        assert {file.stat().st_ino for file in files} <= synced
        if draft.name == CHECKPOINT_FILE:
            synced.clear()
        move(draft, target)

    monkeypatch.setattr(type(out), "replace", moves_what_is_synced)
    assert resume().returncode == 0


def test_two_runs_do_not_share_a_folder_that_has_no_locks(out, tmp_path, monkeypatch):
    late = Store(tmp_path / "new", resume=False)
    out.rename(tmp_path / "new")

    def no_locks(*_):
        raise OSError(37, "No locks available")

    monkeypatch.setattr(store.fcntl, "flock", no_locks)
    with pytest.raises(FileExistsError, match="another run is writing"), late.claimed():
        pass
