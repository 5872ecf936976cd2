"""From a name to a model, whatever the format of its files."""

from typing import Any

from tensorproof import kernels as tp
from tensorproof.kernels.devices import resolve_device
from tensorproof.kernels.dtypes import as_dtype
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.folder import FolderCheckpoint
from tensorproof.models.formats.shards import INDEX_FILE, WEIGHTS_FILE
from tensorproof.models.formats.source import (
    CONFIG_FILE,
    WEIGHTS,
    Name,
    Source,
    are_same,
    find_gguf,
    is_gguf,
    open_source,
    with_revision,
)
from tensorproof.models.formats.tokenizer_files import TOKENIZER_SETTINGS_FILE
from tensorproof.models.model import Model
from tensorproof.models.settings import Settings

MICROGPT_FILE = "meta.json"
ADAPTER_FILE = "adapter_config.json"
_WEIGHTS_FILES = (WEIGHTS_FILE, INDEX_FILE)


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


def open_checkpoint(
    name_or_folder: Name, adapter: Name | None = None, revision: str | None = None
) -> Checkpoint:
    """With `adapter` applied, or the one that its own folder holds."""
    checkpoint = _open(with_revision(name_or_folder, revision), adapter)
    for source in checkpoint.sources:
        # A load can do with a guess, but one in a folder that a command writes would last.
        source.find(TOKENIZER_SETTINGS_FILE)
        source.require_known(TOKENIZER_SETTINGS_FILE)
        source.confirm()
    return checkpoint


def _open(name: Name, adapter: Name | None) -> Checkpoint:
    base: Checkpoint
    own = None
    if is_gguf(name):
        from tensorproof.models.formats.gguf.checkpoint import GgufCheckpoint

        base = GgufCheckpoint(find_gguf(name))
    else:
        source = open_source(name, WEIGHTS)
        own = source if source.find(ADAPTER_FILE) else None
        if own and not (source.find(CONFIG_FILE) and any(map(source.find, _WEIGHTS_FILES))):
            raise FileNotFoundError(
                f"{source.name} is an adapter and holds no model; "
                "name its base as the model, and give this with --adapter or adapter="
            )
        base = _open_folder(source)
    if own is None and adapter is None:
        return base
    from tensorproof.models.lora.adapter import open_adapter
    from tensorproof.models.lora.checkpoint import AdaptedCheckpoint

    if own is None:
        assert adapter is not None
        return AdaptedCheckpoint(base, open_adapter(adapter))
    adapted = AdaptedCheckpoint(base, own)
    if adapter is not None and not are_same(name, adapter):
        adapted.require_bare()
    return adapted


def _open_folder(source: Source) -> Checkpoint:
    config_path = source.find(CONFIG_FILE)
    if config_path is None:
        if not source.find(MICROGPT_FILE):
            raise FileNotFoundError(
                f"{source.name} has no {CONFIG_FILE}, so it is no checkpoint; "
                f"a GGUF file in it is named {source.name}/FILE.gguf"
            )
        from tensorproof.models.formats.microgpt import MicrogptCheckpoint

        return MicrogptCheckpoint(source)
    settings = Settings(config_path)
    quantization = settings.section("quantization_config")
    if quantization.values.get("quant_method") == "tensorproof":
        from tensorproof.models.formats.quantized_folder import QuantizedCheckpoint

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
    revision: str | None = None,
) -> Model:
    """Load a checkpoint from a folder or a GGUF file, or by its name on the Hugging Face Hub.

    `dtype` converts the weight matrices, which otherwise stay as stored. `compute` is the dtype of
    what enters the linear layers. Everything else is float32, or float64 if `dtype` is. `adapter`
    is a LoRA adapter in PEFT's format. `revision` is a branch, a tag or a commit on the Hub, which
    any name there can also give as NAME@REVISION.
    """
    device = resolve_device(device)
    dtype, compute = float_dtype("dtype", dtype), compute_dtype(compute)
    checkpoint = _open(with_revision(name_or_folder, revision), adapter)
    tokenizer = checkpoint.tokenizer()
    checkpoint.settle()
    gpt = checkpoint.load(device, dtype, compute)
    checkpoint.close()
    return Model(checkpoint, gpt, tokenizer)
