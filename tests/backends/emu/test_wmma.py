"""RDNA's matrix instruction adds as the cards do.

The results were measured by AMD, on a Radeon Pro W7900 and a Radeon AI Pro R9700, for its rocjitsu emulator.
"""

import numpy as np
import pytest

from dispatcher import setup_dispatcher
from tests.kernel_src.conversions import HALVES
from tests.kernel_src.harness import run

F16, BF16 = sorted(HALVES, key=lambda dtype: dtype != np.float16)
BODY = """
  WmmaOperand a, b;
  for (int i = 0; i < sizeof a / 4; ++i) {
    const int k = KD_RDNA == 3 ? 2 * i : i / 2 * 8 + t / 16 * 4 + i % 2 * 2;
    a[i] = load<u32>(p.a + t % 16 * 16 + k), b[i] = load<u32>(p.b + t % 16 * 16 + k);
  }
  const auto at = [&](int e) { return p.d + (KD_RDNA == 3 ? 2 * e + t / 16 : t / 16 * 8 + e) * 16 + t % 16; };
  Vec<float, 8> d;
  for (int e = 0; e < 8; ++e) d[e] = *at(e);
  wmma<T>(d, a, b);
  for (int e = 0; e < 8; ++e) *at(e) = d[e];"""


def wmma(arch, dtype, a, b, c):
    """c + a b^T."""
    d, a, b = np.array(c, np.float32), np.ascontiguousarray(a, dtype), np.ascontiguousarray(b, dtype)
    run(f"emu:{arch}", BODY, threads=32, constants={"T": dtype}, includes=["arch/matrix.h"], a=a, b=b, d=d)
    return d


def dot(arch, dtype, a, b, c):
    """The bits of c + a b. Before them come zeros of c's sign, which leave it as it is."""
    left, right = np.full((16, 16), np.copysign(0.0, c), dtype), np.zeros((16, 16), dtype)
    left[:, -len(a) :], right[:, -len(b) :] = a, b
    return wmma(arch, dtype, left, right, np.full((16, 16), c)).view(np.uint32)[5, 11]


@pytest.mark.parametrize(
    ("dtype", "a", "b", "c", "on_rdna3", "on_rdna4"),
    [
        (F16, (3, 8), (8, 4), -1, 0x425C0001, 0x425C0000),
        (BF16, (-8, 8), (8, 8), 1, 0x3F7FFFC0, 0x3F800000),
        (F16, (1, 1), (1, 1), -2, 0x34000000, 0),
        pytest.param(F16, (-1, 1), (0, 1), 0, 0x3F7FFFFF, 0x3F800000, id="a negative zero"),
        pytest.param(F16, (2**-24, 0), (-(2**-24), 1), 0, 0xA7880000, 0xA7800000, id="subnormal f16"),
        pytest.param(BF16, (2**-133, 0), (2**20, 1), 0, 0, 0x07000000, id="subnormal bf16"),
        pytest.param(BF16, (2**-126, 2**-126), (0.5, 0.5), 0, 0x00800000, 0x00800000, id="tiny products"),
        (F16, (-np.inf, -0.0), (1, 2**-14), 2**-126, 0xFF800000, 0xFF800000),
    ],
)
def test_sums_of_two_products(dtype, a, b, c, on_rdna3, on_rdna4):
    assert (dot("gfx1100", dtype, a, b, c), dot("gfx1201", dtype, a, b, c)) == (on_rdna3, on_rdna4)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_product_of_small_integers_is_not_exact_on_rdna3(dtype):
    place = np.arange(256).reshape(16, 16)
    a, b, c = place * 7 % 17 - 8, place * 11 % 17 - 8, place * 13 % 129 - 64
    d = wmma("gfx1100", dtype, a, b.T, c).view(np.uint32)
    assert d[0, :4].tolist() == [0xBFFFFFC0, 0xC277FFFE, 0xC1A00002, 0xC2C20000]
    assert d[15, -4:].tolist() == [0xC1F7FFFE, 0x42740003, 0x41880000, 0x42B80000]
    assert np.array_equal(wmma("gfx1201", dtype, a, b.T, c), a @ b + c)


def test_rdna4_takes_the_lower_half_wave_first():
    a, b = (
        np.frombuffer(bytes.fromhex(text), ">f2")
        for text in (
            "c6e1 b1ea d31d 2d4f 4a45 d1f1 3362 c244 4a75 443e 5623 4ec3 57c7 b82e cf34 3660",
            "d36c c886 2f3d 30a3 d070 b2cb 4759 cf27 4ed4 3c97 ae37 b63f 35f0 3a25 b0d8 405a",
        )
    )
    # In the order of k, as in wave64, the last bit is 0.
    assert dot("gfx1201", F16, a, b, np.uint32(0xBF6BA3B9).view(np.float32)) == 0x43DFC44B


@pytest.mark.parametrize(
    ("arch", "length", "keys", "values", "scale", "conclusive"),
    [
        ("gfx1100", 200, 1, 1e-35, 0.5, True),
        ("gfx1100", 16, 3e-20, 1, 3e36, False),
        ("gfx90a", 16, 3e-20, 1, 3e36, False),
    ],
)
def test_attention_is_not_blamed_for_sums_that_are_flushed(arch, length, keys, values, scale, conclusive):
    """Where all the scores are made of such sums, no output can be judged."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, length, 64))
    inputs = [each.astype(BF16) for each in (q * keys, k * keys, (np.sign(v) + v) * values)]
    fmha = setup_dispatcher({"op": "fmha", "data_type": "bf16", "hdim_q": 64}, f"emu:{arch}")
    check = fmha.verify(fmha(*inputs, scale=scale), *inputs, scale=scale)
    assert (check.failures, check.passed) == (0, conclusive)
