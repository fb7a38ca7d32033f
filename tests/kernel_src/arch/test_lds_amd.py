"""CDNA4's direct loads and its transposing read, in the source and as machine code."""

import numpy as np
import pytest

from tests.kernel_src.harness import run
from tests.support import gpu_problem, lacking

OPTIONS = {"threads": 64, "shared": 2048, "includes": ["arch/lds_amd.h"]}


@pytest.fixture(params=["emu:gfx950", "isa:gfx950"])
def cdna4(request):
    if problem := gpu_problem(request.param):
        lacking("disassembler", problem)
    return request.param


def test_a_direct_load_fills_lds_in_the_order_of_the_lanes_once_it_is_awaited(cdna4):
    body = """
      amd::load_direct(shared_memory() + 16, 32, p.x, 16 * (63 - t));
      store(p.out + 4 * t, load<Vec<u32, 4>>(shared_memory() + 48 + 16 * t));
      amd::await_direct_loads();
      store(p.out + 256 + 4 * t, load<Vec<u32, 4>>(shared_memory() + 48 + 16 * t));"""
    x, out = np.arange(256, dtype=np.uint32).reshape(64, 4), np.zeros((2, 64, 4), np.uint32)
    run(cdna4, body, **OPTIONS, x=x, out=out)
    assert out[0].min() > x.max() and (out[1] == x[::-1]).all()


def test_sixteen_lanes_read_four_rows_and_each_gets_a_column(cdna4):
    body = """
      store(shared_memory() + 8 * t, load<Vec<u16, 4>>(p.x + 4 * t));
      sync_block();
      store(p.out + 4 * t, amd::read_transposed(shared_memory() + 8 * t));"""
    x, out = np.arange(256, dtype=np.uint16).reshape(4, 4, 16), np.zeros((4, 16, 4), np.uint16)
    run(cdna4, body, **OPTIONS, x=x, out=out)
    np.testing.assert_array_equal(out, x.mT)
