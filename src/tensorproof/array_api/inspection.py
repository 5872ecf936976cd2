"""What the namespace can do, and on which devices."""

from tensorproof.array_api.data_types import Kind, isdtype
from tensorproof.kernels.devices import resolve_device, working_devices
from tensorproof.kernels.dtypes import ALL, DType, bfloat16, float16, float32, int64
from tensorproof.kernels.spec import MAX_RANK


class Info:
    """Every device has every dtype, so a `device` is only checked."""

    def capabilities(self) -> dict[str, bool | int]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        return resolve_device(None)

    def devices(self) -> tuple[str, ...]:
        """Those that work here. Finding them out loads each back end."""
        return tuple(dict.fromkeys([*working_devices(), self.default_device()]))

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        resolve_device(device)
        return {"real floating": float32, "integral": int64, "indexing": int64}

    def dtypes(self, *, device: str | None = None, kind: Kind | None = None) -> dict[str, DType]:
        """Only those that the standard names, which the 16-bit floats are not."""
        resolve_device(device)
        named = (dtype for dtype in ALL if dtype not in (float16, bfloat16))
        return {dtype.name: dtype for dtype in named if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> Info:
    return Info()
