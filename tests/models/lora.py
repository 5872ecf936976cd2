"""Adapters made by PEFT, its answers with them, and the commands run in this process."""

import sys
import warnings

import peft
import pytest
import torch
from models.checkpoints import make_checkpoint, reference_model
from models.families import make_family

from tensorproof.cli.main import main


def make_base(folder, kind, **options):
    if kind == "gpt2":
        return make_checkpoint(folder, **({"n_embd": 32, "n_head": 4} | options))
    return make_family(folder, kind, **options)


def make_adapter(base, folder, size=0.1, stored="float32", **options):
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(reference_model(base), peft.LoraConfig(**settings | options))
        generator = torch.Generator().manual_seed(1)
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                noise = size * torch.randn(parameter.shape, generator=generator)
                parameter.data = noise.to(getattr(torch, stored))
        model.save_pretrained(folder)
    return folder


def adapted_reference(base, adapter):
    """PEFT's unmerged model, in float64."""
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(reference_model(base), adapter).double()


def run_command(capfd, *arguments):
    """The exit status, and the lines of standard output and of standard error."""
    capfd.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:  # noqa: PT012
        patch.setattr(sys, "argv", ["tensorproof", *map(str, arguments)])
        main()
    printed = capfd.readouterr()
    return ended.value.code or 0, printed.out.splitlines(), printed.err.splitlines()
