"""A fine-tuning run resumes on its own base alone."""

import shutil
from dataclasses import replace

import pytest
from processes import run_here
from training.tiny_runs import CONFIG, TEXT, TINY, as_format_1, contents

from tensorproof import kernels as tp
from tensorproof.models.config import Rotary
from tensorproof.models.gpt import GPT
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.quantization.conversion import write_folder
from tensorproof.models.training.base import _sampled_fingerprint, fingerprint
from tensorproof.models.training.initial import new_gpt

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
        patch.setattr("tensorproof.cli.training_run._draw", lambda store: None)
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


def test_every_weight_and_option_counts():
    gpt = new_gpt(CONFIG, "cpu")

    def of(weights=None, **options):
        config, parameters = replace(CONFIG, **options), {**gpt.parameters, **(weights or {})}
        return fingerprint(GPT(config, parameters, dtype=gpt.dtype, compute=gpt.compute))

    found = [of(), of(heads=4), of(activation="gelu"), of(norm_eps=1e-6), of(scale_by_depth=True)]
    found += [of(rotary=Rotary.geometric(8, base)) for base in (1e4, 1e5)]
    for name, weight in gpt.parameters.items():
        values = weight.numpy()
        values.flat[-1] += 1e-6
        found.append(of({name: tp.asarray(values, device="cpu")}))
    assert len(set(found)) == len(found)
    assert of(context=2 * CONFIG.context) == of()
