"""Records a release: a small file of each format that it stores, and what its docs show.

Run it with the release's own interpreter, and name that release's checkout:

    RELEASE/.venv/bin/python tests/release/record.py RELEASE tests/release/COMMIT

It uses only what that release documents. What it wrote is never written again or edited.
"""

import contextlib
import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import typer

from tensorproof.cli.main import app
from tensorproof.models import load

TEXT = "".join(f"{n} squared is {n * n} , café.\n" for n in range(40))
NAMES = "emma\nolivia\nava\nisabella\nsophia\nmia\namelia\nharper\nevelyn\nabigail\nzoë\nella\n"
CHATS = [
    [{"role": "user", "content": f"{n} + {n}?"}, {"role": "assistant", "content": f"So {2 * n}."}]
    for n in range(10)
]
PROMPTS = {"text": "12 squared is 144 , café.\n13", "names": "isabel", "chats": "12 + 12?"}

STEPS = "--steps 4 --batch 4 --warmup 0 --rate 0.02 --device cpu"
SHAPE = "--layers 1 --heads 2 --width 16 --mlp-width 16 --context 32"
# A folder, the command that trains it, and the options that it then keeps.
RUNS = {
    **{
        family: ("train text.txt", f"--family {family} {SHAPE}")
        for family in ("gpt2", "gpt_neox", "qwen2", "qwen3")
    },
    "llama": ("train text.txt", f"--family llama {SHAPE} --width 32 --key-heads 1"),
    "float16": ("train text.txt", f"{SHAPE} --compute float16"),
    "lines": ("train names.txt", f"--family qwen2 {SHAPE} --format lines"),
    "chat": ("train chats.jsonl", f"--family llama {SHAPE}"),
    "borrowed": ("train --tokenizer=chat chats.jsonl", f"--family qwen2 {SHAPE}"),
    "microgpt": ("train names.txt", "--family microgpt --width 8 --heads 2"),
    "microgpt-chat": ("train chats.jsonl", "--family microgpt --width 8 --heads 2 --context 32"),
    "adapter": ("finetune llama text.txt", "--rank 2 --targets q_proj,v_proj"),
    "chat-adapter": ("finetune chat chats.jsonl", "--rank 2"),
    "quantized-adapter": ("finetune 4-bit text.txt", "--rank 2 --targets down_proj"),
}
CONVERSIONS = {
    "llama": {
        "4-bit": "convert llama --bits 4",
        "8-bit": "convert llama --bits 8",
        "bfloat16": "convert llama --dtype bfloat16",
    },
    "qwen2": {"qwen2-8-bit": "convert qwen2 --bits 8"},
    "adapter": {"merged": "merge llama adapter"},
}
REPORTS = {
    "conform": "conform --device numpy --op relu --dtype float32",
    "audit": "audit numpy --op relu,sum --dtype float16 --check values",
    "diff": "diff reports/conform.json reports/conform.json",
    "bench": "bench --device cpu --op argmax --dtype float32",
    "doctor": "doctor",
    "generate": "generate gpt2 --prompt 12 --max-tokens 3 --temperature 0 --device cpu",
    "chat": "chat chat --max-tokens 3 --temperature 0 --device cpu",
    "perplexity": "perplexity gpt2 text.txt --device cpu",
    "trace": "trace gpt2 --prompt 12 --device cpu",
    "train": f"train text.txt --out scratch {SHAPE} {STEPS}",
}
MODULES = ("", ".random", ".backends", ".models", ".conformance")


def run(command):
    line = [sys.executable, "-m", "tensorproof", *shlex.split(command)]
    finished = subprocess.run(line, input="1 + 1?\n", text=True, capture_output=True)
    assert finished.returncode == 0 or command.startswith("audit"), finished.stderr


