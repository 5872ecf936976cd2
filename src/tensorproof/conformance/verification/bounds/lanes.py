"""One ATen op on every lane of its operands, with the rounding errors that a kernel may make."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorproof.conformance.verification.bounds import kinds, sums
from tensorproof.conformance.verification.bounds.call import Call, Results, listed
from tensorproof.conformance.verification.bounds.noise import (
    SIXTEEN_BIT,
    TF32_BITS,
    Allowance,
    Noise,
    coarsest,
    significant_bits,
)
from tensorproof.conformance.verification.bounds.shadows import (
    NoBound,
    Shadow,
    Shadows,
    flattened,
    is_real_valued,
    stored_count,
    wide_dtype,
)

# A sample of ties rounds to this many fewer bits, so that it crosses what a kernel may cross.
_TIE_BITS = 2
# float64 cannot show its own rounding, so float64 kernels are allowed a few bits more.
_FLOAT64_BITS = 50


@dataclass
class Seen:
    """What a reference was seen to do, which says what can matter to its bounds."""

    narrow_values: bool = False
    wide_products: bool = False
    decisions: bool = False
    ranks: bool = False
    longest_sum: int = 0


@dataclass
class Inputs:
    """What the rules need to know of a reference's inputs."""

    are_float64: bool
    # The shapes of its float32 results. A float32 input of such a shape is state that it updates.
    wide_shapes: Collection[torch.Size] = ()


