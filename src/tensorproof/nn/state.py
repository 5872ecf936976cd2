"""State dicts: a module's tensors by name, in the layout that its checkpoints have."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorproof import kernels as tp
from tensorproof.kernels.convert import TensorLike
from tensorproof.kernels.ops.block_formats import FORMATS
from tensorproof.kernels.ops.quantized import GROUPS
from tensorproof.kernels.parameter import Parameter, as_matrix, owned
from tensorproof.kernels.quantized_matrix import Quantized, Weight, tensors_of
from tensorproof.kernels.spec import Shape

NAMES_SHOWN = 10


class Slot(NamedTuple):
    parameter: Parameter
    transposed: bool  # in a state dict

    @property
    def stored_shape(self) -> Shape:
        return self.parameter.shape[::-1] if self.transposed else self.parameter.shape


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def packed_name(name: str, part: str) -> str:
    """A quantized NAME.weight is NAME.codes, NAME.scales and perhaps NAME.biases.

    Stored blocks have their format's name in the place of `codes`, as in NAME.q4_k.
    """
    return name.removesuffix("weight") + part if name.endswith("weight") else f"{name}.{part}"


def converted(rows: tp.Tensor, dtype: tp.DType, name: str) -> tp.Tensor:
    """Part of the weight `name` as `dtype`, unless that would make a number infinite, or wrap."""
    narrow = tp.cast(rows, dtype)
    if dtype is rows.dtype:
        return narrow
    if dtype.is_float:
        may_overflow = dtype.itemsize <= rows.dtype.itemsize
        is_lost = may_overflow and bool(tp.any(tp.isfinite(rows) & ~tp.isfinite(narrow)))
    else:
        is_lost = rows.tolist() != narrow.tolist()
    if is_lost:
        peak = tp.max(tp.abs(rows)).item()
        raise ValueError(f"{name} holds {peak:g}, which {dtype} cannot; choose a wider dtype")
    return narrow


def refuse_faults(subject: str, faults: Mapping[str, Sequence[str]]) -> None:
    """Raise one line that lists the tensors with each kind of fault, if there are any."""
    found = [
        f"{len(names)} {kind} ({', '.join(names[:NAMES_SHOWN])}"
        + (", ...)" if len(names) > NAMES_SHOWN else ")")
        for kind, names in faults.items()
        if names
    ]
    if found:
        raise ValueError(f"{subject}: {'; '.join(found)}")


def state_of(slots: Mapping[str, Slot]) -> dict[str, tp.Tensor]:
    snapshots = {p: p._snapshot() for p in dict.fromkeys(s.parameter for s in slots.values())}
    state: dict[str, tp.Tensor] = {}
    for name, (parameter, transposed) in slots.items():
        if isinstance(weight := snapshots[parameter], Quantized):
            state |= {packed_name(name, part): x for part, x in weight.tensors.items()}
        else:
            state[name] = weight.T if transposed else weight
    return state


def fill(parameter: Parameter, weight: Weight) -> None:
    """New contents of the same shape. One that is being trained is written where it is."""
    if parameter._is_writable and isinstance(weight, tp.Tensor):
        parameter.assign(weight)
    else:
        parameter._hold(owned(weight), dtype=parameter.dtype)


def require_state_dict(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict: needs a dict of tensors, got {type(state).__name__}")


def load_slots(
    owner: str, slots: Mapping[str, Slot], state: Mapping[str, TensorLike], strict: bool
) -> IncompatibleKeys:
    require_state_dict(state)
    unused, found = dict(state), dict[Parameter, tuple[str, Weight]]()
    misshapen, apart = [], []
    for name, slot in slots.items():
        parameter = slot.parameter
        if name in unused:
            tensor = _as_tensor(name, unused.pop(name), parameter.device)
            if tensor.shape != slot.stored_shape:
                misshapen.append(
                    f"{name} is {list(tensor.shape)} and not {list(slot.stored_shape)}"
                )
            weight: Weight | None = _in_dtype(
                name, tensor.T if slot.transposed else tensor, parameter
            )
        elif packed_name(name, "codes") in unused and parameter.ndim >= 2:
            if (weight := _packed(name, unused, parameter)) is None:
                misshapen.append(f"the codes and scales of {name}")
        elif (format := _format_of(name, unused)) and parameter.ndim >= 2:
            if (weight := _blocks(name, format, unused, parameter)) is None:
                misshapen.append(f"the {format} blocks of {name}")
        else:
            continue
        first, earlier = found.setdefault(parameter, (name, weight))  # type: ignore[arg-type]
        if not misshapen and weight is not None and not _are_equal(earlier, weight):
            apart.append(f"{first} and {name}")
    missing = [name for name, slot in slots.items() if slot.parameter not in found]
    faults = {"missing": missing, "unexpected": list(map(str, unused))} if strict else {}
    faults |= {"misshapen": misshapen, "tied in the module, and different here": apart}
    refuse_faults(f"the state dict does not fit {owner}", faults)
    # Copies first, since one may be the present value of another parameter.
    weights = {parameter: owned(weight) for parameter, (_, weight) in found.items()}
    for parameter, contents in weights.items():
        fill(parameter, contents)
    return IncompatibleKeys(missing, list(unused))


def _as_tensor(name: str, value: TensorLike, device: str) -> tp.Tensor:
    if isinstance(value, tp.Tensor | tp.Variable):
        return value.to(device)
    try:
        return tp.asarray(value, device=device)
    except (TypeError, ValueError, BufferError) as error:
        raise TypeError(f"load_state_dict: {name} is no tensor ({error})") from error


def _in_dtype(name: str, tensor: tp.Tensor, parameter: Parameter) -> tp.Tensor:
    if tensor.dtype.is_float != parameter.dtype.is_float:
        raise TypeError(f"load_state_dict: {name} is {tensor.dtype}, and not {parameter.dtype}")
    return converted(tensor, parameter.dtype, name)


def _packed(name: str, unused: dict[str, TensorLike], parameter: Parameter) -> Quantized | None:
    """None if the tensors are not those of a matrix of the parameter's shape."""
    codes, scales, biases = (
        _as_tensor(key, unused.pop(key), parameter.device) if key in unused else None
        for key in (packed_name(name, part) for part in ("codes", "scales", "biases"))
    )
    if codes is None or scales is None or codes.dtype is not tp.uint32 or not scales.dtype.is_float:
        return None
    rows, width = as_matrix(parameter.shape)
    has_groups = any(width % n == 0 and scales.shape == (rows, width // n) for n in GROUPS)
    bits = next((n for n in (4, 8) if codes.shape == (rows, width * n // 32)), None)
    are_alike = biases is None or (biases.shape, biases.dtype) == (scales.shape, scales.dtype)
    return Quantized(codes, scales, biases, bits) if bits and has_groups and are_alike else None


def _format_of(name: str, state: Mapping[str, TensorLike]) -> str | None:
    return next((format for format in FORMATS if packed_name(name, format) in state), None)


def _blocks(
    name: str, format: str, unused: dict[str, TensorLike], parameter: Parameter
) -> Quantized | None:
    """None if the tensors are not those of a matrix of the parameter's shape."""
    keys = [key for part in (format, "scales") if (key := packed_name(name, part)) in unused]
    tensors = [_as_tensor(key, unused.pop(key), parameter.device) for key in keys]
    try:
        weight = Quantized.of_blocks(format, *tensors)
    except (TypeError, ValueError):
        return None
    return weight if weight.shape == as_matrix(parameter.shape) else None


def _are_equal(first: Weight, second: Weight) -> bool:
    ours, theirs = tensors_of(first), tensors_of(second)
    return first is second or (
        [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]
        and all(
            tp.all((a == b) | (tp.isnan(a) & tp.isnan(b)))
            for a, b in zip(ours, theirs, strict=True)
        )
    )
