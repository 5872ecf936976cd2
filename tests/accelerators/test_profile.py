"""A profile waits for each kernel of a GPU back end, and changes no result."""

import pytest
from accelerators.plain_capture import noise, same_bits
from profiles import by_name, calls, slices_of

import tensorproof as tp


def test_replays_inside_a_profile_go_on_from_those_outside(device):
    def run(profiled):
        cache = tp.Variable(tp.zeros((1, 2, 8, 16), device=device))

        @tp.capture
        @tp.layer("attention")
        def step(q, at):
            cache.write(q, at, axis=2)
            mixed = tp.attention(q, cache, cache, key_length=(at + 1)[None])
            return tp.log_softmax(mixed)

        def steps(*positions):
            q = [noise((1, 2, 1, 16), device, at) for at in positions]
            return [
                step(q, tp.asarray(at, device=device)) for q, at in zip(q, positions, strict=True)
            ]

        results = steps(0, 1)
        with tp.profile() as p:
            results += steps(2, 3) if profiled else ()
        return p, results + steps(*(4,) if profiled else (2, 3, 4))

    (p, got), (_, wanted) = run(True), run(False)

    assert [same_bits(a, b) for a, b in zip(got, wanted, strict=True)] == [True] * 5
    expected = dict.fromkeys(["attention write", "attention attention", "attention log_softmax"], 2)
    assert calls(p, ["layer", "op"]).items() >= expected.items()
    assert by_name(p)["attention"].bytes == 2 * (256 + 8) + (3 + 4) * 256
    assert slices_of(p.chrome_trace())


def test_a_first_call_is_one_op_and_a_bad_index_is_still_refused(device):
    x, bad = noise((3, 21), device), tp.asarray([3], device=device)
    with tp.profile() as p:
        got = tp.log_softmax(x)
        with pytest.raises(IndexError, match=r"^index_select"):
            tp.index_select(x, bad)

    assert calls(p) == {"log_softmax": 1}
    assert same_bits(got, tp.log_softmax(x))
