"""The `tensorproof` program: its commands, and how their failures end."""

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorproof import __version__
from tensorproof.cli.common import UsageError, err, out
from tensorproof.cli.interrupts import quiet_interrupts, unwinding_on_sigterm
from tensorproof.cli.outputs import guarded
from tensorproof.cli.spellings import Command, with_hyphens
from tensorproof.cli.streams import standard_streams, stdout_failure
from tensorproof.kernels.errors import DeviceError
from tensorproof.lazy import collector_paused
from tensorproof.plugins import run_plugin

_USER_ERRORS = (ValueError, TypeError, IndexError, OSError, MemoryError, DeviceError)
# typer does not export the base of its usage errors, which it would print in four lines.
_PARSER_ERROR: Any = typer.BadParameter.__base__

# Each is the function of that name in the file of that name.
_OF_OPS = ("verify", "conform", "audit", "diff", "bench")
_OF_MODELS = ("generate", "chat", "perplexity", "trace", "convert", "train", "finetune", "merge")
_COMMANDS = (*_OF_OPS, *_OF_MODELS, "doctor")
# These have a draft to remove, a result to save or a worker to end. In the rest, SIGTERM ends
# even a hung kernel.
_UNWINDING = ("verify", "generate", "chat", "convert", "merge")


def _show_version(asked: bool) -> None:
    if asked:
        out.print(f"tensorproof {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
    plugin: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="First run this Python file, which registers a model family. May be repeated.",
        ),
    ] = None,
) -> None:
    """Prove tensor ops on your device, time them beside PyTorch, and run a GPT on them."""
    for file in plugin or ():
        if not file.expanduser().is_file():
            raise UsageError(f"--plugin needs a Python file, and {file} is none")
        run_plugin(file)


def _app_of(commands: Sequence[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={
            "help_option_names": ["-h", "--help"],
            "token_normalize_func": with_hyphens,
        },
    )
    app.callback()(_options)
    for name in commands:
        module = import_module(f"tensorproof.cli.{name}")
        run = guarded(getattr(module, name))
        declare = app.command(cls=module.AuditCommand if name == "audit" else Command)
        declare(unwinding_on_sigterm()(run) if name in _UNWINDING else run)
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` has every command. A run imports and declares only its own, which is quicker."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _app_of()


def _fail(error: BaseException | str, status: int) -> int:
    err.print(f"tensorproof: {str(error) or type(error).__name__}", soft_wrap=True)
    return status


def _run() -> int:
    arguments = sys.argv[1:] or ["--help"]
    with collector_paused():
        app = _app_of(arguments[:1] if arguments[0] in _COMMANDS else _COMMANDS)
        command = typer.main.get_command(app)
    try:
        return command(arguments, "tensorproof", standalone_mode=False) or 0
    except _PARSER_ERROR as error:
        if getattr(error, "option_name", None) == "--plugin" and error.ctx and error.ctx.parent:
            return _fail("--plugin goes before the command: tensorproof --plugin FILE COMMAND", 2)
        return _fail(f"{error.format_message()} See --help.", 2)
    except UsageError as error:
        return _fail(error, 2)
    except _USER_ERRORS as error:
        return _fail(error, 1)


def main() -> None:
    with quiet_interrupts(), standard_streams():
        status = _run()
        sys.stdout.flush()
        if failure := stdout_failure():
            status = status or 1
            if not isinstance(failure, BrokenPipeError):  # as after `| head`, which is no news
                _fail(f"cannot write to standard output: {failure.strerror}", status)
    sys.exit(status)
