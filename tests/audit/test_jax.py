"""JAX runs in processes of its own here, since its threads would endanger other tests' forks."""

import json
from importlib.util import find_spec

import pytest
from processes import output_of, run_python

pytestmark = pytest.mark.skipif(not find_spec("jax"), reason="jax is not installed")


def test_check_takes_jax_with_every_dtype_and_leaves_its_settings_alone():
    printed = output_of("""
        import os, sys
        import jax, jax.numpy as jnp, numpy as np
        from tensorproof.conformance import check
        from tensorproof.conformance.audit.libraries import arrays_of
        from tensorproof.conformance.contracts.common.data import any_bits
        from tensorproof.conformance.contracts.common.dtypes import ALL
        from tensorproof.kernels.errors import DeviceError

        # The fork server imports it, and must then have nothing running.
        assert not jax._src.xla_bridge.backends_are_initialized()
        arrays = arrays_of("jax", "cpu")
        for dtype in ALL:
            values = any_bits(np.random.default_rng(0), (5, 67), dtype)
            back = arrays.read(arrays.load(values))
            assert (back.dtype, back.tobytes()) == (values.dtype, values.tobytes()), dtype
        for device, error in (("abacus", ValueError), ("cpu:99", DeviceError)):
            try:
                arrays_of("jax", device)
            except error as refusal:
                print(device in str(refusal))

        def judged(fn, case):
            return check("exp", fn, jnp.float64, arrays="jax", device="cpu", cases=case).ok

        values, gradient = "exp/float64/values/67", "exp/float64/gradient/7x19"
        print(judged(lambda x: jnp.exp(x), values), judged(lambda x: jnp.exp(x), gradient))
        print(judged(lambda x: jnp.exp(x.astype("float32")).astype(x.dtype), values))
        print(judged(lambda x: jnp.exp(jax.lax.stop_gradient(x)), gradient))
        print(jnp.ones(1).dtype)
    """)

    assert printed.split() == ["True"] * 4 + ["False"] * 2 + ["float32"]


def test_an_audit_of_jax_tells_its_faults_from_its_conventions(tmp_path):
    cases = {
        "cast/float64/to-bfloat16/values/near-ties": "wrong",
        "topk/float32/special/signed-zeros-k51": "differs",
        "exp/float64/gradient/7x19": "pass",
    }

    run_python(
        *("-m", "tensorproof", "audit", "jax", "--device", "cpu", "--workers", "1"),
        *("--case", ",".join(cases), "--json", tmp_path / "a.json"),
    )

    report = json.loads((tmp_path / "a.json").read_text())
    assert [cell["status"] for cell in report["cells"]] == [*cases.values()]
    fault, convention = report["findings"]
    assert fault["cause"] == "cast to bfloat16 rounds twice from float64"
    assert convention["cause"] == "topk uses the total order of IEEE 754"
    assert run_python("-c", fault["script"]).stderr.endswith("AssertionError\n")
