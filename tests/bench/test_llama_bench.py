"""A user's llama-bench programs as sides, played by a script that prints set times."""

import json
import sys
from pathlib import Path

import pytest
from processes import run_here

import tensorproof as tp
from tensorproof.bench import ceilings
from tensorproof.bench.models import processes
from tensorproof.bench.models.llama_bench import LlamaBench, Program
from tensorproof.bench.models.passages import Passage
from tensorproof.bench.models.processes import EngineError

# A prompt's token takes 1 ms and a decoded one 10 ms, over the `speed`. Like the real programs,
# each fork refuses the other's flag, and only llama.cpp's own reports a depth, or has warmed up
# for its first prompt.
MOCK = """#!{python} -IS
import json, sys
words, ik, speed = sys.argv[1:], {ik}, {speed}
with open(sys.argv[0] + ".log", "a") as log:
    print(json.dumps(words), file=log)
def value(flag, default="0"):
    return words[words.index(flag) + 1] if flag in words else default
if "--help" in words:
    print("-p, --n-prompt <n>", "-gp <pp,tg>" if ik else "-d, --n-depth <n>")
elif {{"--fail", *(["-d", "--no-warmup"] if ik else ["-gp"])}} & set(words):
    sys.exit("error: invalid parameter\\nusage: ...")
elif "-npl" in words:
    open("llama.log", "w").close()
    row = [value("-npp"), value("-ntg"), value("-npl"), 9, 0.1, 1.5, 0.2, 400.0 * speed, 0.3, 2.5]
    print("|" + " |".join(f"{{x:>6}}" for x in row) + " |", file=sys.stderr if ik else sys.stdout)
elif "--mute" not in words:
    tests = [(int(value("-p")), 0), (0, int(value("-n")))]
    tests.append(tuple(map(int, value("-gp", "0,0").split(","))))
    depth = {{}} if ik else {{"n_depth": int(value("-d"))}}
    print("[")
    for slowdown in (3, 1, 2) if "0,1,2" in words else (1,):
        for p, n in filter(any, tests):
            ns = slowdown * (10 * n or p) * 1e6 / speed
            print("==== a line of the fork's own")
            samples = [ns * (1 + (ik and not n)), *[ns] * (int(value("-r")) - 1)]
            times = {{"avg_ns": sum(samples) / len(samples), "samples_ns": samples}}
            print(json.dumps({{"n_prompt": p, "n_gen": n, **times, **depth}}, indent=1), ",")
"""
SHORT = Passage("short", [[1] * 20], 5, ("prefill", "decode"))
BATCH = Passage("batch", [[1] * 4] * 16, 5, ("decode",))


def mock(folder, *, ik=False, speed=1, batched=True):
    folder.mkdir(exist_ok=True)
    for name in ("llama-bench", *["llama-batched-bench"] * batched):
        (folder / name).write_text(MOCK.format(python=sys.executable, ik=ik, speed=speed))
        (folder / name).chmod(0o755)
    return folder / "llama-bench"


def side(text):
    return LlamaBench("it", Program.named(str(text)), Path("m.gguf"), 2, on_gpu=False)


def last_call(program):
    return json.loads(Path(f"{program}.log").read_text().splitlines()[-1])


@pytest.mark.parametrize("ik", [False, True])
@pytest.mark.parametrize("extra", ["", " -fa 0,1,2"])
def test_each_fork_gives_its_best_seconds(tmp_path, ik, extra):
    timed = side(f"{mock(tmp_path, ik=ik)}{extra}")
    assert timed.time(SHORT) == pytest.approx({"prefill": 0.02, "decode": 0.01})
    assert timed.time(BATCH) == pytest.approx({"decode": 16 / 400})


def test_arguments_stay_text_and_a_path_may_hold_spaces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = mock(tmp_path / "my build")
    assert Program.named(str(program)).arguments == ()

    side(f"'{program}' '$(touch made)' ; touch made").time(SHORT)
    assert last_call(program)[-4:] == ["$(touch made)", ";", "touch", "made"]
    assert not (tmp_path / "made").exists()


