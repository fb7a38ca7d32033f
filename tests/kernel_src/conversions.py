"""Exhaustive checks of the 16-bit conversions, for each way in which they are implemented."""

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal

from tests.kernel_src.harness import run

HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def assert_same_bits(got, expected):
    """NaN's payload aside."""
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(expected)
        assert_array_equal(np.isnan(got), is_nan)
    bits = f"u{got.itemsize}"
    assert_array_equal(got.view(bits)[~is_nan], expected.view(bits)[~is_nan])


def check_widening(target, dtype):
    data, out = every_value(dtype), np.zeros((2, 2**16), np.float32)
    body = """
      const int i = block_x() * kThreads + t;
      p.out[i] = to_float(p.data[i]);
      const Vec<float, 2> pair = unpack2<T>(load<u32>(p.data + i / 2 * 2));
      p.out[65536 + i] = i % 2 ? pair[1] : pair[0];"""
    run(target, body, grid=512, constants={"T": dtype}, data=data, out=out)
    with np.errstate(invalid="ignore"):
        assert_same_bits(out, np.stack([data, data]).astype(np.float32))


def check_narrowing(target, dtype):
    """Every value, every tie between two of them, and the floats on both sides of each tie."""
    with np.errstate(invalid="ignore", over="ignore"):
        exact = every_value(dtype).astype(np.float64)
        beyond = np.where(np.isinf(exact), np.sign(exact) * 2.0 ** ml_dtypes.finfo(dtype).maxexp, exact)
        ties = ((beyond + np.roll(beyond, -1)) / 2).astype(np.float32)
        sides = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
        data = np.concatenate([exact.astype(np.float32), ties, *sides])
        expected = data.astype(dtype)
    single, paired = np.zeros_like(expected), np.zeros_like(expected)
    body = """
      const int i = block_x() * kThreads + t;
      p.single[i] = from_float<T>(p.data[i]);
      if (i % 2 == 0) store(p.paired + i, pack2<T>(p.data[i], p.data[i + 1]));"""
    run(target, body, grid=len(data) // 128, constants={"T": dtype}, data=data, single=single, paired=paired)
    assert_same_bits(single, expected)
    assert_same_bits(paired, expected)
