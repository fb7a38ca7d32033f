import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dispatcher.plugin import Kernel, get_architecture
from tests.kernel_src.harness import FILE, probe_source, run
from tests.support import compiler_or_skip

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


# NVRTC has global functions of these names, and the other compilers have none.
UNQUALIFIED = {
    "min(x, y)": np.fmin,
    "max(x, y)": np.fmax,
    "abs(x)": lambda x, y: abs(x),
    "rint(x)": lambda x, y: np.rint(x),
    "sqrt(abs(x))": lambda x, y: np.sqrt(abs(x)),
    "fma(x, 2.f, y)": lambda x, y: 2 * x + y,
    "fma(x, 2, y)": lambda x, y: 2 * x + y,
    "min(i, 9) + max(u32(i), 9u) + min(i64(i), i64(0)) + max<i64>(-i, 0)": lambda x, y: np.arange(COUNT) + 9,
    "abs(-16777217 - i) % 2 + abs(i64(0))": lambda x, y: (np.arange(COUNT) + 1) % 2,
    "min(x, 0) + max(0.5, y) + min(i64(i), 0)": lambda x, y: np.fmin(x, 0) + np.fmax(y, 0.5),
    "sqrt(9) + rint(2)": lambda x, y: np.full_like(x, 5),
    "max(min(rint(abs(-0x1p30 - 1.25)), 1e30), 0.) - fma(sqrt(0x1p60), 1., 0.)": lambda x, y: np.ones_like(x),
}


def test_standard_names_need_no_prefix(any_target):
    out, x, y = evaluate(any_target, list(UNQUALIFIED), [0.5, 1.5, -2.5, np.nan, 3], [1, 2, 3, 4, np.nan])
    for got, (text, function) in zip(out, UNQUALIFIED.items(), strict=True):
        assert_array_equal(got, function(x, y).astype(np.float32), err_msg=text)


@pytest.mark.parametrize("name", ["sm_90", pytest.param("gfx942", marks=pytest.mark.hiprtc), "gfx950"])
def test_standard_names_compile_with_each_vendors_compiler(name):
    lines = [f"p.out[{row}] = {text};" for row, text in enumerate(UNQUALIFIED)]
    body = "const int i = t; const float x = p.out[-1], y = p.out[-2];\n" + "\n".join(lines)
    kernel = Kernel(FILE, "probe", 64, {"out": "float*"}, headers={FILE: probe_source(body)})
    arch = get_architecture(name)
    assert compiler_or_skip(arch).compile(kernel.source(arch))