class Lanes:
    """The rules of rounding, for one run of a reference.

    With `samples`, that many lanes are rounded at random, and every comparison and index comes
    from the exact lane. Without, this samples ties: one lane has larger errors and makes those
    decisions, and the exact lane shows what they alone change.
    """

    def __init__(
        self, allowance: Allowance, noise: Noise, samples: int | None, inputs: Inputs
    ) -> None:
        self.allowance, self.noise, self._inputs = allowance, noise, inputs
        self.samples_ties = samples is None
        self.count = 2 if samples is None else 1 + samples
        self._lost_bits = _TIE_BITS if self.samples_ties else 0
        # How exact ties are broken: 1 for the last element, -1 for the first, 0 at random.
        self.slope = 0
        self.shadows, self.seen = Shadows(), Seen()

    def shadow(self, tensor: Tensor) -> Shadow:
        if (shadow := self.shadows.find(tensor)) is None:
            shadow = self.shadows.of(tensor)
            shadow.is_wide = shadow.narrow is None and tensor.shape in self._inputs.wide_shapes
            if self.samples_ties and tensor.requires_grad:
                # Where equal inputs tie, any share of the gradient between them is right.
                shadow.lanes.append(self.noise.jittered(shadow.lanes[0], self.slope))
        return shadow

    def exact(self, tensor: Tensor) -> Tensor:
        return self.shadow(tensor).view(tensor, 0)

    def unit(self, dtype: torch.dtype) -> float:
        """The largest relative error of one rounding inside a kernel."""
        return 2.0 ** (self._lost_bits - self._working_bits(dtype))

    def decide(self, call: Call, results: Results) -> Results:
        """`results`, with each integer and truth value as the deciding lane has it."""
        self.seen.decisions |= call.name not in kinds.CLASSIFIERS
        self.seen.ranks |= call.name in kinds.ORDERS
        breaks_ties = call.name in kinds.ORDERS and not call.by_name().get("stable")
        rounds_numbers = self.samples_ties and self.noise.random.random() < 0.5

        def operand(value: Any) -> Any:
            if rounds_numbers and isinstance(value, float):
                return torch.tensor(value, device="cpu").to(call.operands[0].dtype).item()
            lane = self._in_lane(value, int(self.samples_ties))
            is_tied = self.samples_ties and breaks_ties and value is call.operands[0]
            return self.noise.jittered(lane, self.slope) if is_tied else lane

        decided = listed(call.run(operand))
        return [
            old if is_real_valued(old) else new for old, new in zip(results, decided, strict=True)
        ]

    def step(self, call: Call, result: Tensor) -> None:
        self.seen.decisions = True
        values = call.run(lambda value: self._in_lane(value, int(self.samples_ties)))
        self._store(call, result, [values])

    def distinct(self, call: Call) -> tuple[Tensor, ...]:
        self.seen.decisions = True
        values, *counts = call.run(lambda value: self._in_lane(value, int(self.samples_ties)))
        result = values.to(call.operands[0].dtype)
        self._store(call, result, [values])
        return result, *counts

    def expose_bits(self, tensor: Tensor) -> None:
        """Make the real storage hold the values that count, before it is read as another dtype."""
        if (shadow := self.shadows.stored_under(tensor)) is None:
            return
        if not shadow.is_exact:
            raise NoBound("the reference uses the bits of floats that it has rounded")
        real = torch.empty(0, dtype=shadow.dtype, device=tensor.device)
        real.set_(tensor.untyped_storage()).copy_(shadow.lanes[0])
        self.shadows.forget(tensor)

    def leave_open(self, result: Tensor) -> Tensor:
        """New memory has no bound until an op writes it, as when code outside torch fills it."""
        if is_real_valued(result):
            zeros = torch.zeros(stored_count(result), dtype=torch.float64, device=result.device)
            lanes = [zeros, *[zeros + torch.nan] * (self.count - 1)]
            narrow = coarsest([result.dtype])
            self.shadows.put(result, Shadow(result.dtype.to_real(), lanes, narrow, is_shared=True))
        return result

    def create(self, call: Call, results: Results) -> None:
        """An op that reads no floats, such as arange, or a quotient of integers."""
        if any(argument.name == "dtype" for argument in call.func._schema.arguments):
            exact = call.run(dtype=wide_dtype(results[0].dtype))
        else:
            exact = call.run(lambda value: value.double() if isinstance(value, Tensor) else value)
        for result, values in zip(results, listed(exact), strict=True):
            lanes = [values]
            if not torch.equal(result.to(values.dtype), values):
                scale = values.abs().amax() if call.name == "linspace" else values.abs()
                lanes = self._perturbed(lanes, scale * self.unit(result.dtype))
                if result.dtype in SIXTEEN_BIT:
                    lanes = self._rounded(lanes, result.dtype)
            self._store(call, result, lanes)

    def select(self, call: Call, results: Results) -> None:
        dtype = next(result.dtype for result in results if is_real_valued(result))
        inexact = self._inexact_numbers(call, dtype)
        self.seen.decisions |= call.name in kinds.KINKS and self._lanes_of(call) > 1
        count = self.count if inexact else self._lanes_of(call)
        lanes = [self._evaluate(call, lane, inexact, dtype) for lane in range(count)]
        for position, result in enumerate(results):
            if is_real_valued(result):
                self._store(call, result, [lane[position] for lane in lanes])

    def elementwise(self, call: Call, results: Results) -> None:
        unit, narrow = self.unit(results[0].dtype), self._rounds_to(call, results[0])
        dtype = narrow or torch.float32
        inexact = self._inexact_numbers(call, narrow) if narrow else set()
        # A kernel may scale or shift an input first, and so round it: exp(x) is exp2(x * log2(e)).
        loose = {
            id(operand): (self.exact(operand).abs() * (unit / 2)).nan_to_num_(0, 0, 0)
            for operand in call.operands
            if self.shadow(operand).is_exact and not self.samples_ties
        }
        lanes = [self._evaluate(call, lane, inexact, dtype, loose) for lane in range(self.count)]
        for position, result in enumerate(results):
            if not is_real_valued(result):
                continue
            values = [lane[position] for lane in lanes]
            is_swamped = call.name in kinds.CORRECTLY_ROUNDED and self._rounds_to(call, result)
            scale = None if is_swamped else self._elementwise_error(call, values[0]) * unit
            self._finish(call, result, values, scale)

    def add_up(self, call: Call, results: Results, rule: sums.Sum) -> None:
        def magnitude(value: Any) -> Any:
            if is_real_valued(value):
                return self.exact(value).abs().to(wide_dtype(value.dtype))
            return abs(value) if isinstance(value, float) else self._in_lane(value, 0)

        narrow = coarsest([self.shadow(operand).narrow for operand in call.operands])
        if rule.is_product:
            self.seen.wide_products |= narrow is None
        lanes = self._products(call, narrow) if rule.is_product else self._each_lane(call)
        magnitudes, terms = listed(call.run(magnitude)), rule.terms(call.args, results)
        for position, result in enumerate(results):
            if not is_real_valued(result):
                continue
            values, total = [lane[position] for lane in lanes], magnitudes[position].abs()
            self.seen.longest_sum = max(self.seen.longest_sum, terms[position])
            scale = sums.deviation(values[0], total, terms[position])
            if rule.interpolates:
                scale += sums.interpolation_deviation(self.exact(call.operands[0]), total)
            scale *= self.unit(result.dtype)
            if rule.interpolates and self.allowance.operands and narrow is not None:
                scale += total * 2.0 ** -(significant_bits(narrow) + 1)  # Its weights are operands.
            if self.allowance.narrow_accumulators and narrow is not None:
                usual = sums.usual_deviation(values[0], total, terms[position])
                scale += usual * 2.0 ** -significant_bits(narrow)
            self._finish(call, result, values, scale)

    def multiply_all(self, call: Call, result: Tensor) -> None:
        values, dim = [lane[0] for lane in self._each_lane(call)], call.by_name().get("dim")
        operand = call.operands[0]
        terms = operand.numel() if dim is None or not operand.dim() else operand.shape[dim]
        scale = values[0].abs() * (math.sqrt(terms) * self.unit(result.dtype))
        self._finish(call, result, values, scale)

    def normwise(self, call: Call, results: Results) -> None:
        """As if each operand and result had an error in proportion to its norm."""
        is_fourier = call.name in kinds.FOURIER

        def error(values: Tensor, dtype: torch.dtype) -> Tensor:
            axes = call.args[1] if is_fourier else range(-min(values.dim(), 2), 0)
            length = max((values.shape[axis] for axis in axes), default=1)
            size = values.abs().nan_to_num(0, 0, 0).square().mean(tuple(axes), keepdim=True).sqrt()
            return size * (
                math.sqrt(math.log2(2 * length) if is_fourier else length) * self.unit(dtype)
            )

        loose = {id(item): error(self.exact(item), item.dtype) for item in call.operands}
        lanes = [self._evaluate(call, lane, loose=loose) for lane in range(self.count)]
        for position, result in enumerate(results):
            if is_real_valued(result):
                values = [lane[position] for lane in lanes]
                self._finish(call, result, values, error(values[0], result.dtype))

    def copy(self, target: Tensor, source: Tensor, is_inside: bool, is_new: bool) -> None:
        """A cast or an assignment. One that the reference spells out may round, or not."""
        origin = self.shadow(source) if is_real_valued(source) else None
        if origin is None:
            lanes = [source.double()]
        else:
            lanes = [origin.view(source, lane) for lane in range(len(origin.lanes))]
        uncast = lanes
        if target.dtype.itemsize == 1 and target.dtype != source.dtype:
            # Rounding to 8 bits is quantization, which the kernel has to do too.
            self.seen.decisions = True
            lanes = uncast = [lanes[-1 if self.samples_ties else 0].to(target.dtype).double()]
        elif not is_inside and self._cast_rounds(target, source, origin, lanes[0]):
            lanes = self._rounded(lanes, target.dtype)
        narrow = coarsest([target.dtype, origin.narrow if origin else None])
        self.seen.narrow_values |= narrow is not None
        if not is_new:
            shadow = self.shadow(target)
            lanes = [lane.clone() for lane in lanes] if shadow is origin else lanes
            shadow.make_writable(len(lanes))
            shadow.narrow = coarsest([shadow.narrow, narrow])
            for lane in range(len(shadow.lanes)):
                shadow.view(target, lane).copy_(lanes[min(lane, len(lanes) - 1)])
            return
        if origin is not None and stored_count(source) == stored_count(target):
            origin.is_shared = True  # `flattened` keeps a lane that has the right layout.

        def flat(values: list[Tensor]) -> list[Tensor]:
            return [flattened(lane.to(target.device), target) for lane in values]

        shadow = Shadow(target.dtype.to_real(), flat(lanes), narrow, is_shared=True)
        shadow.is_wide = origin is not None and origin.is_wide and narrow is None
        shadow.uncast = None if uncast is lanes else flat(uncast)
        self.shadows.put(target, shadow)

    def widen(self, result: Tensor, error: Callable[[int], Tensor]) -> None:
        """Add to each sample of a result the `error` for that lane."""
        shadow = self.shadow(result)
        shadow.make_writable(self.count)
        for lane in range(1, self.count):
            shadow.view(result, lane).add_(error(lane).nan_to_num_(0, 0, 0))

    def _cast_rounds(
        self, target: Tensor, source: Tensor, origin: Shadow | None, exact: Tensor
    ) -> bool:
        if target.is_complex() or source.is_complex():
            return False
        if origin is not None:
            if (
                source.dtype.itemsize == 1
                or torch.promote_types(source.dtype, target.dtype) == target.dtype
            ):
                return False
            if not origin.is_exact:
                return not (self.allowance.results and origin.narrow == target.dtype)
        return not torch.equal(exact.to(target.dtype).double(), exact)

    def _working_bits(self, dtype: torch.dtype) -> int:
        return (
            _FLOAT64_BITS if self._inputs.are_float64 and dtype.to_real() == torch.float64 else 24
        )

    def _lanes_of(self, call: Call) -> int:
        return max((len(self.shadow(operand).lanes) for operand in call.operands), default=1)

    def _in_lane(self, value: Any, lane: int) -> Any:
        if is_real_valued(value):
            return self.shadow(value).view(value, lane)
        if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
            return wide_dtype(value)
        return value

    def _each_lane(self, call: Call) -> list[Results]:
        return [self._evaluate(call, lane) for lane in range(self._lanes_of(call))]

    def _evaluate(
        self,
        call: Call,
        lane: int,
        inexact: frozenset[float] | set[float] = frozenset(),
        dtype: torch.dtype = torch.float32,
        loose: Mapping[int, Tensor] | None = None,
    ) -> Results:
        """On one lane, with the `inexact` numbers rounded and the `loose` operands perturbed."""

        def operand(value: Any) -> Any:
            if lane and isinstance(value, float) and value in inexact:
                bits = min(significant_bits(dtype), _FLOAT64_BITS) - self._lost_bits
                return value * (1 + self.noise.random.uniform(-1, 1) * 2.0**-bits)
            if lane and loose and id(value) in loose:
                return self.noise.perturbed(self._in_lane(value, lane), loose[id(value)])
            return self._in_lane(value, lane)

        return listed(call.run(operand))

    def _inexact_numbers(self, call: Call, dtype: torch.dtype) -> set[float]:
        numbers = (item for item in call.values if isinstance(item, float) and math.isfinite(item))
        grid = 2.0 ** significant_bits(dtype)
        return {number for number in numbers if not (math.frexp(number)[0] * grid).is_integer()}

    def _products(self, call: Call, narrow: torch.dtype | None) -> list[Results]:
        dtype = call.operands[0].dtype
        is_tf32 = narrow is None and self.allowance.tf32 and dtype == torch.float32
        if dtype.is_complex or not (is_tf32 or (narrow is not None and self.allowance.operands)):
            return self._each_lane(call)
        bits = (TF32_BITS if narrow is None else significant_bits(narrow)) - self._lost_bits
        rounded = {id(item) for item in call.operands if is_tf32 or self._is_wider(item, narrow)}
        if not rounded:
            return self._each_lane(call)

        def evaluate(lane: int) -> Results:
            # Tensor cores cut TF32 operands short, so all terms err to one side.
            bias = 1 + self.noise.random.gauss(0, 0.4) * 2.0**-bits

            def operand(value: Any) -> Any:
                values = self._in_lane(value, lane)
                if not lane or id(value) not in rounded:
                    return values
                values = self.noise.rounded(values, bits, narrow == torch.float16)
                return values.mul_(math.sqrt(bias)) if is_tf32 else values

            return listed(call.run(operand))

        return [evaluate(lane) for lane in range(self.count)]

    def _is_wider(self, operand: Tensor, narrow: torch.dtype | None) -> bool:
        """Whether rounding it to `narrow` would be a rounding that it has not had."""
        shadow = self.shadow(operand)
        if shadow.is_exact:
            exact = shadow.view(operand, 0)
            return operand.dtype != narrow and not torch.equal(exact.to(narrow).double(), exact)
        return not (self.allowance.results and shadow.narrow == narrow)

    def _elementwise_error(self, call: Call, exact: Tensor) -> Tensor:
        size = exact.abs()
        if call.name in kinds.CORRECTLY_ROUNDED:
            return size.mul_(0.5)
        if call.name == "pow":  # As exp2(y * log2(x)), whose exponent is rounded.
            return size * (1 + size.log().abs_() / 2)
        if call.name == "gelu":  # 1 + erf(x) cancels.
            return size + self.exact(call.operands[0]).abs()
        is_spelt_out = call.is_inside and call.name in kinds.ABSOLUTE_ERROR_INSIDE
        if call.name in kinds.ABSOLUTE_ERROR or is_spelt_out:
            size += 1
        # The special functions are long polynomials.
        return size if call.name in kinds.FUNCTIONS else size.mul_(4)

    def _read(self, call: Call) -> list[Shadow]:
        return [] if call.name in kinds.FACTORIES else [self.shadow(x) for x in call.operands]

    def _is_wide(self, call: Call, result: Tensor) -> bool:
        return result.dtype not in SIXTEEN_BIT and any(s.is_wide for s in self._read(call))

    def _narrow(self, call: Call, result: Tensor) -> torch.dtype | None:
        if self._is_wide(call, result):
            return None
        return coarsest([result.dtype, *(shadow.narrow for shadow in self._read(call))])

    def _rounds_to(self, call: Call, result: Tensor) -> torch.dtype | None:
        is_rounded = self.allowance.results and not result.is_complex()
        return self._narrow(call, result) if is_rounded else None

    def _finish(
        self, call: Call, result: Tensor, computed: list[Tensor], scale: Tensor | None
    ) -> None:
        is_spare = not self.samples_ties  # Below, a sample of ties needs `computed` again.
        lanes = computed if scale is None else self._perturbed(computed, scale, is_spare)
        if (narrow := self._rounds_to(call, result)) is not None:
            lanes = self._rounded(lanes, narrow, is_spare)
        if self.samples_ties and not result.is_complex() and not self._may_use_reciprocal(call):
            # Arithmetic on whole numbers and the like is exact, and leads to no tie.
            exact = lanes[0]
            is_exact = (computed[-1] == exact) & (exact.to(narrow or result.dtype) == exact)
            lanes = [exact, torch.where(is_exact, exact, lanes[1])]
        self._store(call, result, lanes)

    def _may_use_reciprocal(self, call: Call) -> bool:
        """A product with it may miss an exact quotient. Indices are not computed that way."""
        if call.name != "div" or not is_real_valued(call.args[0]) or call.args[0].is_complex():
            return False
        return bool(self.exact(call.args[0]).frac().any())

    def _samples(self, lanes: list[Tensor]) -> list[Tensor]:
        return lanes[1:] or [lanes[0]] * (self.count - 1)

    def _perturbed(
        self, lanes: list[Tensor], scale: Tensor, is_spare: bool = False
    ) -> list[Tensor]:
        """`is_spare` lets it overwrite the samples, which saves new memory for each."""
        scale, in_place = scale.nan_to_num(0, 0, 0), is_spare and len(lanes) > 1
        return [lanes[0], *(self.noise.perturbed(s, scale, in_place) for s in self._samples(lanes))]

    def _rounded(
        self, lanes: list[Tensor], to: torch.dtype, is_spare: bool = False
    ) -> list[Tensor]:
        bits = min(significant_bits(to), _FLOAT64_BITS) - self._lost_bits
        options = bits, to == torch.float16, is_spare and len(lanes) > 1
        return [lanes[0], *(self.noise.rounded(lane, *options) for lane in self._samples(lanes))]

    def _store(self, call: Call, result: Tensor, lanes: list[Tensor]) -> None:
        narrow = self._narrow(call, result)
        self.seen.narrow_values |= narrow is not None
        flat = [flattened(lane, result) for lane in lanes]
        self.shadows.put(
            result,
            Shadow(result.dtype.to_real(), flat, narrow, is_wide=self._is_wide(call, result)),
        )
