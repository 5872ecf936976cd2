"""The worker's job: load the two files, verify, and say at each moment whose code is running."""

import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tensorproof.conformance.verification.command import reports
from tensorproof.conformance.verification.command.loading import Loader, TooLarge, load
from tensorproof.conformance.verification.command.request import BadRequest, Request, Target
from tensorproof.conformance.verification.command.stage import STARTING, Stage
from tensorproof.conformance.verification.verify import describe
from tensorproof.conformance.verification.verify.allocations import Allocations
from tensorproof.conformance.verification.verify.interpreter.errors import CannotRun
from tensorproof.conformance.verification.verify.interpreter.record import Record
from tensorproof.conformance.verification.verify.interpreter.session import Session
from tensorproof.conformance.verification.verify.kernel import KernelRaised
from tensorproof.conformance.verification.verify.pairing import Pairing
from tensorproof.conformance.verification.verify.refusals import raising_statement, refuses_size
from tensorproof.conformance.verification.verify.sources import Source
from tensorproof.conformance.verification.verify.verification import Verification

_ASKS_FOR_GPU = re.compile(
    r"(?<![a-z/])(cuda|gpu|nvcc|nvidia|rocm)(?![a-z]|\w*[./]\w)|\.cuda\.|active drivers",
    re.IGNORECASE,
)
_LACKS_A_TOOL = re.compile(r"Ninja is required|CUDA_HOME|No working C\+\+ compiler")
_MISSPELT = (NameError, SyntaxError)


