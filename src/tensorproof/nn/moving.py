"""What `Module.to` does to each tensor."""

from collections.abc import Callable, Mapping

from tensorproof import kernels as tp
from tensorproof.kernels.devices import resolve_device
from tensorproof.kernels.dtypes import DTypeLike, as_dtype
from tensorproof.kernels.parameter import Parameter
from tensorproof.kernels.quantized_matrix import Quantized
from tensorproof.kernels.regrouping import for_its_device
from tensorproof.nn.state import converted


def destination(
    device: DTypeLike | None, dtype: DTypeLike | None
) -> tuple[str | None, tp.DType | None]:
    """The arguments of `to`, of which a lone one may be either."""
    if dtype is None and _is_dtype(device):
        device, dtype = None, device
    if device is not None and not isinstance(device, str):
        raise TypeError(
            f"to: takes a device's name such as 'cuda', or a dtype such as tp.bfloat16, and got "
            f"{device!r}"
        )
    floats = None if dtype is None else as_dtype(dtype)
    if floats and not floats.is_float:
        raise TypeError(f"to: a module takes a float dtype, not {floats}; see nn.quantize")
    return None if device is None else resolve_device(device), floats


def _is_dtype(value: object) -> bool:
    try:
        return bool(as_dtype(value))
    except TypeError:
        return False


def _target(x: tp.Tensor, device: str | None, dtype: tp.DType | None) -> tuple[str, tp.DType]:
    return device or x.device, dtype if dtype and x.dtype.is_float else x.dtype


def require_fit(name: str, x: tp.Tensor, dtype: tp.DType | None) -> None:
    """Raise if a float of `x` would become infinite."""
    if dtype and x.dtype.is_float:
        converted(x, dtype, name)


def moved_plain(x: tp.Tensor, device: str | None, dtype: tp.DType | None) -> tp.Tensor:
    """A tensor or a variable that is no parameter: itself, or a new one."""
    place, wanted = _target(x, device, dtype)
    if (place, wanted) == (x.device, x.dtype):
        return x
    tensor = tp.cast(x.to(place), wanted)
    return tp.Variable(tensor) if isinstance(x, tp.Variable) else tensor


def move_parameters(
    parameters: Mapping[str, Parameter], device: str | None, dtype: tp.DType | None
) -> None:
    """All are converted before any changes, so that a failure leaves the module whole."""
    for move in [_planned(name, p, *_target(p, device, dtype)) for name, p in parameters.items()]:
        move()


def _planned(name: str, parameter: Parameter, device: str, dtype: tp.DType) -> Callable[[], None]:
    if (device, dtype) == (parameter.device, parameter.dtype):
        return lambda: None
    if parameter._is_empty:
        return lambda: parameter._drop(dtype, device)
    stored = parameter._stored()
    if isinstance(stored, Quantized):
        codes = for_its_device(stored.map(lambda tensor: tensor.to(device)))
        return lambda: parameter._hold(codes, dtype=dtype)
    tensor = converted(stored.to(device), dtype, name)
    return lambda: parameter._hold(tensor)