def behaviour(folder, data, adapter=None):
    model = load(folder, "cpu", adapter=adapter)
    ids = model.encode(PROMPTS[data])
    found = {"model": folder, "adapter": adapter, "prompt": PROMPTS[data], "ids": ids}
    found["logits"] = " ".join(f"{x:.6f}" for x in model([ids]).tolist()[0][-1])
    if data == "chats":
        found["chat_ids"] = model.chat().stream(PROMPTS[data], max_tokens=1).prompt_tokens
    return found


def resumed(folder, command):
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "run"))
        run(f"{command} --out {copy} --resume --steps 7 --device cpu")
        log = [json.loads(line) for line in (copy / "log.jsonl").read_text().splitlines()]
    return {"command": command, "log": log}


def record_files():
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    Path("names.txt").write_text(NAMES, encoding="utf-8")
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in CHATS))
    models, runs = {}, {}
    for folder, (command, options) in RUNS.items():
        run(f"{command} --out {folder} {STEPS} {options}")
        Path(folder, "loss.png").unlink(missing_ok=True)
        base, file = command.split()[-2:]
        data = Path(file).stem
        is_adapter = command.startswith("finetune")
        models[folder] = behaviour(base, data, folder) if is_adapter else behaviour(folder, data)
        runs[folder] = resumed(folder, command)
        for made, conversion in CONVERSIONS.get(folder, {}).items():
            run(f"{conversion} --out {made} --device cpu")
            models[made] = behaviour(made, data)
    Path("reports").mkdir()
    for name, command in REPORTS.items():
        run(f"{command} --json reports/{name}.json")
    shutil.rmtree("scratch")
    return {"models": models, "runs": runs, "reports": REPORTS}


def parameters_of(function):
    """Each as the signature spells it, after its kind."""
    parameters = inspect.signature(function).parameters.values()
    return [f"{p.kind.name} {p.replace(annotation=p.empty)}" for p in parameters]


def record_names(docs):
    names = {}
    for module in (f"tensorproof{part}" for part in MODULES):
        for name in resolve_name(module).__all__:
            value = resolve_name(path := f"{module}:{name}")
            names[path] = parameters_of(value) if inspect.isfunction(value) else None
            if not inspect.isclass(value) or issubclass(value, Exception):
                continue
            if name in ("Variable", "Kernel", "Decline", "KernelTable"):
                names[path] = parameters_of(value)
            for member, held in vars(value).items():
                is_method = inspect.isfunction(held)
                if member[0] != "_" and re.search(rf"[.`]{member}[`(]", docs):
                    names[f"{path}.{member}"] = parameters_of(held) if is_method else None
                elif name == "Tensor" and is_method and member.startswith("__"):
                    names[f"{path}.{member}"] = None
    return names


def record_flags(docs):
    """For each command, its arguments, and for each flag whether it takes a value."""
    commands = {}
    for name, command in typer.main.get_command(app).commands.items():
        options = [p for p in command.params if p.param_type_name == "option"]
        commands[name] = {
            "arguments": len(command.params) - len(options),
            "flags": {
                flag: "switch" if p.is_flag else "values" if p.multiple else "value"
                for p in options
                for flag in p.opts
                # The docs say that an option such as top_k is spelt --top-k.
                if re.search(rf"{flag}\b|`{flag[2:].replace('-', '_')}`", docs)
            },
        }
    return commands


def main(checkout, folder):
    docs = "\n".join(
        p.read_text() for p in [checkout / "README.md", *checkout.glob("docs/**/*.md")]
    )
    examples = re.findall(r"^```python\n(.*?)^```", docs, re.DOTALL | re.MULTILINE)
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    shown = {
        "names": record_names(docs),
        "commands": record_flags(docs),
        "extras": [e for e in project["optional-dependencies"] if re.search(rf"{e}[`\]]", docs)],
        "examples": sorted(code for code in examples if "gpt2" not in code),
    }
    # Elsewhere, since a run stores the whole path of a tokenizer that it was given.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name, data in {"documented": shown, "expected": record_files()}.items():
            Path(f"{name}.json").write_text(json.dumps(data, indent=1) + "\n")
        shutil.copytree(scratch, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
