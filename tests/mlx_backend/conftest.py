import pytest

from tensorproof.kernels.devices import why_unusable

if why_unusable("mlx-cpu"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def metal():
    """The `metal` code path behind the guard. No GPU runs, even on a Mac."""
    from mlx_backend.guard import guarded_metal

    with guarded_metal():
        yield "metal"


@pytest.fixture
def traced():
    """The `metal` code path under MLX's real tracer."""
    from mlx_backend.guard import guarded_metal

    with guarded_metal(compiles=True, fuses=False):
        yield "metal"


@pytest.fixture(params=["mlx-cpu", "guarded-metal"])
def either(request):
    return request.getfixturevalue("metal") if request.param == "guarded-metal" else "mlx-cpu"


@pytest.fixture
def evaluations(monkeypatch):
    from mlx_backend.graphs import record_evaluations

    return record_evaluations(monkeypatch)
