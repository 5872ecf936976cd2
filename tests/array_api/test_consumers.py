"""Other libraries' functions on our tensors: array_api_compat, einops, SciPy and NumPy."""

import importlib
import sys
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace

import array_api_compat
import einops
import einops.array_api
import numpy as np
import pytest
from modules import assert_close, assert_same, device, noise
from processes import output_of

import tensorproof as tp
from tensorproof import array_api as xp
from tensorproof import nn
from tensorproof.lazy import after_import

__all__ = ["device"]

KINDS = [tp.asarray, xp.asarray, tp.Variable, nn.Parameter]


@pytest.mark.parametrize("kind", KINDS)
def test_array_api_compat(device, kind):
    x = kind(tp.ones((2, 3)))

    assert array_api_compat.array_namespace(x, tp.ones(1), 2.0) is xp
    assert array_api_compat.is_array_api_obj(x)
    assert (array_api_compat.device(x), array_api_compat.size(x)) == (x.device, 6)
    assert array_api_compat.to_device(x, "numpy").device == "numpy"


def rearranged(library, x):
    packed, shapes = library.pack([x, x[:, 0]], "b *")
    return [
        library.rearrange(x, "b (h d) t -> h b (t d)", h=2),
        library.rearrange([x, x], "n b c t -> b (n c) t"),
        library.repeat(x, "b c t -> b r (c s) t", r=2, s=3),
        *(library.reduce(x, "b c t -> t b", how) for how in ("sum", "mean", "max", "min", "prod")),
        packed,
        *library.unpack(packed, shapes, "b *"),
    ]


@pytest.mark.parametrize("library", [einops, einops.array_api])
@pytest.mark.parametrize("kind", KINDS[:3])
def test_einops(device, library, kind):
    x = kind(noise(2, 4, 3))

    got = rearranged(library, x)

    assert_close(got, rearranged(library, x.numpy()))
    is_array = library is einops.array_api or kind is xp.asarray
    assert {type(y) for y in got} == {xp.Array if is_array else tp.Tensor}


def test_einops_products_and_gradients():
    x = noise(2, 3)

    def loss(x):
        return einops.einsum(einops.repeat(x, "i j -> j i two", two=2), x, "j i two, i j ->")

    assert_close(tp.value_and_grad(loss)(x), (tp.sum(x * x) * 2, x * 4))
    assert_same(einops.asnumpy(x), x)
    assert einops.parse_shape(x, "rows _") == {"rows": 2}


@pytest.mark.parametrize("order", ["einops, tensorproof as tp", "tensorproof as tp, einops"])
def test_einops_may_be_imported_first_or_last(order):
    script = f"import {order}; print(einops.reduce(tp.ones(2), 'n ->', 'sum'))"

    assert output_of(script) == "Tensor(2., dtype=float32, device='cpu')"


