"""Rotary position embedding."""

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import Forward, Pullbacks, gradient_of
from tensorproof.kernels.declare import composite
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops.casting import cast, widen
from tensorproof.kernels.ops.layout import concat, reshape
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor


def _rope_rule(x: Spec, cos: Spec, sin: Spec, interleaved: bool) -> Result:
    rules.require_dtype(x, dtypes.FLOATS)
    rules.require_dtype(cos, dtypes.FLOATS, "cos")
    rules.require_same_dtype(cos, sin)
    rules.require_shape(sin, cos.shape, "sin")
    if x.ndim == 0 or cos.ndim == 0 or 2 * cos.shape[-1] > x.shape[-1]:
        raise ValueError(f"each angle turns two features, so {cos} does not fit {x}")
    rules.require_broadcasts_to(cos, x.shape[:-1] + cos.shape[-1:], "cos")
    return result(x.like(), interleaved=rules.as_flag(interleaved, "interleaved"))


@composite(_rope_rule)
def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Turn pairs of features by the angles whose cosines and sines are given.

    With `n` angles a row, feature `i` pairs with `i + n`, or `2i` with `2i + 1` if `interleaved`,
    and features from `2n` on pass through. The angles come as tables because a float32 product of
    position and frequency is too coarse for long contexts.
    """
    pairs = cos.shape[-1]
    wide = widen(x)
    cos, sin = cast(cos, wide.dtype), cast(sin, wide.dtype)
    if interleaved:
        a, b = wide[..., 0 : 2 * pairs : 2], wide[..., 1 : 2 * pairs : 2]
    else:
        a, b = wide[..., :pairs], wide[..., pairs : 2 * pairs]
    turned = [a * cos - b * sin, a * sin + b * cos]
    if interleaved:
        woven = concat([half[..., None] for half in turned], -1)
        turned = [reshape(woven, (*x.shape[:-1], 2 * pairs))]
    return cast(concat([*turned, wide[..., 2 * pairs :]], -1), x.dtype)


@gradient_of("rope")
def _rope_gradient(
    forward: Forward, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Pullbacks | None:
    if forward.needs("cos", "sin"):
        return None
    return {"x": lambda g: rope(g, cos, -sin, interleaved=interleaved)}
