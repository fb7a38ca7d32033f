import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests.kernel_src.harness import run

COUNT = 4096


def evaluate(target, expressions, x, y):
    """Each expression of `x` and `y`, for all of their values."""
    x, y = (np.resize(np.asarray(values, np.float32), COUNT) for values in (x, y))
    out = np.zeros((len(expressions), COUNT), np.float32)
    lines = [f"p.out[{row * COUNT} + i] = {text};" for row, text in enumerate(expressions)]
    body = "const int i = block_x() * kThreads + t; const float x = p.x[i], y = p.y[i];\n" + "\n".join(lines)
    run(target, body, grid=COUNT // 128, x=x, y=y, out=out)
    return out, x.astype(np.float64), y.astype(np.float64)


FAST = ["fast_exp2(x)", "fast_log2(y)", "fast_rcp(y)", "fast_rsqrt(y)"]


def test_fast_functions_keep_their_stated_error(any_target):
    powers = np.random.default_rng(0).uniform(-1, 1, COUNT) ** 3 * 120
    (exp2, log2, rcp, rsqrt), x, y = evaluate(any_target, FAST, powers, 2**powers)
    assert_allclose(exp2, 2**x, rtol=2**-22)
    assert_allclose(log2, np.log2(y), rtol=2**-22, atol=2**-22)
    assert_allclose(rcp, 1 / y, rtol=2**-22)
    assert_allclose(rsqrt, y**-0.5, rtol=2**-22)


def test_fast_functions_at_their_ends(any_target):
    inf, nan = np.inf, np.nan
    out, *_ = evaluate(any_target, FAST, [-inf, 0, inf, nan], [0, 1, inf, nan])
    assert_array_equal(
        out[:, :4], [[0, 1, inf, nan], [-inf, 0, inf, nan], [inf, 1, 0, nan], [inf, 1, 0, nan]]
    )


def test_exact_functions(any_target):
    rng = np.random.default_rng(0)
    x = [0.5, 1.5, -2.5, np.nan, 3, *rng.standard_normal(COUNT) * 9]
    y = [1, 2, 3, 4, np.nan, *rng.standard_normal(COUNT)]
    expressions = {
        "kd::min(x, y)": np.fmin,
        "kd::max(x, y)": np.fmax,
        "kd::abs(x)": lambda x, y: abs(x),
        "kd::rint(x)": lambda x, y: np.rint(x),
        "kd::sqrt(kd::abs(x))": lambda x, y: np.sqrt(abs(x)),
        "kd::clamp(i, 9, 99)": lambda x, y: np.arange(COUNT).clip(9, 99),
        "-infinity()": lambda x, y: np.full_like(x, -np.inf),
        # The error of a rounded product, which only a fused operation can give.
        "kd::fma(x, y, -kd::fma(x, y, 0.f))": lambda x, y: x * y - (x * y).astype(np.float32),
    }
    out, x, y = evaluate(any_target, list(expressions), x, y)
    for got, (text, function) in zip(out, expressions.items(), strict=True):
        assert_array_equal(got, function(x, y).astype(np.float32), err_msg=text)


def test_divisor_is_exact(any_target):
    rng = np.random.default_rng(0)
    for divisor in (1, 2, 3, 7, 16, 641, 65535, 2**30, 2**30 + 1, 2**31 - 1):
        multiples = rng.integers(0, 2**31, 42) // divisor * divisor
        data = np.concatenate([[0, 2**31 - 1], multiples - 1, multiples, multiples + 1])
        data = data.clip(0, 2**31 - 1).astype(np.int32)
        expected = data // divisor
        run(any_target, "p.data[t] = p.by.divide(p.data[t]);", data=data, by=("Divisor", divisor))
        assert_array_equal(data, expected)
