"""From two files to a kernel, a reference and their inputs."""

import os
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tensorproof.conformance.verification.command import problem
from tensorproof.conformance.verification.command.placing import Redirected, as_if_on_cuda
from tensorproof.conformance.verification.command.request import (
    FLOATS,
    BadRequest,
    Request,
    Target,
    TensorSpec,
    argument,
)
from tensorproof.conformance.verification.command.source_file import Settings, SourceFile
from tensorproof.conformance.verification.command.stage import Stage

Function = Callable[..., object]
# Sizes that no name reduces are still tried, up to this many times the usual limit.
_MOST_EXCESS = 64


class TooLarge(Exception):
    pass


class Pair(NamedTuple):
    kernel: Function
    reference: Function


def load(
    reference: str,
    kernel: str,
    reduced: Mapping[str, tuple[problem.Size, problem.Size]] | None = None,
    **options: Any,
) -> Pair:
    """The two as the command built them, for its scripts.

    `reduced` has each size as it is in the file and as it was used. `options` are the command's.
    """
    loader = Loader(Request(reference, kernel, keep_sizes=True, **options))
    for name, (original, used) in (reduced or {}).items():
        loader.reduction.original[name], loader.reduction.sizes[name] = original, used
    return loader.pair()


class Loader:
    """`enter` is told whose code is about to run."""

    def __init__(
        self, request: Request, enter: Callable[[Stage], None] = lambda stage: None
    ) -> None:
        self._request, self._enter = request, enter
        self._targets = {
            "reference": Target.of(request.reference),
            "kernel": Target.of(request.kernel),
        }
        self._settings = request.settings()
        self._modules: dict[Path, ModuleType] = {}
        self.device = _device(request.device)
        # No reference runs in float64 on Apple's GPUs.
        self._home = "cpu" if self.device.type == "mps" else str(self.device)
        self._redirected = Redirected(self._home, "cuda")
        if self.device.type == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"
        self.reduction = problem.Reduction({}, {}, 0)
        self.notes: list[str] = []
        self.is_interpreted = self.may_fall_back = False

    @property
    def kernel_device(self) -> str | None:
        """None where it is that of the inputs."""
        return None if str(self.device) == self._home else str(self.device)

    def pair(self) -> Pair:
        self._files = {role: self._read(role) for role in self._targets}
        self.is_interpreted = self.device.type == "cpu" and self._files["kernel"].imports("triton")
        self._require_settings_known()
        if not (self._request.keep_sizes or self._request.input):
            self._reduce()
        self._import("reference", self._settings | self.reduction.sizes)
        self._import("kernel", self._settings | self._sizes_for_kernel())
        reference, kernel = self._built("reference"), self._built("kernel")
        if self.device.type == "cpu" and self._files["kernel"].reads("is_cuda", "cuda"):
            if self.is_interpreted:
                self.notes.append("its launcher is told that tensors are on cuda")
            else:
                self.may_fall_back = True
        return Pair(as_if_on_cuda(kernel) if self.is_interpreted else kernel, reference)

    def inputs(self) -> tuple[list[object], dict[str, object]]:
        request = self._request
        if request.input:
            self._enter(Stage("ours", "drawing the inputs"))
            self._seed()
            args = [_drawn(argument("input", text)) for text in request.input]
        else:
            self._enter(Stage("reference", "calling get_inputs"))
            args = self._called("get_inputs")
        kwargs = {name: _drawn(value) for name, value in request.keywords().items()}
        if self._redirected.was_needed and self.device.type != "cuda":
            self.notes.append("tensors that the files put on cuda are on the CPU instead")
        return tree_map_only(Tensor, self._placed, (args, kwargs))  # type: ignore[no-any-return]

    def grad_outputs(self) -> list[Tensor | None] | None:
        given = [_drawn(argument("grad-output", text)) for text in self._request.grad_output]
        return [
            value if value is None or isinstance(value, Tensor) else torch.tensor(value)
            for value in given
        ] or None

    def script_options(self) -> dict[str, object]:
        """What `load` needs to build the same two again."""
        request, usual = self._request, Request("", "")
        chosen = {name: getattr(request, name) for name in ("set", "dtype", "eval", "seed")}
        options = {name: v for name, v in chosen.items() if v != getattr(usual, name)}
        if sizes := self.reduction.sizes:
            options["reduced"] = {n: (self.reduction.original[n], sizes[n]) for n in sizes}
        return options | {"device": str(self.device)}

    def _read(self, role: str) -> SourceFile:
        self._enter(self._stage(role, "importing", "import"))
        return SourceFile(self._targets[role].path)

    def _stage(self, role: str, verb: str, case: str) -> Stage:
        path, other = (Path(self._targets[each].path) for each in (role, "kernel"))
        is_kernel = role == "kernel" or (case == "import" and path.samefile(other))
        return Stage("kernel" if is_kernel else "reference", f"{verb} {path.name}", case)

    def _name(self, role: str) -> str:
        return self._targets[role].name or ("ModelNew" if role == "kernel" else "Model")

    def _require_settings_known(self) -> None:
        for name in self._settings:
            if not any(name in file.names for file in self._files.values()):
                known = ", ".join(self._files["reference"].literal_names())
                hint = f"; the reference's sets {known}" if known else ""
                raise BadRequest(f"--set: neither file sets `{name}` at module level{hint}")

    def _reduce(self) -> None:
        files, name = self._files, self._name("reference")
        sized = next((file for file in files.values() if "get_inputs" in file.names), None)
        if sized is None:
            return
        needs = (name.partition(".")[0], "get_inputs", "get_init_inputs")

        def build(module: ModuleType) -> tuple[Function, Sequence[object]]:
            own = module
            if sized is not files["reference"]:
                own = files["reference"].run_for(needs, module.__settings__)
            found: Any = reduce(getattr, name.split("."), own)
            if _is_module_class(found):
                init = getattr(own, "get_init_inputs", getattr(module, "get_init_inputs", list))
                found = found(*init())
            return found, _as_arguments(module.get_inputs())

        self._enter(Stage("reference", "choosing sizes"))
        usual = problem.MOST_INTERPRETED_ELEMENTS if self.is_interpreted else problem.MOST_ELEMENTS
        limit = self._request.max_elements or usual
        try:
            with self._placing():
                files["reference"].import_for(needs)
                self.reduction = problem.reduced_sizes(sized, limit, self._settings, build, needs)
        except Exception:  # If that is the file's fault, it raises the same when it is run.
            self.notes.append("its size could not be found without running it, so none is reduced")
        if self.reduction.elements > _MOST_EXCESS * max(limit, usual):
            raise TooLarge(
                f"the reference computes {self.reduction.elements:,} elements, and no module-level "
                "size reduces that enough; give smaller inputs with --set or --input, or try "
                "anyway with --keep-sizes"
            )

    def _sizes_for_kernel(self) -> dict[str, problem.Size]:
        """A name that has another value in the kernel's file means something else there."""
        file, (sizes, original, _) = self._files["kernel"], self.reduction
        if not (shared := [name for name in file.literal_names() if name in sizes]):
            return {}
        self._enter(self._stage("kernel", "importing", "import"))
        own = vars(file.run_for(shared, {}))
        return {name: sizes[name] for name in shared if own[name] == original[name]}

    def _import(self, role: str, settings: Settings) -> None:
        file = self._files[role]
        if file.path not in self._modules:
            self._enter(self._stage(role, "importing", "import"))
            self._seed()
            given, sys.argv = sys.argv, [str(file.path)]
            try:
                with self._placing():
                    self._modules[file.path] = file.run(settings)
            finally:
                sys.argv = given

    def _built(self, role: str) -> Function:
        path, name = self._targets[role].path, self._name(role)
        module = self._modules[self._files[role].path]
        try:
            found: Any = reduce(getattr, name.split("."), module)
        except AttributeError:
            own = [n for n, v in vars(module).items() if _is_defined_in(v, module)]
            hint = f"; name the {role} as {path}:NAME, of {', '.join(own)}" if own else ""
            raise BadRequest(f"{path} has no `{name}`{hint}") from None
        if not callable(found):
            raise BadRequest(f"`{name}` of {path} is a {type(found).__name__}, and not callable")
        if type(found).__module__.startswith("triton."):
            raise BadRequest(f"`{name}` is a Triton kernel; name the function that launches it")
        if isinstance(found, type) and issubclass(found, torch.autograd.Function):
            return found.apply
        if _is_module_class(found):
            self._enter(Stage("reference", "calling get_init_inputs"))
            given = self._called("get_init_inputs")
        self._enter(self._stage(role, f"building {name} of", "build"))
        with self._placing():
            if _is_module_class(found):
                self._seed()
                found = found(*given)
            if isinstance(found, torch.nn.Module):
                found.to(self.device if role == "kernel" else self._home)
                if dtype := self._request.float_dtype():
                    found.to(getattr(torch, dtype))
                if self._request.eval:
                    found.eval()
        return found  # type: ignore[no-any-return]

    def _called(self, name: str) -> list[object]:
        """The reference's function of that name, or else the kernel's."""
        for module in self._modules.values():
            if hasattr(module, name):
                self._seed()
                with self._placing():
                    return _as_arguments(getattr(module, name)())
        if name == "get_inputs":
            raise BadRequest(
                "neither file has `get_inputs`; add it, or give each input as in "
                "--input float16:64x256"
            )
        return []

    def _placing(self) -> AbstractContextManager[object]:
        return nullcontext() if self.device.type == "cuda" else self._redirected

    def _placed(self, tensor: Tensor) -> Tensor:
        dtype = self._request.float_dtype()
        is_cast = dtype and str(tensor.dtype).removeprefix("torch.") in FLOATS
        placed = tensor.detach().to(self._home, getattr(torch, str(dtype)) if is_cast else None)
        return placed.requires_grad_(tensor.requires_grad)

    def _seed(self) -> None:
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(self._request.seed)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].partition(". ")[0]
        raise BadRequest(f"--device: torch cannot use {name!r} here: {reason}") from None
    if device.type == "meta":
        raise BadRequest("--device: tensors on meta have no values to judge")
    return device


def _is_module_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, torch.nn.Module)


def _is_defined_in(value: object, module: ModuleType) -> bool:
    is_own = callable(value) and getattr(value, "__module__", None) == module.__name__
    return is_own and getattr(value, "__name__", "") not in ("get_inputs", "get_init_inputs")


def _as_arguments(returned: object) -> list[object]:
    if isinstance(returned, Mapping):
        raise BadRequest("get_inputs and get_init_inputs return a list of arguments, not a dict")
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def _drawn(value: object) -> object:
    if not isinstance(value, TensorSpec):
        return value
    dtype, (low, high) = getattr(torch, value.dtype), value.span or (0, 1)
    if not dtype.is_floating_point:
        try:
            return torch.randint(int(low), int(high) + 1, value.shape, dtype=dtype)
        except (RuntimeError, ValueError) as error:
            raise BadRequest(f"cannot draw {value.dtype} from {low} to {high}: {error}") from None
    drawn = torch.rand(value.shape) * (high - low) + low if value.span else torch.randn(value.shape)
    return drawn.to(dtype)
