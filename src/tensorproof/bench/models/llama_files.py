"""The GGUF files on which llama.cpp runs beside us.

The file of floats is our own. The quantized files come from it through llama.cpp's quantizer.
"""

import ctypes
import importlib
from pathlib import Path

from tensorproof import kernels as tp
from tensorproof.files import replacing
from tensorproof.models.conversion import convert
from tensorproof.models.formats.source import Name

FLOAT_TYPES = {"F32": tp.float32, "F16": tp.float16, "BF16": tp.bfloat16}


def write_quantized(floats: Path, path: Path, kind: str) -> Path:
    """Quantize a GGUF file as llama-quantize does. `kind` is Q8_0, Q4_0, Q4_K_M or the like."""
    llama_cpp = importlib.import_module("llama_cpp")
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    importlib.import_module("llama_cpp._logger").set_verbose(False)
    if llama_cpp.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(options)):
        raise ValueError(f"llama.cpp could not quantize {floats} to {kind}")
    return path


def llama_file(model: Name, folder: Path, kind: str) -> Path:
    """The file FOLDER/KIND.gguf of this model, which is made unless it is there."""
    path = folder / f"{kind}.gguf"
    if not path.exists():
        with replacing(path) as draft:
            if kind in FLOAT_TYPES:
                convert(model, draft, dtype=FLOAT_TYPES[kind], device="cpu")
            else:
                write_quantized(llama_file(model, folder, "F16"), draft, kind)
    return path
