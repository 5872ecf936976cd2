"""`train` and `finetune` from Python, from a checkpoint, with dropout, and in other spellings."""

import inspect
import json
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import typer
from models import gguf_files
from models.test_gguf_tokenizer import BYTE_PAIRS
from processes import output_of, run_python
from safetensors.numpy import load_file
from training.test_processes import MPIEXEC, needs_mpi
from training.tiny_runs import TEXT, contents, log_of

from tensorproof import models
from tensorproof.cli.main import app
from tensorproof.cli.spellings import _OTHERS
from tensorproof.models import families

STEPS = {"context": 32, "batch_size": 4, "steps": 4, "warmup": 0, "plot": False, "device": "cpu"}
NEW = {"layers": 1, "width": 16, "heads": 2, **STEPS}
COMMANDS = typer.main.get_command(app).commands

pytestmark = pytest.mark.usefixtures("without_plots")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    (folder / "text.txt").write_text(TEXT + "#:?.+IRpnto", encoding="utf-8")
    options = NEW | {"width": 32, "context": 64, "family": "llama", "lr": 0.01}
    return models.train(folder / "text.txt", folder / "model", **options).folder


@pytest.fixture(params=["train", "init", "finetune"])
def run(request, text, base, tmp_path):
    """Each kind of run, into `out`."""

    def run(out="out", **options):
        if request.param == "finetune":
            return models.finetune(base, text, tmp_path / out, **STEPS | options)
        usual = NEW if request.param == "train" else STEPS | {"init": base}
        return models.train(text, tmp_path / out, **usual | options)

    return run


def stop_after(step, number=signal.SIGINT):
    """The signal comes as that step's successor begins."""
    return lambda now: now.step == step - 1 and signal.raise_signal(number)


def losses_of(folder):
    return [record["loss"] for record in log_of(folder)[1:]]


def test_generation_imports_no_training():
    loaded = output_of("""
        import sys, tensorproof.cli.main, tensorproof.models
        print(*sys.modules)
    """).split()

    assert [name for name in loaded if re.search(r"models\.training|\.optim\b", name)] == []
    assert set(models.__all__) <= set(dir(models))


@pytest.mark.parametrize("function", [models.train, models.finetune])
def test_a_function_takes_and_documents_all_that_its_command_does(function):
    keywords = inspect.signature(function).parameters.keys()
    flags = {parameter.name for parameter in COMMANDS[function.__name__].params}
    of_tp_profile = {"profile", "profile_by", "profile_trace"}

    assert keywords - {"progress", "report", "plot"} == flags - {"json", *of_tp_profile}
    assert set(re.findall(r"^ {8}(\w+): ", function.__doc__, re.M)) >= keywords - {"file", "out"}


def test_the_function_writes_and_reports_what_the_command_does(train, text, tmp_path, capsys):
    printed = train(text, "--rate", 0.01, "--decay", 0.5, "--device", "cpu", out="command")
    seen, lines = [], []
    options = NEW | {
        "lr": np.float64(0.01),
        "steps": np.int64(4),
        "weight_decay": 0.5,
        "plot": True,
    }

    result = models.train(
        text, tmp_path / "out", **options, progress=seen.append, report=lines.append
    )

    log = log_of(result.folder)
    assert contents(result.folder) == contents(tmp_path / "command")
    assert lines == printed.err.splitlines()
    assert str(replace(result, folder=tmp_path / "command")) == printed.out.strip()
    assert (result.steps, result.record, result.device) == (4, log[-1], "cpu")
    assert (result.loss, result.held_out_loss) == (log[-1]["loss"], log[-1]["held_out_loss"])
    assert [(now.step, now.steps, now.loss, now.lr) for now in seen] == [
        (line["step"], 4, line.get("loss"), line.get("rate")) for line in log
    ]
    assert capsys.readouterr() == ("", "")


