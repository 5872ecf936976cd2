"""Pieces of a text through a cache give the logits of the whole text."""

import pytest
from captures import counted
from modules import Tiny, assert_close, some_ids

import tensorproof as tp
from tensorproof import nn


class RunningSum(nn.Module):
    def new_cache(self, size):
        return nn.LayerCache(total=tp.zeros((size.batch, 1, 16), size.dtype))

    def forward(self, x, cache=None):
        sums = x.cumsum(1)
        if cache is not None:
            state = cache[self]
            sums = sums + state.total
            state.total += x.sum(1, keepdims=True)
        return x + 0.1 * sums


def recurrent():
    model = Tiny()
    model.layers.append(RunningSum())
    return model


def feed(model, cache, ids):
    with cache.step(ids.shape[1]) as step:
        return model(ids, step)


@pytest.mark.parametrize("make", [Tiny, recurrent])
def test_pieces_give_the_logits_of_the_whole_and_single_tokens_are_replayed(make, device):
    model, ids = make(), some_ids(2, 9)
    cache = nn.Cache(model, 12, batch=2)
    step, runs = counted(lambda piece: feed(model, cache, piece))

    logits = [step(piece.contiguous()) for piece in tp.split(ids, [3, 5, 6, 7, 8], 1)]

    assert_close(tp.concat(logits, 1), model(ids), 5e-6)
    assert (cache.length, len(runs)) == (9, 3)


@pytest.mark.parametrize("make", [Tiny, recurrent])
def test_a_snapshot_can_be_restored_many_times_with_no_new_recording(make, device):
    model, start = make(), some_ids(1, 4)
    cache = nn.Cache(model, 8)
    step, runs = counted(feed)
    step(model, cache, start)
    snapshot = cache.snapshot()

    for seed in (1, 2, 3):
        rest = some_ids(1, 4, seed=seed)
        assert_close(step(model, cache, rest), model(tp.concat([start, rest], 1))[:, 4:], 5e-6)
        cache.restore(snapshot)
    cache.rewind(0)

    assert_close(step(model, cache, rest), model(rest), 5e-6)
    assert len(runs) == 1


def test_rewinding_forgets_the_later_tokens_and_snapshots():
    model, ids = Tiny(), some_ids(1, 6)
    cache = nn.Cache(model, 8)
    feed(model, cache, tp.concat([ids[:, :2], some_ids(1, 5, seed=1)], 1))
    late = cache.snapshot()

    cache.rewind(2)

    assert_close(feed(model, cache, ids[:, 2:]), model(ids)[:, 2:], 5e-6)
    with pytest.raises(ValueError, match="has gone back before it"):
        cache.restore(late)
    with pytest.raises(ValueError, match="holds 6 tokens, and not 7"):
        cache.rewind(7)


def test_a_larger_cache_takes_over_the_state_and_the_snapshots():
    model, ids = recurrent(), some_ids(1, 7)
    small, large = nn.Cache(model, 4), nn.Cache(model, 8)
    feed(model, small, ids[:, :2])
    snapshot = small.snapshot()
    feed(model, small, ids[:, 2:4])

    large.take_over(small)

    assert_close(feed(model, large, ids[:, 4:]), model(ids)[:, 4:], 5e-6)
    large.restore(snapshot)
    assert_close(feed(model, large, ids[:, 2:]), model(ids)[:, 2:], 5e-6)
    for other in (large, nn.Cache(recurrent(), 4), nn.Cache(model, 4, batch=2)):
        with pytest.raises(ValueError, match="only in that this one is larger"):
            small.take_over(other)


def test_a_state_from_a_smaller_cache_leaves_nothing_of_later_tokens():
    state = nn.LayerCache(seen=tp.zeros(4))
    state.seen = tp.ones(4)

    state.restore({"seen": tp.full(2, 2.0)})

    assert state.seen.tolist() == [2, 2, 0, 0]


def test_padded_rows_give_the_logits_of_their_own_texts(device):
    model, ids = Tiny(), some_ids(2, 7)
    cache = nn.Cache(model, 7, batch=2, padding=[0, 3])

    logits = tp.concat([feed(model, cache, piece) for piece in tp.split(ids, [5], 1)], 1)

    assert_close([logits[:1], logits[1:, 3:]], [model(ids[:1]), model(ids[1:, 3:])], 5e-6)


def test_positions_follow_the_cache():
    model = Tiny()
    cache = nn.Cache(model, 8)
    feed(model, cache, some_ids(1, 3))

    with cache.step(2) as step:
        assert nn.positions(some_ids(1, 2), step).tolist() == [3, 4]
    assert nn.positions(some_ids(1, 2)).tolist() == [0, 1]


def test_misuse_is_refused():
    model, ids = recurrent(), some_ids(1, 3)
    cache = nn.Cache(model, 4)

    with pytest.raises(TypeError, match=r"with cache\.step"):
        model(ids, cache)
    with pytest.raises(ValueError, match=r"step\(1\) was given to a call on 3"), cache.step(1) as s:
        model(ids, s)
    with pytest.raises(ValueError, match="for a batch of 1, and got 2"):
        feed(model, cache, some_ids(2, 1))
    feed(model, cache, ids)
    with pytest.raises(IndexError, match="holds 3 tokens, and 3 more are past its capacity of 4"):
        feed(model, cache, ids)
    with pytest.raises(ValueError, match="cannot be undone; restore a snapshot"):
        cache.rewind(1)
    with pytest.raises(ValueError, match="layers that skip it"):
        nn.Cache(model, 4, batch=2, padding=[0, 1])
    with pytest.raises(AttributeError, match="no state 'count'"), cache.step(1) as step:
        step[model.layers[1]].count = 1
    model.layers.append(model.layers[0])
    with pytest.raises(RuntimeError, match="asked for its cache twice"):
        feed(model, nn.Cache(model, 4), ids)
