"""Other values for the inputs: the kinds on which wrong kernels show themselves."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tensorproof.conformance.verification.bounds.noise import significant_bits
from tensorproof.conformance.verification.verify.case import Case, generator, normal

# From standard normal values, and the root mean square of the example's.
Recipe = Callable[[Tensor, float], Tensor]

# So many inputs get cases of their own. Any others change with the last of them.
_MOST_SINGLED_OUT = 4
# On a shorter axis, every element counts for more than a rounding.
_LONG = 12
_STATISTICS = ("running_mean", "running_var")


class Planned(NamedTuple):
    name: str
    # From the most telling to the mildest. The first that the reference can take is the case.
    attempts: Sequence[Callable[[], Case]]


def _signs(z: Tensor, scale: float) -> Tensor:
    return z * scale


def _positive(z: Tensor, scale: float) -> Tensor:
    return z.abs() * scale


def _negative(z: Tensor, scale: float) -> Tensor:
    return -(z.abs() + 0.25) * scale


def _slight(z: Tensor, scale: float) -> Tensor:
    """Of one sign, and small enough to keep a softmax flat."""
    return (z.abs() + 1) * (scale / 16)


def _of_size(size: float) -> Recipe:
    return lambda z, scale: z * size


def _offset(by: float) -> Recipe:
    return lambda z, scale: (z + by) * min(scale, 1)


def _row_scales(z: Tensor, scale: float) -> Tensor:
    """Each row at a magnitude of its own, from 2^-11 to 2^4."""
    if z.dim() < 2 or not z.numel():
        return z * scale
    rows = torch.arange(z.numel() // z.shape[-1], device=z.device).view(*z.shape[:-1], 1)
    return z * scale * 2.0 ** (4 - rows * 7 % 16).double()


def _outliers(factor: float) -> Recipe:
    return lambda z, scale: torch.where(z.abs() > 2.6, z * factor, z) * scale


def _edge(axis: int, factor: float) -> Recipe:
    """The end of an axis is large, so that a long sum cannot lose it unnoticed."""

    def recipe(z: Tensor, scale: float) -> Tensor:
        values = z * scale
        values.select(axis, -1).mul_(factor)
        return values

    return recipe


def _zero_rows(z: Tensor, scale: float) -> Tensor:
    values = z * scale
    if z.dim() > 1:
        values[..., 1::3, :] = 0
    return values


def cancelling(z: Tensor, scale: float, axes: Sequence[int] = (-2, -1)) -> Tensor:
    """Positive in the first half of an axis and negative in the second.

    Partial sums grow far past their total, and keep what a 16-bit accumulator lost on the way.
    """
    values = (1 + z / 4) * scale
    for axis in {axis % z.dim() for axis in axes} if z.dim() else ():
        values.narrow(axis, z.shape[axis] // 2, z.shape[axis] - z.shape[axis] // 2).neg_()
    return values


def _absorbed(bits: int) -> Recipe:
    """A large head, and then terms that are too small to change a 16-bit sum which holds it.

    The rows take turns at what suits a sum of squares, of exponentials and of the values.
    """
    shifts, heads = (bits / 2 + 0.3, bits + 0.5, bits / 2 - 0.5, bits - 1), (32, 128, 1, 1024)

    def recipe(z: Tensor, scale: float) -> Tensor:
        rows = z.reshape(-1, z.shape[-1])
        turn = torch.arange(len(rows), device=z.device)[:, None]
        head = torch.tensor(heads, device=z.device)[turn // 4 % 4].clamp_(max=z.shape[-1] // 4)
        tail = 2.0 ** -z.new_tensor(shifts)[turn % 4]
        is_head = torch.arange(z.shape[-1], device=z.device) < head
        return (torch.where(is_head, 1, tail) * (1 + rows / 32) * (0.72 * bits)).view(z.shape)

    return recipe


class Values:
    """Makes cases from the example. Integers, masks and `fixed` inputs stay as they are."""

    def __init__(
        self, example: Case, fixed: Collection[str], seed: int, accepts: Callable[[Case], bool]
    ) -> None:
        self._example, self._seed = example, seed
        floats = [name for name, t in example.tensors.items() if t.is_floating_point()]
        changing = [name for name in floats or example.tensors if name not in fixed]
        candidates = [name for name in changing if _takes_any_values(example.tensors[name])]
        self._scales = {name: _root_mean_square(example.tensors[name]) for name in candidates}
        self._positive: set[str] = set()
        self._rolled: list[str] = []
        self.varied = candidates
        if not accepts(self.case("probe", {})):
            self.varied = [name for name in candidates if self._find_domain(name, accepts)]
        # Such as probabilities. Only their order changes, and only if nothing else can.
        self._rolled = [] if self.varied else changing

    @property
    def can_change(self) -> bool:
        return any(self._example.tensors[name].numel() > 1 for name in self.varied + self._rolled)

    def case(
        self,
        name: str,
        recipes: Mapping[str, Recipe],
        others: Recipe = _signs,
        like: Case | None = None,
    ) -> Case:
        """`like` gives the shapes, and the inputs that are not varied."""
        like = like or self._example
        tensors = dict(like.tensors)
        for item in self.varied:
            tensors[item] = self._drawn(name, item, recipes.get(item, others), tensors[item])
        for item in self._rolled:
            tensors[item] = tensors[item].roll(1, 0) if tensors[item].dim() else tensors[item]
        return replace(like, name=name, tensors=tensors)

    def signs(self, name: str = "values/signs", like: Case | None = None) -> Planned:
        return Planned(name, [lambda: self.case(name, {}, like=like)])

    def plans(
        self, like: Case, narrow: torch.dtype | None, has_gradients: bool, has_ranks: bool
    ) -> Iterator[Planned]:
        """`like` may have fewer rows than the example."""

        def plan(kind: str, *attempts: tuple[Mapping[str, Recipe], Recipe]) -> Planned:
            name = f"values/{kind}"
            return Planned(name, [lambda a=a: self.case(name, a[0], a[1], like) for a in attempts])

        groups = self._groups()
        if not groups:
            return
        first = groups[0]
        yield plan("negative", (dict.fromkeys(first, _negative), _signs))
        yield plan("positive", ({}, _positive), ({}, _slight))
        yield plan("outliers", ({}, _outliers(16)), (dict.fromkeys(first, _outliers(4)), _signs))
        for axis, length in enumerate(like.tensors[first[0]].shape):
            if length >= _LONG:
                factors = (max(length / 2, 32), 8)
                yield plan(f"edge/{axis}", *(({first[0]: _edge(axis, f)}, _signs) for f in factors))
        yield plan("small", ({}, _of_size(1e-3)), (dict.fromkeys(first, _of_size(1e-2)), _signs))
        yield plan("rows", (dict.fromkeys(first, _row_scales), _signs))
        if not has_ranks:  # So many would tie that no samples could cover the choices.
            yield plan("zeros", ({}, _zero_rows))
        for group in groups:
            # exp overflows float32 at 89, and a square overflows float16 at 256.
            sizes = (128, 32, 8)
            yield plan(
                f"large/{group[0]}", *((dict.fromkeys(group, _of_size(s)), _signs) for s in sizes)
            )
        for group in groups:
            # As far from zero as leaves the values half of their bits.
            far = 2.0 ** (min(significant_bits(self._example.tensors[group[0]].dtype), 24) // 2)
            attempts = [(dict.fromkeys(group, _offset(by)), _signs) for by in (far, far / 16)]
            yield plan(f"offset/{group[0]}", *attempts)
        below = [(dict.fromkeys(first, _offset(by)), _signs) for by in (-128, -16)]
        yield plan("far-below-zero", *below)
        if narrow is not None:
            for group in groups:
                yield plan(f"cancelling/{group[0]}", (dict.fromkeys(group, cancelling), _slight))
            if like.tensors[first[0]].shape[-1] >= _LONG:
                yield plan("absorbed", ({first[0]: _absorbed(significant_bits(narrow))}, _slight))
            if has_gradients:
                name = "values/cancelling/grad_output"  # A parameter's gradient sums all the rows.
                yield Planned(name, [lambda: self.case(name, {}, _positive)])

    def at_size(self, name: str, resized: Case, is_negative: bool) -> Case:
        """Negative values show a tile that is padded with zeros."""
        recipes = dict.fromkeys(self.varied[:1], _negative) if is_negative else {}
        return self.case(name, recipes, like=resized)

    def _groups(self) -> list[list[str]]:
        names = [name for name in self.varied if self._example.tensors[name].numel() > 1]
        alone, rest = names[: _MOST_SINGLED_OUT - 1], names[_MOST_SINGLED_OUT - 1 :]
        return [[name] for name in alone] + ([rest] if rest else [])

    def _find_domain(self, name: str, accepts: Callable[[Case], bool]) -> bool:
        """Whether the reference takes other values there: any, or failing that positive ones."""
        example = self._example.tensors[name]
        for recipe in (_signs, _positive):
            tensors = {**self._example.tensors, name: self._drawn("probe", name, recipe, example)}
            if accepts(replace(self._example, tensors=tensors)):
                return True
            self._positive.add(name)
        return False

    def _drawn(self, case: str, name: str, recipe: Recipe, like: Tensor) -> Tensor:
        example = self._example.tensors[name].double()
        z = normal(like.shape, generator(self._seed, case, name))
        if example.numel() == 1 == like.numel():  # A scale or an epsilon keeps its sign and size.
            return (like.double() * 2 ** z.clamp(-1, 1)).to(like.dtype)
        values = recipe(z, self._scales[name])
        values = _with_structure_of(example, values.abs() if name in self._positive else values)
        limit = torch.finfo(like.dtype).max
        return torch.where(like.double().isfinite(), values.clamp(-limit, limit), like.double()).to(
            like.dtype
        )


def other_state(state: Mapping[str, Tensor], seed: int) -> dict[str, Tensor]:
    """A norm starts with weights of 1 and biases of 0, which hide a kernel that ignores them."""
    changed = {}
    for name, tensor in state.items():
        is_learnt = isinstance(tensor, torch.nn.Parameter) or name.endswith(_STATISTICS)
        if is_learnt and tensor.is_floating_point():
            values = tensor.detach().to("cpu", torch.float64)
            source = generator(seed, "state", name)
            values = values * 2 ** normal(values.shape, source).clamp(-1, 1)
            values = values if values.any() else normal(values.shape, source) / 2
            changed[name] = values.to(tensor.dtype)
    return changed


def _root_mean_square(values: Tensor) -> float:
    values = values.double().nan_to_num(0, 0, 0)
    size = float(values.square().mean().sqrt())
    return size if size > 0 else 1.0


def _takes_any_values(example: Tensor) -> bool:
    """Not probabilities or their logarithms, which a kernel may take to add up to 1."""
    if not example.is_floating_point():
        return False
    if not example.dim() or example.shape[-1] < 2 or not example.numel():
        return True
    values = example.double()
    return not any(
        bool((terms >= 0).all() and ((terms.sum(-1) - 1).abs() < 0.02).all())
        for terms in (values, values.exp())
    )


def _with_structure_of(example: Tensor, values: Tensor) -> Tensor:
    """A triangular or symmetric example is one on purpose."""
    if example.dim() < 2 or min(example.shape[-2:]) < 3 or example.amin() == example.amax():
        return values
    is_upper, is_lower = (torch.equal(example, part) for part in (example.triu(), example.tril()))
    values = values.triu() if is_upper else values
    values = values.tril() if is_lower else values
    is_symmetric = torch.equal(example, example.mT) and values.shape[-1] == values.shape[-2]
    return values.triu() + values.triu(1).mT if is_symmetric else values
