"""The other names of an option: those that people know from elsewhere, and Python's keyword."""

import ast
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import typer
from typer.core import TyperCommand

_OTHERS = {
    "--accumulate": ("--grad-accum", "--gradient-accumulation-steps"),
    "--adapter": ("--adapter-path",),
    "--alpha": ("--lora-alpha",),
    "--batch": ("--batch-size",),
    "--case": ("--cases",),
    "--clip": ("--grad-clip", "--max-grad-norm"),
    "--context": ("--context-length", "--block-size", "--seq-len"),
    "--decay": ("--weight-decay",),
    "--evaluate-every": ("--eval-every", "--eval-interval", "--eval-steps"),
    "--grad-output": ("--grad-outputs",),
    "--gradients": ("--grad", "--backward"),
    "--heads": ("--n-head", "--num-heads"),
    "--init": ("--init-from",),
    "--key-heads": ("--kv-heads", "--num-kv-heads"),
    "--kwarg": ("--kwargs",),
    "--layers": ("--n-layer", "--num-layers"),
    "--logprobs": ("--top-logprobs",),
    "--max-tokens": ("--max-new-tokens",),
    "--mlp-width": ("--intermediate-size",),
    "--nondeterministic": ("--non-deterministic", "--no-deterministic"),
    "--out": ("--output", "--output-dir", "--out-dir"),
    "--prompt-ids": ("--input-ids",),
    "--rank": ("--lora-rank", "--lora-r"),
    "--rate": ("--lr", "--learning-rate"),
    "--repetition-penalty": ("--repeat-penalty",),
    "--save-every": ("--save-steps",),
    "--steps": ("--max-steps", "--max-iters", "--iters"),
    "--system": ("--system-prompt",),
    "--targets": ("--target-modules",),
    "--temperature": ("--temp",),
    "--warmup": ("--warmup-steps",),
    "--width": ("--n-embd", "--hidden-size"),
}
_KEYWORD = re.compile(r"`(\w+)(=[^`]*)?`")


class Command(TyperCommand):
    """Its options also take their other spellings."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for parameter in self.params:
            parameter.opts = [*parameter.opts, *_OTHERS.get(parameter.opts[0], ())]


def with_hyphens(name: str) -> str:
    """Lets --weight_decay stand for --weight-decay."""
    return name.replace("_", "-")


def in_flags(message: str, call: typer.Context) -> str:
    """`lr=0.1` becomes --rate 0.1, `lr=` --rate, `resume=True` --resume, and `lr` plain rate."""
    flags = {p.name: p.opts[0] for p in call.command.params if p.param_type_name == "option"}

    def spelt(found: re.Match[str]) -> str:
        if (flag := flags.get(found[1])) is None:
            return found[0]
        if found[2] is None:
            return flag.removeprefix("--").replace("-", " ")
        if (value := found[2][1:]) in ("", "True"):
            return flag
        with suppress(ValueError, SyntaxError, TypeError):
            meant = ast.literal_eval(value)
            value = ",".join(meant) if isinstance(meant, list) else meant
        return f"{flag} {value}"

    return _KEYWORD.sub(spelt, message)


@contextmanager
def errors_in_flags(call: typer.Context) -> Iterator[None]:
    """Around a Python function whose keywords are the command's parameters."""
    try:
        yield
    except (ValueError, OSError) as error:
        if (message := in_flags(str(error), call)) == str(error):
            raise
        raise ValueError(message) from error
