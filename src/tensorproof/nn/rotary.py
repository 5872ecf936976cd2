"""Rotary position embedding (RoPE)."""

from collections.abc import Sequence
from functools import lru_cache, partial

from tensorproof import kernels as tp
from tensorproof.kernels.convert import HostArray
from tensorproof.kernels.dtypes import accumulator
from tensorproof.kernels.watching import unwatched
from tensorproof.nn import arguments
from tensorproof.nn.cache import CacheSize, CacheStep, LayerCache, step_for
from tensorproof.nn.module import Module

Angles = tuple[tp.Tensor, tp.Tensor]  # their cosines and sines


def geometric_frequencies(dim: int, base: float) -> tuple[float, ...]:
    return tuple(base ** (-i / dim) for i in range(0, dim, 2))


def _angles(
    frequencies: tuple[float, ...], magnitude: float, length: int, dtype: tp.DType, device: str
) -> Angles:
    """[length, pairs], by way of float64: in float32, an angle at 100,000 would be 0.004 off."""
    positions = tp.arange(length, dtype=tp.float64, device=device)
    radians = positions[:, None] * tp.asarray(frequencies, tp.float64, device)
    cos, sin = (tp.cast(turn(radians) * magnitude, accumulator(dtype)) for turn in (tp.cos, tp.sin))
    return cos, sin


@lru_cache(maxsize=4)
def _angles_on_host(
    frequencies: tuple[float, ...], magnitude: float, length: int, dtype: tp.DType, device: str
) -> list[HostArray]:
    """Apart from any capture, since a step with float64 ops is not compiled on Metal."""
    angles = partial(_angles, frequencies, magnitude, length, dtype, device)
    return unwatched(lambda: [table.numpy() for table in angles()])


class _Tables(LayerCache):
    can_rewind = skips_padding = is_shared = True
    angles: Angles
    long_start = 0  # the row at which a long text's angles begin, if the cache can hold one


class RotaryEmbedding(Module):
    """Turns the first `dim` features of each head, pair `i` by `base ** (-2i / dim)` a token.

    Feature `i` pairs with `i + dim / 2`, or with its neighbour if `interleaved`. `frequencies`
    replaces those angles, and `magnitude` multiplies the turned features, as RoPE scalings need.
    `long` is a length, and the frequencies for all the tokens of a longer text, as in LongRoPE.
    """

    def __init__(
        self,
        dim: int,
        base: float = 10_000.0,
        *,
        interleaved: bool = False,
        frequencies: Sequence[float] | None = None,
        magnitude: float = 1.0,
        long: tuple[int, Sequence[float]] | None = None,
    ) -> None:
        user = "RotaryEmbedding"
        arguments.size(user, "dim", dim)
        self._base = arguments.number(user, "base", base)
        if dim % 2 or not base or (frequencies is not None and 2 * len(frequencies) != dim):
            raise ValueError(
                f"{user}: needs an even `dim`, a `base` above 0, and a frequency a pair"
            )
        self.frequencies = tuple(
            geometric_frequencies(dim, base) if frequencies is None else map(float, frequencies)
        )
        self.interleaved, self.magnitude = interleaved, magnitude
        self.long = long and (arguments.size(user, "long", long[0]), tuple(map(float, long[1])))
        if self.long and 2 * len(self.long[1]) != dim:
            raise ValueError(f"{user}: `long` needs a length, and a frequency a pair")

    @property
    def dim(self) -> int:
        return 2 * len(self.frequencies)

    @property
    def base(self) -> float:
        return self._base

    @base.setter
    def base(self, base: float) -> None:
        if self.frequencies != geometric_frequencies(self.dim, self._base):
            raise ValueError("RotaryEmbedding: its frequencies are scaled, so set `frequencies`")
        self._base, self.frequencies = base, RotaryEmbedding(self.dim, base).frequencies

    def new_cache(self, size: CacheSize) -> LayerCache:
        tables, rest = _Tables(), (self.magnitude, size.capacity, size.dtype, size.device)
        cos, sin = _angles(self.frequencies, *rest)
        if self.long:
            tables.switch = self.long[0]
        if self.long and self.long[0] < size.capacity:
            tables.long_start, (long_cos, long_sin) = size.capacity, _angles(self.long[1], *rest)
            cos, sin = tp.concat([cos, long_cos]), tp.concat([sin, long_sin])
        tables.angles = cos, sin
        return tables

    def forward(
        self, x: tp.Tensor, cache: CacheStep | None = None, *, last_only: bool = False
    ) -> tp.Tensor:
        """`x` is [batch, heads, time, features]. With `last_only` it is the step's last token."""
        step = cache if last_only and cache else step_for(cache, x.shape[-2], x.device)
        tables = step[self]
        key = (self.frequencies, self.magnitude, self.long, x.dtype)
        cos, sin = step.shared(key, partial(self._of_step, step, tables, x.dtype))
        if last_only:
            cos, sin = cos[..., -1:, :], sin[..., -1:, :]
        return tp.rope(x, cos, sin, interleaved=self.interleaved)

    def _of_step(self, step: CacheStep, tables: _Tables | None, dtype: tp.DType) -> Angles:
        if tables is None:
            return self._of_whole_text(step, dtype)
        rows = step.positions
        if tables.switch and tables.long_start:
            rows = tp.where(step._text_length() > tables.switch, rows + tables.long_start, rows)
        by_head = rows if rows.ndim == 1 else rows[:, None]
        cos, sin = (tp.index_select(table, by_head) for table in tables.angles)
        return cos, sin

    def _of_whole_text(self, step: CacheStep, dtype: tp.DType) -> Angles:
        def angles(frequencies: tuple[float, ...]) -> Angles:
            device = step.positions.device
            cos, sin = _angles_on_host(frequencies, self.magnitude, step.time, dtype, device)
            return tp.asarray(cos, device=device), tp.asarray(sin, device=device)

        if self.long is None or step.time <= self.long[0]:
            return angles(self.frequencies)
        if step._lengths is None:
            return angles(self.long[1])
        is_long = (step._lengths > self.long[0])[:, None, None, None]
        pairs = zip(angles(self.long[1]), angles(self.frequencies), strict=True)
        cos, sin = (tp.where(is_long, long, short) for long, short in pairs)
        return cos, sin

    def extra_repr(self) -> str:
        is_scaled = self.frequencies != geometric_frequencies(self.dim, self.base)
        text = f"{self.dim}, base={self.base:g}" + ", interleaved=True" * self.interleaved
        return text + ", scaled" * (is_scaled or self.magnitude != 1 or self.long is not None)