def test_ctrl_c_loses_nothing_with_dropout_either(run, tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    whole = run("whole", dropout=0.3)

    with pytest.raises(KeyboardInterrupt, match="after step 2; go on with `resume=True`") as stop:
        run(dropout=0.3, progress=stop_after(2))
    resumed = run(resume=True)

    assert (stop.value.result.steps, stop.value.result.loss) == (2, losses_of(whole.folder)[1])
    assert signal.getsignal(signal.SIGINT) is handler
    assert contents(resumed.folder) == contents(whole.folder)
    assert run(resume=True).record == whole.record


def test_dropout_is_for_the_steps_alone(run):
    """At a rate of 0 the weights stay, so only dropout can move a loss."""
    plain, dropped = (log_of(run(str(p), dropout=p, lr=0, steps=2).folder) for p in (0, 0.3))

    assert all(a["loss"] != b["loss"] for a, b in zip(plain[1:], dropped[1:], strict=True))
    assert len({log[at]["held_out_loss"] for log in (plain, dropped) for at in (0, -1)}) == 1


def test_a_new_gpt2_records_its_dropout(train, text, tmp_path):
    train(text, "--dropout", 0.25, "--steps", 1)

    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert [config[f"{place}_pdrop"] for place in ("embd", "resid", "attn")] == [0.25, 0.25, 0]


@needs_mpi
def test_two_ranks_give_the_losses_of_one_process_in_call_after_call(text, tmp_path):
    options = NEW | {"dropout": 0.3, "lr": 0.01}
    tuning = STEPS | {"dropout": 0.3, "lr": 0.01}
    script = f"""
from tensorproof import models
first = models.train("text.txt", "two", **{options})
second = models.finetune(first.folder, "text.txt", "two-adapter", **{tuning})
open(f"rank{{second.rank}}", "w").write(repr(second.loss))
"""
    done = run_python("-n", "2", sys.executable, "-c", script, python=MPIEXEC, cwd=tmp_path)
    one = models.train(text, tmp_path / "one", accumulate=2, **options).folder
    models.finetune(one, text, tmp_path / "one-adapter", accumulate=2, **tuning)

    assert (done.returncode, done.stderr) == (0, "")
    for name in ("", "-adapter"):
        ours, theirs = (losses_of(tmp_path / f"{count}{name}") for count in ("two", "one"))
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert {(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)} == {repr(ours[-1])}


def test_a_callback_that_fails_leaves_a_run_to_resume_in_any_thread(text, tmp_path):
    with pytest.raises(ZeroDivisionError) as failure:  # which keeps the run's frames alive
        models.train(text, tmp_path / "out", **NEW, progress=lambda now: 1 / (now.step - 2))

    with ThreadPoolExecutor() as pool:
        resumed = pool.submit(models.train, text, tmp_path / "out", resume=True, plot=False)
    assert (failure.type, resumed.result().steps) == (ZeroDivisionError, 4)


@pytest.mark.parametrize(
    ("options", "in_python", "in_flags", "status"),
    [
        ({"key_heads": 1}, "`key_heads=` needs a family", "--key-heads needs a family", 2),
        ({"lr": -1}, "`lr` must be a number", ": rate must be a number", 2),
        ({"save_every": 0}, "`save_every` must be", ": save every must be", 2),
        ({"dropout": 1}, "`dropout` must be", ": dropout must be", 2),
        ({"batch_size": 99}, "lower `batch_size=` or `context=`", "lower --batch or --context", 1),
        ({"format": "csv"}, "`format=` is one of", "--format is one of", 2),
        (
            {"init": "x"},
            "`layers=` does not go with `init=`",
            "--layers does not go with --init",
            2,
        ),
    ],
)
def test_an_error_speaks_as_its_caller_does(
    train, text, tmp_path, options, in_python, in_flags, status
):
    with pytest.raises(ValueError, match=re.escape(in_python)):
        models.train(text, tmp_path / "out", **NEW | options)
    [(name, value)] = options.items()

    assert in_flags in train(text, f"--{name}", value, status=status).err
    assert not (tmp_path / "out").exists()


def test_the_errors_of_a_folder_that_holds_a_run(train, text, base):
    with pytest.raises(FileExistsError, match="continue it with `resume=True`"):
        models.train(text, base)
    with pytest.raises(ValueError, match="has `family='llama'`, which cannot become gpt2"):
        models.train(text, base, resume=True, family="GPT2")
    with pytest.raises(ValueError, match="was not begun with `init=`"):
        models.train(text, base, resume=True, init=base)

    assert "has --layers 1, which" in train(text, "--resume", "--layers", 2, out=base, status=2).err


def test_every_other_spelling_reaches_its_option():
    reached = set()
    for command in COMMANDS.values():
        spellings = [spelling for parameter in command.params for spelling in parameter.opts]
        assert len(spellings) == len(set(spellings))
        reached |= set(spellings)
    typed = "f --output-dir o --learning_rate 0.5 --weight-decay=2 --batch-size 3 --n_embd 8"

    given = (
        COMMANDS["train"].make_context("train", typed.split(), **app.info.context_settings).params
    )

    assert {spelling for others in _OTHERS.values() for spelling in others} <= reached
    assert [given[n] for n in ("lr", "weight_decay", "batch_size", "width")] == [0.5, 2, 3, 8]


def test_a_family_is_an_object_or_a_name_in_its_own_case(train, text, tmp_path, monkeypatch):
    monkeypatch.setattr(families, "_registered", {})
    family = replace(families.BUILT_IN["llama"], model_type="MyGPT", architecture=None, gguf=None)

    models.train(text, tmp_path / "object", family=family, **NEW)
    models.register(family)
    train(text, "--family", "MyGPT", "--device", "cpu")
    train(text, "--family", "mygpt", "--resume")

    assert contents(tmp_path / "out") == contents(tmp_path / "object")
    assert models.load(tmp_path / "out").config["model_type"] == "MyGPT"
    with pytest.raises(ValueError, match="llama is built in"):
        models.train(text, tmp_path / "x", family=replace(family, model_type="llama"))


def test_a_given_tokenizer_gains_no_token(text, tmp_path):
    tokenizer = models.character_tokenizer(sorted(set(TEXT), reverse=True))
    before = tokenizer.to_str()

    result = models.train(text, tmp_path / "out", tokenizer=tokenizer, format="lines", **NEW)

    assert tokenizer.to_str() == before
    assert models.load(result.folder).encode("café")[1:] == tokenizer.encode("café").ids


@pytest.mark.parametrize("form", ["folder", "bfloat16", "4 bits", "Model", "gguf", "microgpt"])
def test_init_starts_from_a_models_weights_and_trains_them_all(base, text, tmp_path, form):
    init = tmp_path / "init"
    if form == "gguf":
        metadata, tensors = gguf_files.tiny_llama("Q4_1")
        metadata |= {f"tokenizer.ggml.{key}": value for key, value in BYTE_PAIRS.items()}
        init = gguf_files.write(tmp_path / "init.gguf", metadata, tensors)
    elif form == "microgpt":
        models.train(text, init, family="microgpt", context=32, steps=1, plot=False)
    else:
        options = {"bfloat16": {"dtype": "bfloat16"}, "4 bits": {"bits": 4}}.get(form, {})
        models.convert(base, init, **options)
    start = models.load(init, "cpu")
    options = STEPS | {"init": start if form == "Model" else init, "steps": 1, "context": 16}

    same = models.load(models.train(text, tmp_path / "same", **options, lr=0).folder, "cpu")
    result = models.train(text, tmp_path / "out", **options)

    ids = [start.encode("3 squared is 9")]
    assert same.encode("3 squared is 9") == ids[0]
    np.testing.assert_allclose(same(ids).numpy(), start(ids).numpy(), atol=1e-4)
    before, after = (load_file(tmp_path / out / "model.safetensors") for out in ("same", "out"))
    assert {weights.dtype.name for weights in after.values()} == {"float32"}
    # AdamW's first step moves a weight by the rate.
    moves = [np.abs(after[name] - before[name]).max() for name in before]
    np.testing.assert_allclose(moves, 5e-5, rtol=0.05)
    assert result.record["rate"] == 5e-5


def test_init_learns_conversations_and_transformers_opens_the_folder(
    command, base, chats, tmp_path
):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    out = tmp_path / "out"
    models.convert(base, tmp_path / "small", bits=8, dtype="bfloat16")
    printed = command("train", chats, "--init", tmp_path / "small", "--out", out, "--steps", 2)

    assert "has no chat template, so the new model brings a plain one" in printed.err
    ours, theirs = models.load(out), AutoModelForCausalLM.from_pretrained(out)
    question = [{"role": "user", "content": "1 + 1?"}]
    ids = AutoTokenizer.from_pretrained(out).apply_chat_template(
        question, add_generation_prompt=True, return_dict=False
    )
    assert ours.chat().stream("1 + 1?").prompt_tokens == ids
    with torch.no_grad():
        np.testing.assert_allclose(
            ours([ids]).numpy(), theirs(torch.tensor([ids])).logits, atol=1e-5
        )


def test_a_run_from_a_checkpoint_resumes_on_that_one_alone(command, base, text, tmp_path):
    model, options = models.load(base, "cpu"), STEPS | {"lr": 0.01}
    whole = models.train(text, tmp_path / "whole", init=base, **options).folder
    for out, init in {"named": base, "held": model}.items():
        with pytest.raises(models.TrainingInterrupted) as stop:
            models.train(
                text, tmp_path / out, init=init, **options, progress=stop_after(2, signal.SIGTERM)
            )
        assert stop.value.signal == signal.SIGTERM

    with pytest.raises(ValueError, match="began from a Model; give it again as `init=`"):
        models.train(text, tmp_path / "held", resume=True)
    with pytest.raises(ValueError, match="was begun on other weights"):
        models.train(text, tmp_path / "named", resume=True, init=whole)
    assert (
        "another command"
        in command("finetune", base, text, "--out", whole, "--resume", status=1).err
    )
    command("train", text, "--out", tmp_path / "named", "--resume", "--device", "cpu")
    models.train(text, tmp_path / "held", resume=True, init=model, plot=False)

    assert contents(tmp_path / "named") == contents(whole)
    assert log_of(tmp_path / "held") == log_of(whole)
