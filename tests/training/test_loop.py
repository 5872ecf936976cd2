import json
from dataclasses import replace
from functools import partial

import pytest
from safetensors.numpy import load_file, save_file
from training.tiny_runs import (
    CORPUS,
    SIZES,
    assert_same_weights,
    contents,
    tiny_trainer,
    weights_of,
)

from tensorproof import kernels as tp
from tensorproof.models.training.data import Corpus
from tensorproof.models.training.loop import Run
from tensorproof.models.training.store import CHECKPOINT_FILE, LOG_FILE, Store
from tensorproof.models.training.trainer import DivergedError
from tensorproof.serialization.reader import metadata_of

# Most of a run's time goes to recording the update of each tensor, so this has few.
FEW_TENSORS = replace(SIZES, layers=1)


def export(trainer, folder):
    save_file(weights_of(trainer), folder / "result.safetensors")


def new_run(folder, resume=False, corpus=CORPUS, **options):
    trainer = tiny_trainer(sizes=FEW_TENSORS, **{"save_every": 2, "evaluate_every": 3} | options)
    return Run(trainer, corpus, Store(folder, resume), {"kind": "tiny"}, partial(export, trainer))


def finished(*arguments, **options):
    run = new_run(*arguments, **options)
    list(run.records())
    return run


def abandoned_after(step, *arguments, **options):
    records = new_run(*arguments, **options).records()
    while next(records)["step"] < step:
        pass
    records.close()


@pytest.mark.parametrize("compute", [tp.float32, tp.float16], ids=str)
def test_a_run_resumes_bit_for_bit_from_any_step(tmp_path, compute):
    finished(tmp_path / "whole", compute=compute)
    for step in (0, 3, 6):
        folder = tmp_path / str(step)
        abandoned_after(step, folder, compute=compute)
        with (folder / LOG_FILE).open("a") as log:
            log.write('{"step": 5, "lo')
        finished(folder, resume=True, compute=compute)
        assert contents(folder) == contents(tmp_path / "whole")


def test_a_run_goes_on_on_another_device(tmp_path, device):
    abandoned_after(4, tmp_path / "moved")
    moved = finished(tmp_path / "moved", resume=True, device=device)
    whole = finished(tmp_path / "whole")
    assert_same_weights(weights_of(moved.trainer), weights_of(whole.trainer), atol=1e-4)


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_goes_on_in_another_precision(tmp_path, order):
    first, then = (tp.float32, tp.float64)[::order]
    abandoned_after(4, tmp_path / "moved", compute=first)
    moved = finished(tmp_path / "moved", resume=True, compute=then)
    whole = finished(tmp_path / "whole", compute=then)
    assert_same_weights(weights_of(moved.trainer), weights_of(whole.trainer), atol=1e-4)


def test_a_run_that_is_asked_to_stop_saves_its_step(tmp_path):
    run = new_run(tmp_path, save_every=100)
    for record in run.records():
        run.stop_asked = record["step"] == 2
    assert Store(tmp_path, resume=True).saved.step == 3
    assert_same_weights(load_file(tmp_path / "result.safetensors"), weights_of(run.trainer))


@pytest.mark.parametrize("evaluate_every", [3, 100])
@pytest.mark.parametrize("save_every", [1, 2])
def test_a_run_that_diverges_keeps_its_last_good_checkpoint(tmp_path, save_every, evaluate_every):
    abandoned_after(2, tmp_path)
    before = load_file(tmp_path / CHECKPOINT_FILE)
    with pytest.raises(DivergedError, match=r"(began in \w+ in|has diverged).*\n.*of step 2;"):
        finished(tmp_path, True, rate=1e30, save_every=save_every, evaluate_every=evaluate_every)
    assert_same_weights(load_file(tmp_path / CHECKPOINT_FILE), before)
    assert finished(tmp_path, resume=True).trainer.steps_taken == 6


def test_ruined_weights_whose_loss_is_finite_replace_no_checkpoint(tmp_path):
    abandoned_after(2, tmp_path)
    with pytest.raises(DivergedError, match=r"step 4 is \S+, so the run has diverged\n.*step 2;"):
        finished(tmp_path, True, rate=1e5, save_every=1)
    assert Store(tmp_path, resume=True).saved.step == 2


def test_a_folder_that_holds_something_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for resume in (False, True):
        with pytest.raises(FileExistsError, match="already holds something"):
            Store(tmp_path, resume)
    finished(tmp_path / "run")
    with pytest.raises(FileExistsError, match="continue it with `resume=True`"):
        Store(tmp_path / "run", resume=False)


def test_two_runs_cannot_share_a_folder(tmp_path):
    first, late = new_run(tmp_path).records(), new_run(tmp_path)
    next(first)
    with pytest.raises(FileExistsError, match="another run is writing"):
        finished(tmp_path, resume=True)
    list(first)
    with pytest.raises(FileExistsError, match="another run is writing"):
        next(late.records())


def test_other_data_is_refused(tmp_path):
    abandoned_after(2, tmp_path)
    with pytest.raises(ValueError, match="other data"):
        finished(tmp_path, resume=True, corpus=Corpus.of_text(CORPUS.training.ids[1:], 8, 0.1))


def test_a_newer_or_damaged_checkpoint_is_refused(tmp_path):
    abandoned_after(0, tmp_path)
    path = tmp_path / CHECKPOINT_FILE
    tensors, key = load_file(path), "tensorproof.training"
    fields = json.loads(metadata_of(path)[key])
    save_file(tensors, path, {key: json.dumps(fields | {"format": 3})})
    with pytest.raises(ValueError, match="format 3, and this version reads only 1 and 2"):
        Store(tmp_path, resume=True)
    save_file(tensors, path, {key: json.dumps(fields)})
    with pytest.raises(ValueError, match="has lost its checksum"):
        Store(tmp_path, resume=True)
    del tensors["first/transformer.wte.weight"]
    save_file(tensors, path, {key: json.dumps(fields | {"format": 1})})
    with pytest.raises(ValueError, match=r"1 missing \(first/transformer.wte.weight\)"):
        finished(tmp_path, resume=True)
    save_file(tensors, path)
    with pytest.raises(ValueError, match="not a checkpoint"):
        Store(tmp_path, resume=True)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        Store(tmp_path, resume=True)
