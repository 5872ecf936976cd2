"""The tests of `capture` that take a device, through a CUDA graph and Metal's replay."""

import pytest
from accelerators.plain_capture import plain

TESTS = [
    plain.test_replays_give_the_bits_of_plain_calls,
    plain.test_variables_carry_state_from_replay_to_replay,
    plain.test_a_returned_view_of_a_variable_expires_with_the_next_write,
    plain.test_a_bad_index_in_a_replay_names_its_op_and_leaves_the_function_usable,
    plain.test_one_tensor_passed_twice_is_not_taken_for_one_argument,
    plain.test_empty_tensors_replay,
    plain.test_gradients_work_inside_and_around_a_captured_function,
]


@pytest.mark.parametrize("test", TESTS, ids=lambda test: test.__name__)
def test_as_on_other_devices(test, device):
    test(device)


@pytest.mark.parametrize(
    "seed", [n if n < 3 else pytest.param(n, marks=pytest.mark.slow) for n in range(40)]
)
def test_random_programs(seed, device):
    plain.test_random_programs_replay_exactly(device, seed)
