"""What an option may replace, and what it may not."""

import io
import json
import os
import shutil
from pathlib import Path

import pytest
import typer
from models.checkpoints import make_checkpoint
from models.lora import run_command
from processes import run_here
from reports import samples
from training.tiny_runs import TEXT, TINY

from tensorproof.bench.plot import figure_of, picture_of
from tensorproof.cli import outputs
from tensorproof.cli.earlier_outputs import is_earlier_output
from tensorproof.cli.main import app
from tensorproof.conformance.workers import runner

CELL = "--device numpy --case negative/int8/errors"
COMMANDS = {
    "audit": "numpy --op negative --dtype int8 --check values",
    "bench": "--device numpy --op max --dtype f32 --max-seconds 1",
    "chat": "model",
    "conform": CELL,
    "diff": "old.json new.json",
    "doctor": "",
    "finetune": "model text.txt --out out --steps 1 --context 8 --resume",
    "generate": "model --max-tokens 2",
    "perplexity": "model text.txt",
    "trace": "model --prompt a",
    "train": f"text.txt --out out --resume {' '.join(TINY)}",
    "verify": "kernel.py:twice kernel.py:twice --input float32:4 --case example",
}
PARAMETERS = {name: c.params for name, c in typer.main.get_command(app).commands.items()}
OPTIONS = [
    (command, parameter.name)
    for command, parameters in PARAMETERS.items()
    for parameter in parameters
    if parameter.name in outputs.FILE_OUTPUTS
]
USERS_FILES = [
    b'{"type": "string", "format": "date"}',
    b'{"format": 1, "device": "phone", "model": "mine"}',
    b'{"messages": []}\n{"format": 1}\n',
    b"<!doctype html>\n<title>My tensorproof notes</title>",
    b'<?xml version="1.0"?>\n<testsuites name="pytest tests"/>',
    b'["format",' * 100_000,
    b"\x89PNG\xff\x00 Matplotlib",
    b"%PDF Matplotlib stream\nnot compressed",
    b"\n",
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    make_checkpoint(folder / "model")
    (folder / "model/chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "text.txt").write_text(TEXT[:300])
    (folder / "kernel.py").write_text("def twice(x):\n    return 2 * x\n")
    for name in ("old.json", "new.json"):
        (folder / name).write_text(json.dumps(samples.mixed()))
    return folder


@pytest.fixture(autouse=True)
def _here(inputs, tmp_path, monkeypatch, without_plots):
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def refusal(line):
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    finished = run_here(*line.split())
    assert (finished.returncode, finished.stdout, finished.stderr.count("\n")) == (2, "", 1)
    assert before == {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    return finished.stderr


def test_every_option_that_writes_is_guarded():
    writing = {
        parameter.name
        for parameters in PARAMETERS.values()
        for parameter in parameters
        if parameter.metavar in ("FILE", "DIR")
    } - {"batch", "batch_json", "grammar", "prompt_file", "shape_file", *outputs.NAMED_INPUTS}

    assert writing == {*outputs.FILE_OUTPUTS, *outputs.FOLDER_OUTPUTS}


@pytest.mark.parametrize(("command", "option"), OPTIONS)
def test_no_option_replaces_a_users_file(command, option):
    Path("mine.png").write_text("my notes")

    line = refusal(f"{command} {COMMANDS[command]} --{option} mine.png")

    assert f"--{option.replace('_', '-')}: mine.png exists, and is no earlier output" in line


def test_no_file_that_resembles_an_output_passes_for_one():
    for content in USERS_FILES:
        (path := Path("mine")).write_bytes(content)
        assert not [pair for pair in OPTIONS if is_earlier_output(path, *pair)], content[:50]


@pytest.mark.parametrize(
    "command",
    [pytest.param(c, marks=[pytest.mark.slow] * (c in ("bench", "doctor"))) for c in COMMANDS],
)
def test_an_earlier_output_is_known_by_its_command_alone(command, capfd, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO())
    own = [
        option for name, option in OPTIONS if name == command and option not in ("plot", "script")
    ]
    Path("r.json").touch(mode=0o600)  # as mktemp leaves it
    options = [word for option in own for word in (f"--{option}", f"r.{option}")]

    status, _, complaints = run_command(capfd, command, *COMMANDS[command].split(), *options)

    assert status == 0, complaints
    assert Path("r.json").stat().st_mode & 0o777 == 0o600
    for option in own:
        assert [o for o in own if is_earlier_output(Path(f"r.{option}"), command, o)] == [option]
    kin = next((k for k in ({"conform", "audit"}, {"train", "finetune"}) if command in k), None)
    knowing = {name for name in COMMANDS if is_earlier_output(Path("r.json"), name, "json")}
    assert knowing == (kin or {command})


def test_a_command_runs_again_over_its_own_output():
    for _ in range(2):
        finished = run_here("diff", "old.json", "new.json", "--json", "d", "--junit", "x")
        assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(("kind", "bare"), [("png", None), ("png", 1), ("svg", 1), ("pdf", None)])
def test_our_plots_are_told_from_a_users(kind, bare):
    row = {"op": "sum", "shape": "8", "dtype": "float32", "ratio": 2.0, "bare_ratio": bare}
    peer = {"name": "torch", "version": "2"}
    report = {"device": "cpu", "environment": {}, "rows": [row], "peer": peer, "bare": peer}
    Path("ours").write_bytes(picture_of(report, kind))
    figure_of(report).savefig("mine", format=kind)  # alike in all but the mark

    assert is_earlier_output(Path("ours"), "bench", "plot")
    assert not is_earlier_output(Path("mine"), "bench", "plot")


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    "line",
    [
        "finetune model input --out a",
        "train input --out a",
        "train text.txt --tokenizer input --out a",
        "generate input",
        "generate model --json-schema input",
        "generate model --batch input",
        "chat model --grammar input",
        "trace model --prompt-file input",
        "perplexity model input",
        "diff old.json input",
    ],
)
def test_no_input_is_replaced_under_any_name(line, link):
    Path("input").touch()  # Anything else that is empty may be replaced.
    if link:
        link("input", "alias")

    assert "the command reads" in refusal(f"{line} --json {'alias' if link else 'input'}")


@pytest.mark.parametrize(
    "line",
    [
        "generate model --json model/config.json",
        "generate model --json model/adapter_config.json",
        "generate model --adapter empty --json empty/tokenizer.json",
        "train text.txt --out empty --json empty/config.json",
    ],
)
def test_no_report_takes_the_name_of_a_models_file(line):
    Path("empty").mkdir()

    assert "one of the model's own files" in refusal(line)


def test_standard_input_is_not_replaced():
    saved = os.dup(0)
    try:
        with open("old.json") as file:
            os.dup2(file.fileno(), 0)
        assert "standard input" in refusal(f"conform {CELL} --json old.json")
    finally:
        os.dup2(saved, 0)
        os.close(saved)


def test_a_file_that_comes_during_the_work_is_kept_and_so_is_the_report(monkeypatch):
    run_jobs = runner.run_jobs
    Path("r-2.json").write_text("mine too")

    def meanwhile(*arguments):
        Path("r.json").write_text("mine")
        return run_jobs(*arguments)

    monkeypatch.setattr(runner, "run_jobs", meanwhile)
    finished = run_here("conform", *CELL.split(), "--json", "r.json")

    assert finished.returncode == 2
    assert "the output is in r-3.json" in finished.stderr
    assert (Path("r.json").read_text(), Path("r-2.json").read_text()) == ("mine", "mine too")
    assert json.loads(Path("r-3.json").read_text())["summary"]["pass"] == 1


def test_an_open_descriptor_is_written_to_and_not_replaced():
    with open("gone", "w+") as file:
        os.unlink("gone")
        run_here("diff", "old.json", "new.json", "--json", f"/dev/fd/{file.fileno()}")
        file.seek(0)
        assert json.load(file)["changes"] == []


@pytest.mark.parametrize("line", ["train text.txt", "finetune model text.txt"])
def test_a_folder_is_never_named_as_a_gguf_file(line):
    assert "does not write" in refusal(f"{line} --out small.GGUF")


def test_a_folder_that_cannot_be_made_is_refused_before_the_model_is_sought():
    assert "text.txt is no folder" in refusal("convert ./absent --out text.txt/a/b")