@pytest.mark.parametrize("other", ["asks the others", "wraps each"])
def test_the_import_hook_works_beside_another(other, tmp_path, monkeypatch):
    def find_spec(*request):
        return next(filter(None, (f.find_spec(*request) for f in finders)), None)

    (tmp_path / "awaited.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    heard = []
    after_import("awaited", lambda module: heard.append(module.answer))
    finders = list(sys.meta_path)
    if other == "wraps each":
        sys.meta_path[:] = [SimpleNamespace(find_spec=f.find_spec) for f in finders]
    else:
        sys.meta_path.insert(1, SimpleNamespace(find_spec=find_spec))

    module = importlib.import_module("awaited")
    del sys.modules["awaited"]

    assert heard == [42]
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader


SCIPY = """
    import os, sys
    os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it on import
    import numpy as np
    import tensorproof as tp
    from scipy import special, stats
    from scipy.optimize.elementwise import find_root
    from tensorproof.kernels.devices import why_unusable

    def results(x, y, gaps):
        return {
            "softmax": special.softmax(x, axis=1),
            "log_softmax": special.log_softmax(x, axis=0),
            "logsumexp": special.logsumexp(x, axis=1, b=y),
            "erf": special.erf(x),
            "zscore": [stats.zscore(x), stats.zscore(gaps, nan_policy="omit")],
            "moments": [stats.moment(x, order=3), stats.skew(x), stats.kurtosis(x)],
            "ttest_ind": list(stats.ttest_ind(x, y)),
            "pearsonr": list(stats.pearsonr(x, y)),
            "entropy": stats.entropy(x, y),
            "quantile": stats.quantile(x, 0.3),
            "find_root": find_root(lambda t: t * t - 2, (x[0], x[0] + 2)).x,
        }

    arrays = np.random.default_rng(0).uniform(0.1, 0.9, (3, 9, 4))
    arrays[2, 0, 0] = np.nan
    wanted = tp.tree.flatten(results(*arrays))
    for device in [name for name in ("cpu", "numpy", "mlx-cpu") if not why_unusable(name)]:
        with tp.default_device(device):
            tensors = [tp.asarray(array) for array in arrays]
            for name, got in tp.tree.flatten(results(*tensors)).items():
                assert isinstance(got, tp.Tensor) and got.device == device, name
                np.testing.assert_allclose(got.numpy(), wanted[name], 1e-9, 1e-12, err_msg=name)
            np.testing.assert_array_equal(tp.stack(tensors).numpy(), arrays)

    x = tp.asarray(arrays[0])
    for theirs, ours in [
        (lambda x: special.softmax(x, axis=-1), tp.softmax),
        (lambda x: special.logsumexp(x, axis=0), lambda x: tp.logsumexp(x, 0)),
        (stats.zscore, lambda x: (x - x.mean(0)) / x.std(0)),
    ]:
        got, wanted = (tp.value_and_grad(lambda x: (f(x) ** 3).sum())(x) for f in (theirs, ours))
        np.testing.assert_allclose(got[1].numpy(), wanted[1].numpy(), 1e-9, 1e-12)
    print("agree")
"""


def test_scipys_array_api_mode():
    assert output_of(SCIPY) == "agree"


@pytest.mark.parametrize("kind", KINDS[:3])
def test_numpys_functions_work_on_a_copy(kind):
    x = kind(abs(noise(2, 3)))
    array = x.numpy()
    names = "sum mean prod std var max min ptp median nansum nanmean cumsum cumprod fix sort ravel"

    for name in [*names.split(), "any", "argmax", "count_nonzero", "transpose", "shape", "size"]:
        got, wanted = getattr(np, name)(x), getattr(np, name)(array)
        assert type(got) is type(wanted)
        np.testing.assert_array_equal(got, wanted, strict=True)
    assert_same(np.sum(a=x, axis=1, where=x > 0.5), np.sum(array, axis=1, where=array > 0.5))
    assert_same(np.concatenate([x, array]), np.concatenate([array, array]))
    assert np.ravel(x).flags.writeable


@pytest.mark.parametrize("dtype", [tp.float16, tp.bfloat16])
def test_numpys_totals_of_16_bit_floats_do_not_stall(dtype):
    x = tp.broadcast_to(tp.asarray([[[1.0]], [[3.0]]], dtype), (2, 4096, 2)).reshape(-1, 2)

    assert (np.sum(x), np.mean(x), np.cumsum(x)[-1]) == (32768, 2, 32768)
    for function, wanted in [(np.sum, 16384), (np.nansum, 16384), (np.mean, 2), (np.std, 1)]:
        for got in (function(x, 0), function(x, axis=0, keepdims=True)[0]):
            assert (got.tolist(), got.dtype) == ([wanted] * 2, x.numpy().dtype)
    assert np.sum(x, dtype=np.float32).dtype == np.float32


def test_numpy_cannot_write_to_a_tensor():
    x = tp.zeros(2)

    for write in (lambda: np.copyto(x, 1), lambda: np.cumsum(np.ones(2, "f"), out=x)):
        with pytest.raises(ValueError, match="read-only"):
            write()
