"""What quantization and training make of a mixture's stacked matrices."""

import numpy as np
from models.sparse import WIDE, write_sparse

from tensorproof.models import convert, load
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.quantization.importance import measure_importance
from tensorproof.models.training.hyperparameters import Hyperparameters
from tensorproof.models.training.trainer import Trainer

MLP = "model.layers.1.mlp"


def test_four_bits_weigh_the_input_that_experts_share_and_spare_the_router(tmp_path):
    folder = write_sparse(tmp_path / "floats", "qwen3_moe", **WIDE, moe_intermediate_size=32)

    importance = measure_importance(open_checkpoint(folder), "cpu")
    convert(folder, tmp_path / "codes", bits=4)

    shared = importance[f"{MLP}.experts.up_proj.weight"].numpy()
    np.testing.assert_array_equal(shared, importance[f"{MLP}.gate.weight"].numpy())
    assert f"{MLP}.experts.down_proj.weight" not in importance
    floats, codes = (load(path).module.get_submodule(MLP) for path in (folder, tmp_path / "codes"))
    assert not codes.gate.weight.is_quantized
    for name in ("up_proj", "down_proj"):
        exact, rounded = (getattr(m.experts, name).weight.value.numpy() for m in (floats, codes))
        assert 0.01 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.12


def test_the_experts_weights_decay_and_their_biases_do_not(tmp_path):
    model = load(write_sparse(tmp_path / "model", "gpt_oss"))
    stack = model.module.get_submodule(MLP).experts.up_proj

    groups = Trainer(model._model, Hyperparameters())._optimizer.param_groups

    decays = {parameter: group.weight_decay for group in groups for parameter in group.params}
    assert (decays[stack.weight], decays[stack.bias]) == (0.1, 0)
