"""From a count for each entry to the entries' positions, each as often as its count says."""

from tensorproof import kernels as tp
from tensorproof.array_api.algorithms.search import bisect
from tensorproof.kernels import Tensor, dtypes, rules
from tensorproof.kernels.interchange import require_readable
from tensorproof.kernels.rules import Axes

_NEGATIVE, _TOO_MANY = -1, -2


def _read_size(user: str, size: Tensor) -> int:
    try:
        require_readable(size, user)
    except RuntimeError:
        raise RuntimeError(
            f"{user}: the shape of the result depends on the values, which tp.capture and "
            "tp.explain cannot read; call it outside, or keep the shape and choose with tp.where"
        ) from None
    return int(size)


def _positions(ends: Tensor, total: int) -> Tensor:
    """`ends` is the running sum of the counts. Place `j` goes to the first that exceeds `j`."""
    if total * ends.size.bit_length() < ends.size:
        return bisect(ends, tp.arange(total, device=ends.device), tp.less_equal)
    none = tp.zeros(total + 1, tp.int64, ends.device)
    return tp.cumsum(tp.index_add(none, ends, tp.ones_like(ends))[:total])


def true_positions(user: str, mask: Tensor) -> Tensor:
    """The int64 positions at which a bool vector is true. `user` is the name for errors."""
    ends = tp.cumsum(mask)
    return _positions(ends, _read_size(user, ends[-1])) if mask.size else ends


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """For each axis, the int64 indices of the elements that are not zero, in row-major order."""
    with rules.errors_of("nonzero"):
        spec = rules.spec_of(x)
        if not spec.ndim:
            raise ValueError(f"needs at least one axis, got {spec}")
    rest = true_positions("nonzero", tp.cast(x, dtypes.bool_).flatten())
    indices = []
    for length in spec.shape[:0:-1]:
        outer = rest // length
        indices.append(rest - outer * length)
        rest = outer
    return rest, *reversed(indices)


def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The int64 number of elements that are not zero. NaN is one."""
    with rules.errors_of("count_nonzero"):
        axes = rules.as_axes(axis, rules.spec_of(x))
        keepdims = rules.as_flag(keepdims, "keepdims")
    return tp.sum(tp.cast(x, dtypes.bool_), axes, keepdims)


def repeat(x: Tensor, repeats: Tensor, /, *, axis: int | None = None) -> Tensor:
    """`tp.repeat` for counts in a tensor: one for all the entries, or one for each."""
    with rules.errors_of("repeat"):
        spec, given = rules.spec_of(x), rules.spec_of(repeats, "repeats")
        rules.require_same_device(spec, given)
        rules.require_dtype(given, dtypes.INTEGERS)
        x, axis = (x.flatten(), 0) if axis is None else (x, rules.as_axis(axis, spec))
        rules.require_broadcasts_to(given, (x.shape[axis],), "repeats")
    if not given.size:
        return tp.repeat(x, 0, axis)
    counts = tp.cast(repeats, tp.int64).flatten()
    ends = tp.cumsum(counts)
    # One read brings the size or the fault. A sum that wraps is negative when it first does.
    size = tp.where(tp.minimum(tp.min(ends), tp.min(counts)) < 0, _TOO_MANY, ends[-1])
    total = _read_size("repeat", tp.where(tp.min(repeats) < 0, _NEGATIVE, size))
    if total == _NEGATIVE:
        raise ValueError("repeat: `repeats` cannot be negative")
    if total == _TOO_MANY:
        raise ValueError("repeat: `repeats` must add up to less than 2^63")
    if given.size == 1:
        return tp.repeat(x, total, axis)
    with rules.errors_of("repeat"):
        return tp.index_select(x, _positions(ends, total), axis)
