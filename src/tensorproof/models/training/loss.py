"""The cross entropy of a GPT's head, a few rows at a time: logits are far wider than the stream."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce

from tensorproof import kernels as tp
from tensorproof.models.config import Config
from tensorproof.models.gpt import GPT

# 128 MiB of float32. That is 131 rows of the widest vocabularies, which keep a product efficient.
MOST_LOGITS = 2**25

Tensors = dict[str, tp.Tensor]


def _fits_at_once(config: Config, targets: tp.Tensor) -> bool:
    return targets.size * config.vocab_size <= MOST_LOGITS


def _chunks(
    config: Config, hidden: tp.Tensor, targets: tp.Tensor
) -> Iterator[tuple[tp.Tensor, tp.Tensor]]:
    """Runs of rows of about one size, each with its targets."""
    rows = targets.size
    count = -(-rows // max(1, MOST_LOGITS // config.vocab_size))
    size = -(-rows // count)
    hidden, targets = tp.reshape(hidden, (rows, config.width)), tp.reshape(targets, (rows,))
    for start in range(0, rows, size):
        yield hidden[start : start + size], targets[start : start + size]


def _after(earlier: Iterable[tp.Tensor], x: tp.Tensor) -> tp.Tensor:
    """`x`, but made to wait for others. A lazy device would work on twenty chunks at once."""
    for tensor in earlier:
        x = tp.where(tp.reshape(tensor, (tensor.size,))[0] > 0, x, x)
    return x


def _loss(gpt: GPT, hidden: tp.Tensor, targets: tp.Tensor, ignored: int) -> tp.Tensor:
    logits = gpt.logits(hidden)
    with tp.layer("loss"):
        return tp.cross_entropy(logits, targets, ignored, reduction="sum")


def summed_loss(gpt: GPT, hidden: tp.Tensor, targets: tp.Tensor, ignored: int) -> tp.Tensor:
    """From the residual stream. Its gradient would keep every logit: see `weighted_loss`."""
    if _fits_at_once(gpt.config, targets):
        return _loss(gpt, hidden, targets, ignored)
    losses: list[tp.Tensor] = []
    for rows, wanted in _chunks(gpt.config, hidden, targets):
        losses.append(_loss(gpt, _after(losses[-1:], rows), wanted, ignored))
    return reduce(tp.add, losses)


def weighted_loss(
    config: Config,
    model: Callable[[Tensors], GPT],
    trained: Tensors,
    ids: tp.Tensor,
    targets: tp.Tensor,
    ignored: int,
    weight: tp.Tensor,
) -> tuple[tp.Tensor, tp.Tensor]:
    """A number whose gradient is that of `weight` times the summed loss, and that loss.

    `model` makes a GPT of the parameters `trained`, or one that has a head of some of them.

    Each chunk's gradient is taken at once, so that its logits can go. The first result is then the
    inner product of those gradients with the stream and with the head's parameters.
    """
    gpt = model(trained)
    hidden = gpt.hidden(ids)
    if _fits_at_once(config, targets):
        loss = _loss(gpt, hidden, targets, ignored)
        return loss * weight, loss

    layers = ("final_norm.", "head.", *(["tokens."] if config.tied_head else []))
    head = {name: tp.stop_gradient(w) for name, w in trained.items() if name.startswith(layers)}
    embedding = {name: w for name, w in trained.items() if name == "tokens.weight"}

    def of_chunk(inputs: tuple[tp.Tensor, Tensors], wanted: tp.Tensor) -> tuple[tp.Tensor, ...]:
        loss = _loss(model(embedding | inputs[1]), inputs[0], wanted, ignored)
        return loss * weight, loss

    losses: list[tp.Tensor] = []
    of_rows: list[tp.Tensor] = []
    of_head: Tensors = {}
    for rows, wanted in _chunks(config, tp.stop_gradient(hidden), targets):
        rows = _after([*losses[-1:], *of_rows[-1:], *of_head.values()], rows)
        (_, loss), (slope, shares) = tp.value_and_grad(of_chunk, has_aux=True)((rows, head), wanted)
        losses.append(loss)
        of_rows.append(slope)
        of_head = {name: of_head[name] + shares.pop(name) for name in of_head} or shares
    with tp.layer("loss"):
        product = tp.sum(hidden * tp.reshape(tp.concat(of_rows), hidden.shape))
        for name, slope in of_head.items():
            product = product + tp.sum(trained[name] * slope)
        return product, reduce(tp.add, losses)
