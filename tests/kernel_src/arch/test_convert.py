import numpy as np
import pytest

from tests.kernel_src.conversions import HALVES, check_narrowing, check_widening
from tests.kernel_src.harness import run


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_16_bit_value_widens_exactly(any_target, dtype):
    check_widening(any_target, dtype)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_narrowing_rounds_to_nearest_even(any_target, dtype):
    check_narrowing(any_target, dtype)


def test_the_cheap_rounding_keeps_nvidias_nan():
    """There all arithmetic gives this NaN, and rounding it as a number would carry into the sign."""
    data, out = np.array([0x7FFFFFFF], np.uint32).view(np.float32), np.zeros(2, HALVES[1])
    run("emu:sm_75", "store(p.out, pack2<bf16, false>(*p.data, *p.data));", threads=1, data=data, out=out)
    assert np.isnan(out.astype(np.float32)).all()
