import gc
import os
import sys

import pytest
from hypothesis import settings
from reports.browser import browser, show  # noqa: F401

from tensorproof.backends import get_threads, set_threads
from tensorproof.files import CACHE_VARIABLE
from tensorproof.kernels.devices import working_devices

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """The test processes fill the cores, where the idle threads of BLAS and torch would spin."""
    if config.getoption("numprocesses", None):
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            os.environ.setdefault(name, "1")


def pytest_collection_finish():
    """Spare the collector the objects of torch and transformers, and most of its passes."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure():
    """Triton prints a page about leaks if its objects outlive Python."""
    if "triton" in sys.modules:
        gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """A failing run of the matrix must not replace the user's record of last failures."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CACHE_VARIABLE, str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def torch_threads():
    """The benchmark gives torch every core, and its threads would spin through all later tests."""
    before = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else None
    yield
    if before and sys.modules["torch"].get_num_threads() != before:
        sys.modules["torch"].set_num_threads(before)


@pytest.fixture(params=working_devices())
def device(request):
    return request.param


@pytest.fixture
def without_plots(monkeypatch):
    """As if matplotlib were missing: a plot takes longer than a tiny run."""
    monkeypatch.setattr("tensorproof.models.training.plot.find_spec", lambda _: None)


@pytest.fixture
def threads():
    """`set_threads`, undone after the test."""
    before = get_threads()
    yield set_threads
    set_threads(before)
