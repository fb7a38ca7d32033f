import pytest

from tests.kernel_src.conversions import HALVES, check_narrowing, check_widening


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_16_bit_value_widens_exactly(any_target, dtype):
    check_widening(any_target, dtype)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_narrowing_rounds_to_nearest_even(any_target, dtype):
    check_narrowing(any_target, dtype)
