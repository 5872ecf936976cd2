"""What both GPU back ends must do, with the processor in the GPU's place. None of it is a pass."""

import sys

import pytest

from tensorproof.kernels.devices import why_unusable


@pytest.fixture(params=["cuda-host", "guarded-metal", "traced-metal"])
def device(request):
    """Metal's code runs behind the guard, or under MLX's real tracer with or without fusion."""
    if request.param == "cuda-host":
        if sys.platform != "linux":
            pytest.skip("the host run needs Linux")
        import cuda_host

        yield cuda_host.device()
        return
    if reason := why_unusable("mlx-cpu"):
        pytest.skip(reason)
    if request.param == "mlx-cpu":
        yield "mlx-cpu"
        return
    from mlx_backend.guard import guarded_metal

    compiles, fuses = request.param != "guarded-metal", request.param != "traced-metal"
    with guarded_metal(compiles=compiles, fuses=fuses):
        yield "metal"
