"""Run as a script, prints the memory that loading and generating take in a fresh process."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

STATUS = Path("/proc/self/status")
PROMPT = "The river"


def probe(name_or_folder, generations, max_tokens):
    if not STATUS.exists():
        pytest.skip("reads the resident set size from Linux's /proc")
    command = [sys.executable, __file__, str(name_or_folder), str(generations), str(max_tokens)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", STATUS.read_text())[1])


def _main(name, generations, max_tokens):
    import safetensors  # noqa: F401
    import tokenizers  # noqa: F401

    import tensorproof as tp
    from tensorproof import nn
    from tensorproof.kernels.quantized_matrix import bytes_of
    from tensorproof.models import load
    from tensorproof.models.generation.decoder import capacity_for

    tp.zeros((), device="cpu")  # which loads the native library
    interpreter = _bytes("VmRSS")
    model = load(name)
    texts, resident = [], []
    for _ in range(int(generations)):
        texts.append(model.generate(PROMPT, max_tokens=int(max_tokens), top_p=0.9, seed=1))
        resident.append(_bytes("VmRSS"))
    attentions = [m for m in model.module.modules() if isinstance(m, nn.DotProductAttention)]
    features = sum(2 * layer.num_kv_heads * layer.head_dim for layer in attentions)
    tokens = len(model.encode(PROMPT)) + int(max_tokens)
    report = {
        "texts": texts,
        "resident": resident,
        "peak_over_interpreter": _bytes("VmHWM") - interpreter,
        "weights": sum(bytes_of(parameter._stored()) for parameter in model.parameters()),
        "cache": 4 * features * capacity_for(model.context, tokens),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    _main(*sys.argv[1:])
