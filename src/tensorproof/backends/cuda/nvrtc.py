"""NVRTC's C interface. As a script it runs one compilation, from standard input to standard output.

It is bound through ctypes because CuPy 14.2 brings no `cuda.bindings`, and CuPy's own binding drops
a cubin's last byte. It imports nothing of ours, so that a compiler process starts at once.
"""

import base64
import ctypes
import json
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import TypedDict


class Job(TypedDict):
    library: str
    source: str
    files: dict[str, str]
    """The text of `source` and of our headers, by name."""
    instances: list[str]
    options: list[str]


class NvrtcError(RuntimeError):
    """NVRTC refused a call. The message is its log, or else the name of its status."""


class Nvrtc:
    def __init__(self, path: str) -> None:
        self.path = path
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = c_char_p
        # NVRTC opens this by name when it compiles, and the wheel of 13.0 does not say where it is.
        major, minor = self.version()
        builtins = Path(path).with_name(f"libnvrtc-builtins.so.{major}.{minor}")
        self._builtins = ctypes.CDLL(str(builtins)) if builtins.exists() else None

    def version(self) -> tuple[int, int]:
        major, minor = c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        return major.value, minor.value

    def architectures(self) -> tuple[int, ...]:
        """Those that it can compile for, in rising order: 90 is sm_90."""
        count = c_int()
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        numbers = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", numbers)
        return tuple(sorted(numbers))

    def compile(self, job: Job) -> tuple[bytes, dict[str, str], str]:
        """The cubin, each instance's lowered name, and the log."""
        headers = dict(job["files"])
        text = headers.pop(job["source"])
        program = c_void_p()
        self._call(
            "nvrtcCreateProgram",
            byref(program),
            text.encode(),
            job["source"].encode(),
            len(headers),
            _strings(list(headers.values())),
            _strings(list(headers)),
        )
        try:
            for instance in job["instances"]:
                self._call("nvrtcAddNameExpression", program, instance.encode())
            options = job["options"]
            status = self._library.nvrtcCompileProgram(program, len(options), _strings(options))
            log = self._output("nvrtcGetProgramLog", program).rstrip(b"\0").decode(errors="replace")
            if status:
                raise NvrtcError(log.strip() or self._name_of(status))
            symbols = {name: self._lowered(program, name) for name in job["instances"]}
            return self._output("nvrtcGetCUBIN", program), symbols, log
        finally:
            self._call("nvrtcDestroyProgram", byref(program))

    def _lowered(self, program: c_void_p, instance: str) -> str:
        name = c_char_p()
        self._call("nvrtcGetLoweredName", program, instance.encode(), byref(name))
        return (name.value or b"").decode()

    def _output(self, getter: str, program: c_void_p) -> bytes:
        size = c_size_t()
        self._call(f"{getter}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(getter, program, buffer)
        return buffer.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise NvrtcError(f"{function}: {self._name_of(status)}")

    def _name_of(self, status: int) -> str:
        return str(self._library.nvrtcGetErrorString(status).decode())


def _strings(texts: list[str]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(texts))(*(text.encode(errors="surrogateescape") for text in texts))


def _serve(job: Job) -> dict[str, object]:
    try:
        cubin, symbols, log = Nvrtc(job["library"]).compile(job)
    except NvrtcError as error:
        return {"error": str(error)}
    return {"cubin": base64.b64encode(cubin).decode(), "symbols": symbols, "log": log}


if __name__ == "__main__":
    json.dump(_serve(json.load(sys.stdin)), sys.stdout)
