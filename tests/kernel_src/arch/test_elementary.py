import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests.kernel_src.harness import run

INCLUDES = ["arch/elementary.h"]


def test_extremes_pass_nan_on(any_target):
    values = np.array([-np.inf, -2, 0.5, np.inf, np.nan], np.float32)
    a, b = values.repeat(5), np.tile(values, 5)
    out = np.zeros((2, 25), np.float32)
    body = "p.out[t] = max_or_nan(p.a[t], p.b[t]); p.out[25 + t] = min_or_nan(p.a[t], p.b[t]);"
    run(any_target, body, threads=25, includes=INCLUDES, a=a, b=b, out=out)
    assert_array_equal(out, [np.maximum(a, b), np.minimum(a, b)])


def test_exp_log_and_tanh_keep_their_stated_error(any_target):
    data = (np.random.default_rng(0).uniform(-1, 1, 4096) ** 5 * 80).astype(np.float32)
    out = np.zeros((3, 4096), np.float32)
    body = """
      const int i = block_x() * kThreads + t;
      p.out[i] = fast_exp(p.x[i]);
      p.out[4096 + i] = approx_log(kd::abs(p.x[i]));
      p.out[8192 + i] = fast_tanh(p.x[i]);"""
    run(any_target, body, grid=32, includes=INCLUDES, x=data, out=out)
    x = data.astype(np.float64)
    assert (abs(out[0] / np.exp(x) - 1) <= 2**-22 + abs(x) * 2**-23).all()
    assert_allclose(out[1], np.log(abs(x)), rtol=2**-22 + 2**-23, atol=2**-22)
    assert_allclose(out[2], np.tanh(x), rtol=2**-18)


def test_integer_division_is_numpys(any_target):
    values = np.array([-(2**31), -9, -8, -1, 0, 1, 3, 4, 9, 2**31 - 1], np.int32)
    a, b = values.repeat(10), np.tile(values, 10)
    out = np.zeros((2, 100), np.int32)
    body = "p.out[t] = floor_divide(p.a[t], p.b[t]); p.out[100 + t] = floor_modulo(p.a[t], p.b[t]);"
    run(any_target, body, threads=100, includes=INCLUDES, a=a, b=b, out=out)
    with np.errstate(divide="ignore", over="ignore"):
        assert_array_equal(out, [a // b, a % b])
