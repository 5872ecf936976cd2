"""From a name to a model, whatever the format of its files."""

from typing import Any

from tensorproof import kernels as tp
from tensorproof.kernels.devices import resolve_device
from tensorproof.kernels.dtypes import as_dtype
from tensorproof.models.checkpoint import Checkpoint
from tensorproof.models.folder import FolderCheckpoint
from tensorproof.models.model import Model
from tensorproof.models.settings import Settings
from tensorproof.models.source import CONFIG_FILE, Name, find_gguf, is_gguf, open_source

MICROGPT_FILE = "meta.json"


def float_dtype(name: str, value: Any) -> tp.DType | None:
    dtype = None if value is None else as_dtype(value)
    if dtype is not None and not dtype.is_float:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {dtype.name}")
    return dtype


def compute_dtype(value: Any) -> tp.DType | None:
    dtype = None if value is None else as_dtype(value)
    if dtype is not None and not dtype.is_float and dtype is not tp.int8:
        raise TypeError(f"compute must be a float dtype, or int8, not {dtype.name}")
    return dtype


def open_checkpoint(name_or_folder: Name) -> Checkpoint:
    if is_gguf(name_or_folder):
        from tensorproof.models.gguf_file import GgufCheckpoint

        return GgufCheckpoint(find_gguf(name_or_folder))
    source = open_source(name_or_folder)
    config_path = source.find(CONFIG_FILE)
    if config_path is None:
        if not source.find(MICROGPT_FILE):
            raise FileNotFoundError(
                f"{source.name} has no {CONFIG_FILE}, so it is no checkpoint; "
                f"a GGUF file in it is named {source.name}/FILE.gguf"
            )
        from tensorproof.models.microgpt import MicrogptCheckpoint

        return MicrogptCheckpoint(source)
    settings = Settings(config_path)
    quantization = settings.section("quantization_config")
    if quantization.values.get("quant_method") == "tensorproof":
        from tensorproof.models.quantized_folder import QuantizedCheckpoint

        return QuantizedCheckpoint(source, settings)
    if method := quantization.values.get("quant_method"):
        raise ValueError(f"{config_path}: the quantization method {method!r} is not supported")
    settings.refuse("quantization_config", "quantization")
    return FolderCheckpoint(source, settings)


def load(
    name_or_folder: Name,
    device: str | None = None,
    dtype: Any = None,
    compute: Any = None,
    adapter: Name | None = None,
) -> Model:
    """Load a checkpoint from a folder or a GGUF file, or by its name on the Hugging Face Hub.

    `dtype` converts the weight matrices, which otherwise stay as stored. `compute` is the dtype of
    what enters the linear layers. Everything else is float32, or float64 if `dtype` is. `adapter`
    is a LoRA adapter in PEFT's format.
    """
    device = resolve_device(device)
    dtype, compute = float_dtype("dtype", dtype), compute_dtype(compute)
    checkpoint = open_checkpoint(name_or_folder)
    tokenizer = checkpoint.tokenizer()
    low_rank = {}
    if adapter is not None:
        from tensorproof.models.adapters import adapter_parameters

        low_rank = adapter_parameters(checkpoint, adapter, device, dtype)
    gpt = checkpoint.load(device, dtype, compute)
    gpt.parameters = {**gpt.parameters, **low_rank}
    return Model(checkpoint, gpt, tokenizer)
