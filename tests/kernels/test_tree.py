from collections import OrderedDict, namedtuple

import pytest

import tensorproof as tp

Pair = namedtuple("Pair", "left right")
TREE = {"layers": [{"w": 1}, {"w": 2}], "pair": Pair(3, None), "more": (4,)}


def test_map_keeps_the_form_and_pairs_leaves_by_their_keys():
    doubled = tp.tree.map(lambda a, b: a + b, TREE, OrderedDict(reversed(TREE.items())))

    assert doubled == {"layers": [{"w": 2}, {"w": 4}], "pair": Pair(6, None), "more": (8,)}
    assert type(doubled["pair"]) is Pair
    assert tp.tree.leaves(doubled) == [2, 4, 6, 8]


def test_flattening_names_each_leaf_and_can_be_undone():
    flat = tp.tree.flatten(TREE)

    assert flat == {"layers.0.w": 1, "layers.1.w": 2, "pair.left": 3, "more.0": 4}
    assert tp.tree.unflatten(flat) == TREE | {"pair": {"left": 3}, "more": [4]}
    assert tp.tree.unflatten({"0": 1, "2": 3}) == {"0": 1, "2": 3}
    assert tp.tree.unflatten(tp.tree.flatten(5)) == 5


def test_mistakes_are_named():
    endless = []
    endless.append(endless)

    with pytest.raises(ValueError, match=r"differ at \['a'\]: only one has 1"):
        tp.tree.map(max, {"a": [1]}, {"a": [1, 2]})
    with pytest.raises(ValueError, match=r"two leaves have the path 'a\.b'"):
        tp.tree.flatten({"a.b": 1, "a": {"b": 2}})
    with pytest.raises(ValueError, match="both a leaf and a container"):
        tp.tree.unflatten({"a": 1, "a.b": 2})
    with pytest.raises(ValueError, match="holds itself"):
        tp.tree.leaves(endless)


def test_map_drops_no_leaf_that_stands_opposite_a_none():
    with pytest.raises(ValueError, match="differ at the top: only the first has None"):
        tp.tree.map(max, None, {"w": 1})
    with pytest.raises(ValueError, match=r"differ at \['w'\]: only the first has None"):
        tp.tree.map(max, {"w": None}, {"w": 1})
