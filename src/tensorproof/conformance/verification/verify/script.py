"""The script that shows a failure again."""

import base64
import re
import textwrap
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tensorproof.conformance.verification.verify.arguments import Arguments
from tensorproof.conformance.verification.verify.case import Case, cotangent_name
from tensorproof.conformance.verification.verify.layouts import Layout, contiguous, extent
from tensorproof.conformance.verification.verify.sources import Source, clash, literal
from tensorproof.text import printable

_MOST_SPELT_OUT = 96
# Past this, a script rebuilds nothing: it would be the data, and no longer a small case.
LARGEST_BYTES = 4 << 20

_HELPERS = {
    "unpack": """\
def unpack(text, dtype, shape):
    data = bytearray(zlib.decompress(base64.b64decode(text)))
    return torch.frombuffer(data, dtype=dtype).reshape(shape)""",
    "strided": """\
def strided(values, strides, offset, extent):
    view = values.new_zeros(extent).as_strided(values.shape, strides, offset)
    first = tuple(slice(None if stride else 1) for stride in strides)
    view[first] = values[first]
    return view""",
    "assign": """\
def assign(module, name, values):
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    state = {key.replace("_orig_mod.", ""): tensor for key, tensor in state.items()}
    state[name].data.copy_(values)""",
}


class _Text(str):
    """Python text, which prints as itself inside a list or a dict."""

    __repr__ = str.__str__


@dataclass(frozen=True)
class Reproduction:
    arguments: Arguments
    kernel: Source | None
    reference: Source | None
    # The kernel's name for each of the reference's parameters.
    pairs: Mapping[str, str]
    # Those that `verify` is to be called with.
    options: Mapping[str, object]
    # Whether Triton's interpreter ran the kernel.
    interprets: bool = False

    def script(self, case: Case, outputs: list[str], headline: str) -> str | None:
        """None if the inputs are too large to be written out."""
        body = self._inputs(case, outputs)
        if sum(map(len, body)) > LARGEST_BYTES:
            return None
        text = "\n".join(body)
        helpers = [helper for name, helper in _HELPERS.items() if f"{name}(" in text]
        text = "\n\n".join([*helpers, text])
        # These names are local, so that none of the user's own can be in their way.
        imports = [f"import {name}" for name in ("base64", "copy", "zlib") if f"{name}." in text]
        imports.append("from tensorproof.conformance import verify")
        function = textwrap.indent("\n".join([*imports, "", text]), "    ")
        comment = textwrap.fill(
            printable(headline), 98, initial_indent="# ", subsequent_indent="# "
        )
        opening = f"{comment}\nimport sys\n\nimport torch"
        if self.interprets:  # before anything can import Triton
            switch = 'import os\nimport sys\n\nos.environ["TRITON_INTERPRET"] = "1"'
            opening = opening.replace("\nimport sys", f"\n{switch}")
        parts = [opening, f"def reproduce(kernel, reference):\n{function}", self._ending()]
        return "\n\n\n".join(parts) + "\n"

    def _inputs(self, case: Case, outputs: list[str]) -> list[str]:
        lines, variables = [], {}
        taken = {"base64", "copy", "sys", "zlib", "grad_outputs"}
        taken |= {"kernel", "reference", "torch", "verify", "unpack", "strided", "assign", "values"}
        for name, values in case.tensors.items():
            variable = re.sub(r"\W+", "_", name).strip("_") or "x"
            while variable in taken or not variable.isidentifier():
                variable = f"_{variable}"
            taken.add(variable)
            variables[name] = _Text(variable)
            device = self.arguments.examples[name].device
            lines.append(f"{variable} = {_placed(values, case.layout(name, values), device)}")
        if case.state:
            lines.append("kernel, reference = copy.deepcopy((kernel, reference))")
        for name, values in case.state.items():
            lines.append(f"values = {_values(values)}")
            lines.append(f"assign(reference, {name!r}, values)")
            lines.append(f"assign(kernel, {self.pairs[name]!r}, values)")
        args, kwargs = self.arguments.with_tensors(variables)
        call = ["kernel", "reference", *map(_argument, args)]
        call += [f"kwargs={_argument(kwargs)}"] * bool(kwargs)
        if set(case.cotangents or ()) & set(outputs) and case.cotangents:
            incoming = [
                _placed(given, case.layout(cotangent_name(name), given), torch.device("cpu"))
                if (given := case.cotangents.get(name)) is not None
                else "None"
                for name in outputs
            ]
            lines.append(f"grad_outputs = [{', '.join(incoming)}]")
            call.append("grad_outputs=grad_outputs")
        call += [f"{name}={literal(value)}" for name, value in self.options.items()]
        return [*lines, f"verify({', '.join(call)}).raise_if_failed()"]

    def _ending(self) -> str:
        kernel, reference = self.kernel, self.reference
        if kernel is None or reference is None or clash(kernel, reference):
            return (
                'if __name__ == "__main__":\n'
                '    sys.exit("Import reproduce from this file, and call it with the kernel and '
                'the reference.")'
            )
        statements = dict.fromkeys((*kernel.statements, *reference.statements))
        statements.pop("import torch", None)
        blocks = "\n".join(f"\n\n{text}\n\n" if "\n" in text else text for text in statements)
        call = f"reproduce({kernel.expression}, {reference.expression})"
        return re.sub(
            r"\n{4,}", "\n\n\n", f'{blocks}\nif __name__ == "__main__":\n    {call}'
        ).strip()


def _argument(value: object) -> str:
    if isinstance(value, _Text):
        return value
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {_argument(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_argument, value))}]"
    if isinstance(value, tuple):
        return f"({''.join(f'{_argument(item)}, ' for item in value).rstrip()})"
    return literal(value) or f"sys.exit({f'Put a {type(value).__name__} here.'!r})"


def _placed(values: Tensor, layout: Layout, device: torch.device) -> str:
    text = _values(values) + ("" if device.type == "cpu" else f".to({str(device)!r})")
    if layout == contiguous(values.shape):
        return text
    return f"strided({text}, {layout.strides}, {layout.offset}, {extent(values.shape, layout)})"


def _values(values: Tensor) -> str:
    shape, flat = tuple(values.shape), values.clone(memory_format=torch.contiguous_format).view(-1)
    if not len(flat):
        return f"torch.empty({shape}, dtype={values.dtype})"
    if not values.is_complex():
        if (flat == flat[0]).all():
            return f"torch.full({shape}, {literal(flat[0].item())}, dtype={values.dtype})"
        if len(flat) <= _MOST_SPELT_OUT:
            return f"torch.tensor({literal(values.tolist())}, dtype={values.dtype})"
    packed = base64.b64encode(zlib.compress(flat.view(torch.uint8).numpy().tobytes())).decode()
    return f"unpack({packed!r}, {values.dtype}, {shape})"