def test_a_program_in_this_folder_is_not_sought_on_the_path(tmp_path, monkeypatch):
    monkeypatch.chdir(mock(tmp_path).parent)
    assert side("./llama-bench").time(SHORT)["decode"] == pytest.approx(0.01)


def test_the_batched_program_takes_switches_bare_and_leaves_no_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    side(f"{mock(tmp_path, ik=True)} -rtr 1 -thp 0 -ub 1").time(BATCH)
    assert last_call(tmp_path / "llama-batched-bench")[-4:] == ["16", "-rtr", "-ub", "1"]
    assert last_call(tmp_path / "llama-batched-bench")[:2] == ["-m", str(tmp_path / "m.gguf")]
    assert not (tmp_path / "llama.log").exists()


@pytest.mark.parametrize(
    ("extra", "passage", "message"),
    [
        ("--fail", SHORT, r"llama-bench failed \(status 1: error: invalid parameter\)"),
        ("--mute", SHORT, "printed no time for its prefill"),
        ("", BATCH, "has no llama-batched-bench beside it"),
    ],
)
def test_a_program_without_a_time_says_why(tmp_path, extra, passage, message):
    with pytest.raises(EngineError, match=message):
        side(f"{mock(tmp_path, batched=False)} {extra}").time(passage)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("absent/llama-bench", "is no program that can be run"),
        ("", "is no program that can be run"),
        ("'open", "cannot split"),
        ("./other", "is no llama-bench"),
    ],
)
def test_what_is_no_llama_bench_is_refused_at_once(tmp_path, text, message):
    (tmp_path / "other").write_text("#!/bin/sh\necho usage: other\n")
    (tmp_path / "other").chmod(0o755)
    result = run_here("bench", "--model", "random:7b", "--llama-bench", text, cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr


def test_the_command_sets_a_random_model_beside_the_fastest_program(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_SETTLING_SECONDS", 0)
    monkeypatch.setattr(ceilings, "measure_ceilings", lambda *_: {"read_bytes": 1.0})
    slow, fast = mock(tmp_path / "a"), mock(tmp_path / "b", ik=True, speed=1e6, batched=False)
    programs = (f"--llama-bench={text}" for text in (slow, f"{fast} -rtr 1", f"{slow} --fail"))
    model = "--model", "random:tiny:q4_0", "--compute", "int8", "--context", 600, "--device", "cpu"
    choice = "--row", "decode,batch,long-prefill,memory", "--rounds", 2, "--without", "llama.cpp"
    choice += ("--compile",)
    result = run_here("bench", *model, *programs, *choice, "--json", "run.json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr

    report = json.loads((tmp_path / "run.json").read_text())
    decode, long, batch = report["rows"]
    assert [(row["phase"], row["best_peer"]) for row in report["rows"]] == [
        ("decode", "ik llama-bench -rtr 1"),
        ("long prefill", "ik llama-bench -rtr 1"),
        ("batch decode", "llama-bench"),
    ]
    assert decode["best_ratio"] == pytest.approx(1e-8 / decode["ours"]["median"])
    assert decode["exact"]["best_ratio"] == pytest.approx(1e-8 / decode["exact"]["median"])
    assert batch["peers"]["llama-bench"]["tokens_per_second"] == pytest.approx(400)
    assert (long["prompt_tokens"], long["ours"]["samples"]) == (535, 2)
    assert "llama-bench --fail is left out of the short rows" in result.stdout
    assert "Timed without torch.compile" in result.stdout

    # The fast program has beaten the probe, and so it sets the memory's rate.
    assert report["ceilings_raised"]["read_bytes"]["by"] == "ik llama-bench -rtr 1 in decode"
    assert 0 < decode["ceiling_share"] < 1
    ours, exact = report["sides"]
    needed = report["weight_bytes"] + report["cache_bytes"]
    assert ours["peak_memory_ratio"] == pytest.approx(ours["peak_memory"] / needed)
    assert (ours["first_token"], exact["name"]) == (None, "ours, exact")
    assert [change.status for change in tp.bench.diff(report, report).changes] == ["same"] * 3
