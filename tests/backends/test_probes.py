"""A probe reports the work that it did, so that no ceiling is a guess."""

import pytest

from tensorproof.backends.cpu import _native, probes


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_every_way_of_reading_reads_all_of_its_part(instruction_set):
    probe = probes._read_probe(instruction_set, 1 << 21, parts=2, passes=3)
    assert {probe() for _ in range(2 * len(probes._WAYS_TO_READ))} == {3 << 20}


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_narrow_operands_count_more_products_a_lane(instruction_set):
    found = probes.ceiling_probes(instruction_set)
    in_pairs = instruction_set == "avx512" and _native.has_fast_bfloat16_pairs()
    assert ("bfloat16_flops" in found) == in_pairs
    for name, products in (("bfloat16_flops", 2), ("int8_ops", 4)):
        if name in found:
            assert found[name]() == products * found["float32_flops"]() > 0
