"""A fine-tuning run resumes on its own base alone."""

import shutil

import pytest
from models.checkpoints import edit_json
from models.gguf_files import tiny_llama, write
from processes import run_here
from training.tiny_runs import TEXT, TINY, as_format_1, contents

from tensorproof import kernels as tp
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.quantization.conversion import write_folder
from tensorproof.models.training.base import _sampled_fingerprint, are_alike, fingerprint, probe

pytestmark = pytest.mark.usefixtures("without_plots")
LORA = "--targets", "q_proj,v_proj", "--rank", 2, "--steps", 3, "--rate", 0.05, "--warmup", 0


def succeeds(*arguments, cwd):
    done = run_here(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorproof.models.training.running.try_plot", lambda store: None)
        options = *TINY, "--family", "llama", "--width", 32, "--rate", 0.02
        succeeds("train", "text.txt", "--out", "base", *options, cwd=folder)
        succeeds("finetune", "base", "text.txt", "--out", "adapter", *LORA, cwd=folder)
    succeeds("merge", "base", "adapter", "--out", "merged", cwd=folder)
    return folder


def assert_resumes_on_its_base_alone(made, out, *options):
    before, command = contents(out), ("text.txt", "--out", out, "--resume", *options)
    refused = run_here("finetune", "merged", *command, cwd=made)
    assert (refused.returncode, "begun on other weights" in refused.stderr) == (1, True)
    assert contents(out) == before
    for steps in (4, 5):
        succeeds("finetune", "base", *command, "--steps", steps, cwd=made)


def test_the_merged_model_is_not_the_base(made, tmp_path):
    out = shutil.copytree(made / "adapter", tmp_path / "out")
    assert_resumes_on_its_base_alone(made, out, "--compute", "float64")


@pytest.mark.parametrize(
    ("first", "then"),
    [((), ()), (("--held-out", 0), ()), (("--compute", "bfloat16"), ("--compute", "float32"))],
    ids=["held-out", "none held out", "another precision"],
)
def test_format_1_knows_its_base_by_its_first_loss(made, tmp_path, first, then):
    command = "finetune", "base", "text.txt", "--out", tmp_path, *LORA
    succeeds(*command, *first, cwd=made)
    if then:
        succeeds(*command, "--resume", *then, cwd=made)
    base, merged = (open_checkpoint(made / n).load("cpu", None, None) for n in ("base", "merged"))
    assert _sampled_fingerprint(base) == _sampled_fingerprint(merged)
    as_format_1(tmp_path, base=_sampled_fingerprint(base))
    assert_resumes_on_its_base_alone(made, tmp_path)


@pytest.mark.parametrize("form", [{"dtype": tp.bfloat16}, {"bits": 4}], ids=str)
def test_a_fingerprint_is_the_same_on_every_device_and_in_every_dtype(made, tmp_path, device, form):
    write_folder(open_checkpoint(made / "base"), tmp_path / "base", device="cpu", **form)
    base = open_checkpoint(tmp_path / "base")
    loads = base.load(device, None, tp.float16), base.load("cpu", tp.float64, None)
    assert len({fingerprint(gpt) for gpt in loads}) == 1
    assert are_alike(*map(probe, loads))


def test_a_fingerprint_of_gguf_blocks_is_the_same_on_every_device(tmp_path, device):
    kinds = {"attn_v": "Q6_K", "ffn_gate": "Q5_K", "ffn_up": "MXFP4", "ffn_down": "Q5_0"}
    base = open_checkpoint(write(tmp_path / "base.gguf", *tiny_llama("Q4_K", 256, **kinds)))
    assert len({fingerprint(base.load(own, None, None)) for own in {device, "cpu"}}) == 1


def test_every_weight_counts(made):
    model = open_checkpoint(made / "base").load("cpu", None, None)
    found = [fingerprint(model)]
    for weight in model.module.parameters():
        values = weight.numpy()
        values.flat[-1] += 1e-6
        weight.assign(tp.asarray(values))
        found.append(fingerprint(model))
    assert len(set(found)) == len(found)


@pytest.mark.parametrize(
    ("changes", "is_same"),
    [
        ({"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8}, False),
        ({"hidden_act": "gelu"}, False),
        ({"rms_norm_eps": 1e-5}, False),
        ({"rope_theta": 1e5}, False),
        ({"rope_parameters": {"rope_type": "linear", "factor": 1.01}}, False),
        ({"max_position_embeddings": 64}, True),
        ({"rope_parameters": {"rope_theta": 1e4}, "hidden_act": "swish"}, True),
    ],
    ids=str,
)
def test_every_option_counts_that_changes_the_logits(made, tmp_path, changes, is_same):
    edit_json(shutil.copytree(made / "base", tmp_path / "other") / "config.json", **changes)
    folders = made / "base", tmp_path / "other"
    probes = [probe(open_checkpoint(folder).load("cpu", None, None)) for folder in folders]
    assert are_alike(*probes) == is_same
