"""Tiny mixtures of experts, and folders with MXFP4 or float8 weights beside their exact twins."""

import json
import shutil

import torch
from models.agreement import WINDOW, odd_config, write_random
from models.checkpoints import edit_json
from safetensors.torch import load_file, save_file

YARN = {"rope_type": "yarn", "factor": 5.0, "original_max_position_embeddings": 17}
OWN = {
    "qwen3_moe": {
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 19,
        "norm_topk_prob": True,
    },
    "gpt_oss": {
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "sliding_window": WINDOW,
        "rope_parameters": YARN | {"truncate": False, "rope_theta": 150.0},
    },
}
# Widths that blocks of codes divide.
WIDE = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "head_dim": 16}
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def write_sparse(folder, kind, dtype="float32", saving=None, **options):
    config = odd_config(kind, **(json.loads(json.dumps(OWN[kind])) | options))
    return write_random(folder, config, dtype, **(saving or {}))


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def twin(source, folder, tensors, **config):
    shutil.copytree(source, folder)
    save_file({n: x.contiguous() for n, x in tensors.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", **config)
    return folder


def in_mxfp4(tensors):
    """gpt-oss's experts as random codes and scales, and what those stand for."""
    stored, exact, generator = dict(tensors), dict(tensors), torch.Generator().manual_seed(0)
    values = torch.tensor([*E2M1, *(-value for value in E2M1)])
    for name in (name for name in tensors if name.endswith("_proj")):
        count, width, rows = stored.pop(name).shape
        codes = torch.randint(16, (count, rows, width // 32, 32), generator=generator)
        exponents = torch.randint(-7, -3, codes.shape[:3], generator=generator)
        stored[f"{name}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
        stored[f"{name}_scales"] = (exponents + 127).byte()
        exact[name] = (values[codes] * 2.0 ** exponents[..., None]).flatten(2).mT
    return stored, exact


def in_float8(tensors, block, ending, scale_dtype=torch.float32, flat=False):
    """The blocks' matrices as e4m3 with scales, and those multiplied out in float64.

    None in `block` is a whole axis. `flat` drops the scales' axes of length one.
    """
    stored, exact, generator = dict(tensors), dict(tensors), torch.Generator().manual_seed(0)
    for name, weight in tensors.items():
        if "_proj" not in name or weight.ndim < 2:
            continue
        *stack, count, width = weight.shape
        height, span = block[0] or count, block[1] or width
        grid = (-(-count // height), -(-width // span))
        # They differ severalfold, so that a neighbour's would show.
        scales = weight.abs().max() / 400 * 8 ** torch.rand(*stack, *grid, generator=generator)
        scales = scales.to(scale_dtype)
        spread = scales.double().repeat_interleave(height, -2).repeat_interleave(span, -1)
        spread = spread[..., :count, :width]
        stored[name] = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored[name + ending] = scales.squeeze((-1, -2)) if flat else scales
        exact[name] = stored[name].double() * spread
    return stored, exact
