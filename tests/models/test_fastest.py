"""`compute="fastest"` takes what the device names for most of the weights."""

import numpy as np
import pytest
from models.families import make_family
from processes import run_here

import tensorproof as tp
from tensorproof import nn
from tensorproof.backends.cpu import _native
from tensorproof.kernels.devices import backend_for
from tensorproof.models import convert, load

SET = backend_for("cpu").describe()["instruction_set"]
HAS_PAIRS = SET == "avx512" and _native.has_fast_bfloat16_pairs()
FOR_CODES = tp.int8 if SET in ("avx2", "avx512") else tp.float32


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    floats = make_family(tmp_path_factory.mktemp("floats"), "llama", "bfloat16")
    convert(floats, codes := tmp_path_factory.mktemp("codes") / "model", bits=8)
    return {"floats": floats, "codes": codes}


def cache_dtypes(model):
    return {m.cache_dtype for m in model.module.modules() if isinstance(m, nn.DotProductAttention)}


@pytest.mark.parametrize(
    ("weights", "device", "dtype", "wanted"),
    [
        ("codes", "cpu", None, FOR_CODES),
        ("floats", "cpu", None, tp.bfloat16 if HAS_PAIRS else tp.float32),
        ("floats", "cpu", "float16", tp.float32),
        ("codes", "cpu", "float64", tp.float64),
        ("codes", "numpy", None, tp.float32),
    ],
    ids=str,
)
def test_it_is_the_setting_that_it_names(folders, weights, device, dtype, wanted):
    model, ids = load(folders[weights], device, dtype, "fastest"), [[5, 9, 2]]
    assert model.compute is wanted
    named = load(folders[weights], device, dtype, wanted)
    np.testing.assert_array_equal(model(ids).numpy(), named(ids).numpy())
    assert cache_dtypes(model) == {tp.float16 if wanted.itemsize < 4 else None}


def test_the_default_is_exact_and_a_given_cache_wins(folders):
    assert load(folders["codes"], "cpu").compute is tp.float32
    model = load(folders["codes"], "cpu", compute="fastest", cache_dtype="float32")
    assert cache_dtypes(model) == {None}
    with pytest.raises(TypeError, match="or 'fastest', not quickest"):
        load(folders["codes"], compute="quickest")


def test_the_rate_line_advises_it_only_where_it_helps_and_nothing_was_chosen(folders):
    def is_advised(*flags):
        result = run_here("generate", folders["codes"], "--max-tokens=2", *flags)
        assert result.returncode == 0
        return "--compute fastest" in result.stderr

    assert is_advised("--device=cpu") == (FOR_CODES is tp.int8)
    assert not is_advised("--device=numpy")
    assert not is_advised("--device=cpu", "--compute=fastest")
    assert not is_advised("--device=cpu", "--compute=float32")


def test_a_trace_gives_both_devices_the_setting_that_the_first_chose(folders):
    def traced(compute):
        flags = "--device=cpu", "--against=numpy", "--prompt=a cat", f"--compute={compute}"
        result = run_here("trace", folders["codes"], *flags)
        assert "Against numpy: KL" in result.stdout
        return result.stdout

    assert traced("fastest") == traced(FOR_CODES.name)
