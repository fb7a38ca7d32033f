"""The matrix instructions, against AMD's tables of which lane holds which element."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dispatcher import LaunchError
from tests.amd_layouts import amd_layouts
from tests.backends.hip.toolchains import FIVE
from tests.kernel_src.arch.test_instructions import in_lanes, multiply, probes
from tests.kernel_src.conversions import HALVES
from tests.kernel_src.harness import arch_of, assert_whole_numbers, run


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", FIVE)
def test_every_element_is_where_amd_says(isa, name, dtype):
    target = isa(name)
    for layout in amd_layouts(arch_of(target)).values():
        a, b, c = probes(layout)
        registers = map(in_lanes, (a.astype(dtype), b.astype(dtype), c.astype(np.float32)), layout)
        assert_whole_numbers(target, multiply(target, *registers), in_lanes(a @ b + c, layout[2]))


@pytest.mark.parametrize("name", ["gfx1100", "gfx1201"])
def test_rdna_rounds_as_the_emulator_does(isa, name):
    rng = np.random.default_rng(0)
    a, b = np.tile(rng.standard_normal((2, 4, 16, 16)), (1, 1, 2, 1)).astype(np.float16)
    if name == "gfx1201":
        a, b = rng.standard_normal((2, 4, 32, 8)).astype(np.float16)
    c = rng.standard_normal((4, 32, 8), np.float32)
    assert_array_equal(multiply(isa(name), a, b, c.copy()), multiply(f"emu:{name}", a, b, c.copy()))


@pytest.mark.parametrize(("name", "flushes"), [("gfx90a", True), ("gfx942", False)])
def test_only_gfx90a_flushes_subnormals(isa, name, flushes):
    tiny, ones = (np.full((1, 64, 4), value, np.float16) for value in (2.0**-15, 1))
    assert_array_equal(
        multiply(isa(name), tiny, ones, np.zeros((1, 64, 4), np.float32)), 0 if flushes else 2.0**-11
    )


def test_rdna3_wants_an_operand_in_both_halves_of_the_wave(isa):
    a, b = np.ones((2, 1, 32, 16), np.float16)
    a[0, 16 + 4, 9] = 2
    spoiled = np.isnan(multiply(isa("gfx1100"), a, b, np.zeros((1, 32, 8), np.float32))[0])
    assert np.argwhere(spoiled).tolist() == [[lane, 2] for lane in range(16)]  # Row 4.


def test_wmma_with_an_inactive_lane_is_a_fault(isa):
    body = """
      auto d = load<Vec<float, 8>>(p.d + t * 8);
      if (t != 5) wmma<f16>(d, {{1, 2, 3, 4}}, {{1, 2, 3, 4}});
      store(p.d + t * 8, d);"""
    with pytest.raises(LaunchError, match=r"wave 0, lane 5, `v_wmma_f32_16x16x16_f16 .*inactive"):
        run(isa("gfx1201"), body, threads=32, includes=["arch/matrix.h"], d=np.zeros(256, np.float32))
