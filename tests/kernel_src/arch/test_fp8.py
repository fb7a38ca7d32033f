import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dispatcher.plugin import DATA_TYPES
from tests.kernel_src.conversions import HALVES
from tests.kernel_src.harness import run

FP8 = DATA_TYPES["fp8"]
EVERY = np.arange(256, dtype=np.uint8).view(FP8)
INCLUDES = ["arch/fp8.h"]


def assert_same_values(got, expected):
    got, expected = got.astype(np.float32), expected.astype(np.float32)
    assert_array_equal(got, expected)
    assert_array_equal(np.signbit(got)[got == 0], np.signbit(expected)[got == 0])


def check_conversions(target):
    # Every value in each byte of a word, beside other neighbours each time.
    given = np.stack([np.random.default_rng(byte).permutation(EVERY) for byte in range(4)], axis=1)
    wide = {name: np.zeros(given.shape, dtype) for name, dtype in zip(("a", "b"), HALVES, strict=True)}
    # Every value and every tie, with the floats on either side, and what lies beyond the range.
    values = np.sort(EVERY[:127].astype(np.float32))
    beyond = np.float32([464, 480, 1e30, np.inf, np.nan, 1e-30, 2**-11])
    edges = np.concatenate([values, (values[1:] + values[:-1]) / 2, beyond])
    floats = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf)])
    floats = np.resize(np.concatenate([floats, -floats]), 2048)
    narrow = np.zeros(floats.shape, FP8)
    body = """
    store(p.a + 4 * t, widen4<A>(load<u32>(p.given + 4 * t)));
    store(p.b + 4 * t, widen4<B>(load<u32>(p.given + 4 * t)));
    for (int i = 8 * t; i < 8 * t + 8; i += 2)
      store(p.narrow + i, pack2_fp8(p.floats[i], p.floats[i + 1]));"""
    types = dict(zip("AB", HALVES, strict=True))
    arrays = wide | {"given": given, "floats": floats, "narrow": narrow}
    run(target, body, threads=256, includes=INCLUDES, constants=types, **arrays)
    for got in wide.values():
        assert_same_values(got, given)
    assert_same_values(narrow, floats.clip(-448, 448).astype(FP8))


@pytest.mark.one_in(6)
def test_fp8_widens_exactly_and_narrows_to_nearest_even(any_target):
    check_conversions(any_target)


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_the_same_as_machine_code(arch):
    """gfx942's own fp8 would halve every value, and read -0 as NaN."""
    check_conversions(f"isa:{arch}")
