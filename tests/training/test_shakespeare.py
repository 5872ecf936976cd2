import subprocess
import sys
import time
from pathlib import Path

import pytest
from training.microgpt_runs import public_data
from training.test_train_command import loss_in_transformers, tokenizer_in_transformers
from training.tiny_runs import log_of


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory in use from /proc")
def test_the_defaults_reach_nanogpts_loss_in_constant_memory(tmp_path):
    file, log = public_data("tinyshakespeare.txt"), tmp_path / "log.jsonl"
    pages = {}
    arguments = ("-m", "tensorproof", "train", file, "--out", tmp_path, "--device", "cpu")
    with subprocess.Popen([sys.executable, *arguments]) as process:
        while process.poll() is None:
            resident = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
            pages[log.read_bytes().count(b"\n") if log.exists() else 0] = resident
            time.sleep(0.2)
    assert process.returncode == 0
    early, late = (
        max(n for step, n in pages.items() if at < step < at + 400) for at in (300, 1600)
    )
    assert late <= 1.02 * early

    text = file.read_text()
    ids = tokenizer_in_transformers(tmp_path)(text[int(0.9 * len(text)) :]).input_ids
    loss = loss_in_transformers(tmp_path, ids, 64)
    print(f"Held-out loss {loss:.4f}; {early} pages in use early, and {late} late")
    assert loss == pytest.approx(log_of(tmp_path)[-1]["held_out_loss"], rel=1e-5)
    assert loss <= 1.92