class Judge:
    """`send` takes a stage or a report by keyword, and gets each before the code that follows."""

    def __init__(self, request: Request, send: Callable[..., None]) -> None:
        self._request, self._send = request, send
        self._stage, self._report = STARTING, reports.blank(request)
        self._loader: Loader | None = None

    def run(self) -> dict[str, Any]:
        try:
            self._verify()
        except BadRequest:
            raise
        except TooLarge as error:
            self._report["reason"] = str(error)
        except (Exception, SystemExit) as error:
            self._raised(error)
        return self._complete(self._report)

    def _enter(self, stage: Stage) -> None:
        self._stage = stage
        self._send(stage=stage)

    def _enter_loading(self, stage: Stage) -> None:
        self._publish(self._report)
        self._enter(stage)

    def _publish(self, report: dict[str, Any]) -> None:
        self._report = report
        self._send(report=self._complete(report))

    def _complete(self, report: dict[str, Any]) -> dict[str, Any]:
        facts, loader = reports.blank(self._request)["command"], self._loader
        if loader is not None:
            sizes, original, _ = loader.reduction
            facts["reduced"] = {n: {"from": original[n], "to": sizes[n]} for n in sizes}
            facts["notes"] = [*loader.notes]
            if loader.may_fall_back and report["verdict"] in ("pass", "waived"):
                facts["notes"].append("it looks for cuda, so this may judge only its fallback")
        return report | {"command": facts}

    def _verify(self) -> None:
        request = self._request
        loader = self._loader = Loader(request, self._enter_loading)
        self._report["environment"] = describe.environment(loader.device)
        # Their first use takes seconds, which must not count against the kernel's timeout.
        with suppress(CannotRun), Session(Record(), 0).active(), Allocations(0, 0):
            torch.empty(1)
        kernel, reference = loader.pair()
        args, kwargs = loader.inputs()
        options = replace(
            request.options(), grad_outputs=loader.grad_outputs(), device=loader.kernel_device
        )
        self._enter_loading(Stage("reference", "calling it on the example inputs"))
        try:
            pairing = Pairing(kernel, reference, args, kwargs, options)
        except (ValueError, TypeError) as error:
            if error.__cause__ is not None and _place(error.__cause__):
                raise error.__cause__ from None
            raise BadRequest(reports.in_flags(str(error))) from None
        verification = Verification(pairing, self._publish, self._sources(loader))
        verification.report |= {name: self._report[name] for name in ("kernel", "reference")}

        @contextmanager
        def watch(case: str) -> Iterator[None]:
            self._enter(Stage("kernel", f"running {case}", case, verification.is_diagnosing))
            try:
                yield
            except KernelRaised as error:
                raised.append(error.__cause__ or error)
                raise
            finally:
                self._enter(Stage("ours", f"judging {case}", case, verification.is_diagnosing))

        raised: list[BaseException] = []
        pairing.examiner.kernel.watch = watch
        self._enter(Stage("ours", "deriving the bounds"))
        try:
            self._report = verification.run().to_json()
        except ValueError as error:
            if str(error).startswith(("cases names", "skip names")):
                raise BadRequest(reports.in_flags(str(error))) from None
            raise
        cases = self._report["cases"]
        # A waiver must not make a known failure of a kernel that could not start.
        failure = self._report["failure"] or next(
            (c["failure"] for c in cases if c["waived"]), None
        )
        if failure and failure["check"] == "exception" and raised:
            is_first = not any(case["status"] == "pass" for case in cases)
            if is_first and (excuse := self._excuse(raised[0])):
                self._report = reports.without_verdict(self._report, excuse, _place(raised[0]))

    def _sources(self, loader: Loader) -> tuple[Source, Source]:
        targets = map(Target.of, (self._request.reference, self._request.kernel))
        arguments = [repr(str(t._replace(path=str(Path(t.path).resolve())))) for t in targets]
        arguments += [f"{name}={value!r}" for name, value in loader.script_options().items()]
        listed = "".join(f"    {argument},\n" for argument in arguments)
        statements = (f"from {load.__module__} import load", f"pair = load(\n{listed})")
        return Source(statements, "pair.kernel"), Source(statements, "pair.reference")

    def _raised(self, error: BaseException) -> None:
        if self._stage.whose == "kernel" and (excuse := self._excuse(error)):
            self._report = reports.without_verdict(self._report, excuse, _place(error))
        else:
            event, trace = f"raises {KernelRaised(error)}", _traceback(error)
            self._report = reports.ended(self._report, self._stage, "exception", event, trace)

    def _excuse(self, error: BaseException) -> str | None:
        """Why a kernel that could not start may yet be right."""
        loader, text = self._loader, str(KernelRaised(error))
        if loader is None or isinstance(error, _MISSPELT):
            return None
        line = raising_statement(error) if isinstance(error, AssertionError) else ""
        said = f"{text} at `{line}`" if line and not str(error) else text
        has_launched = "triton" in self._report["environment"]
        if (
            loader.device.type == "cpu"
            and not has_launched
            and not isinstance(error, TypeError)
            and _ASKS_FOR_GPU.search(f"{text} {line}")
        ):
            where = "--device is cpu" if torch.cuda.is_available() else "torch finds none here"
            return f"it needs a GPU, and {where} ({said})"
        if isinstance(error, ModuleNotFoundError) or _LACKS_A_TOOL.search(text):
            return f"it needs something that is not installed ({said})"
        if loader.reduction.sizes and refuses_size(error) and self._stage.case != "import":
            return (
                f"it refuses the reduced sizes ({said}); choose others with --set or --keep-sizes"
            )
        return None


def _place(error: BaseException) -> str:
    """The user's own frames, which are all that matter where the reason says the rest."""
    libraries = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<")
    frames = traceback.extract_tb(error.__traceback__)
    return "".join(
        traceback.format_list([f for f in frames if not f.filename.startswith(libraries)])
    )


def _traceback(error: BaseException) -> str:
    """Without our own frames, unless there are no others."""
    trace, ours = traceback.TracebackException.from_exception(error), str(Path(__file__).parents[1])
    others = [frame for frame in trace.stack if not frame.filename.startswith(ours)]
    if isinstance(error, SyntaxError):
        others = [frame for frame in others if Path(frame.filename).name != "ast.py"]
    if others or isinstance(error, SyntaxError):
        trace.stack[:] = others
    return "".join(trace.format())
