"""Compiled functions give what float32 NumPy gives, to the last bit, so that ties fall alike."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dispatcher import FmhaKernelConfig, ReduceConfig, fn, setup_dispatcher
from dispatcher.plugin import get_architecture
from dispatcher.tracing import trace_element_function
from tests.ops.reduce.helpers import Reduce
from tests.support import compiler_or_skip, gpu_problem, lacking, on_target, to_host
from tests.tracing.random_functions import NUMPY, build, exact_element_function, exact_row_function
from tests.tracing.test_element import COUNT, PARAMETERS, inputs, run_cpp, within

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")

ENDS = np.array([0, 1e-45, -3e-42, 1e-38, 3e38, -2e19, np.inf, -np.inf, np.nan], np.float32)


def tying(rng, shape):
    """Few values, so that many are equal, or are what a product or a quotient rounds to."""
    return (rng.integers(-50, 50, shape) * rng.choice([1, 1, 0.1, 7, 1 / 3], shape)).astype(np.float32)


def elementwise(target, functions, score, *indices):
    traced = [trace_element_function(function, PARAMETERS, "float") for function in functions]
    values = [np.resize(np.float32(score), COUNT), *(indices or inputs()[1:])]
    results = run_cpp(target, traced, values)
    for number, (function, got) in enumerate(zip(traced, results, strict=True)):
        value, bound = function.evaluate(values, [0.0] * 4)
        assert (within(got, value, bound) | np.isinf(bound)).all(), number
    return results


def test_random_functions_of_elements(target):
    sources = [(exact_element_function(seed, kind), kind) for seed in range(60) for kind in "FC"]
    results = {"F": "float", "C": "bool"}
    functions = [trace_element_function(build(text, fn), PARAMETERS, results[kind]) for text, kind in sources]
    values = [np.concatenate([ENDS, tying(np.random.default_rng(0), COUNT - len(ENDS))]), *inputs()[1:]]
    for (text, kind), function, got in zip(
        sources, functions, run_cpp(target, functions, values), strict=True
    ):
        assert_array_equal(got, build(text, NUMPY)(*values), err_msg=text)
        value, bound = function.evaluate(values, [0.0] * 4)
        if kind == "C":
            assert not bound.any() and np.array_equal(got, value), text
        else:
            assert (within(got, value, bound) | np.isinf(bound)).all(), text


def test_random_functions_in_amds_machine_code():
    if problem := gpu_problem("isa"):
        lacking("disassembler", problem)
    test_random_functions_of_elements("isa:gfx942")


@pytest.mark.parametrize("seed", range(3))
def test_random_functions_of_rows(target, seed):
    sources = [exact_row_function(10 * seed + number) for number in range(10)]

    def one_of_them(x, w, t, s, which):
        result = x
        for number, source in enumerate(sources):
            result = fn.where(which == number, build(source, fn)(x, w, t, s), result)
        return result

    rng, reduce = np.random.default_rng(seed), Reduce(one_of_them, target, "fp32")
    x, t = tying(rng, (2, 40, 28))
    x[: len(ENDS), 0], x[-1] = ENDS, -abs(x[-1]) - 1
    arguments = {"x": x, "w": np.resize(np.float32([1, 7, 3, 2, 4, 6, 5]), 28), "t": t}
    for number, source in enumerate(sources):
        want = build(source, NUMPY)(**arguments, s=np.float32(0.7))
        assert_array_equal(reduce.run("off", **arguments, s=0.7, which=number), want, err_msg=source)
        finite = {name: value[len(ENDS) :] if value.ndim > 1 else value for name, value in arguments.items()}
        check = reduce.dispatcher.verify(want[len(ENDS) :], **finite, s=0.7, which=number)
        assert not check.failures, (source, check)


def test_the_largest_element_over_itself_is_one(target):
    x = np.random.default_rng(0).random((500, 16), np.float32)
    got = Reduce(lambda x: fn.where(x / fn.max(x) >= 1.0, 1.0, 0.0), target, "fp32").run(x=x)
    assert_array_equal(got, x == x.max(-1, keepdims=True))


@pytest.mark.parametrize(
    ("mask", "window"),
    [
        (lambda b, h, i, j: (j <= i) & ((i - j) / 7.0 <= 3), 21),
        (lambda b, h, i, j: (j <= i) & (j >= i - 16.0), 16),
        (lambda b, h, i, j: (j <= i) & ((i - j) * 0.1 <= 0.7) & (i - j <= 2.0 ** (h + 3)), 7),
    ],
)
def test_a_mask_with_a_tie(target, mask, window):
    fmha = setup_dispatcher(FmhaKernelConfig(hdim_q=64, mask_mod=mask), target)
    q, v = np.zeros((1, 1, 64, 64), np.float16), np.eye(64, dtype=np.float16)[None, None]
    result = fmha.run(*(on_target(tensor, target) for tensor in (q, q, v)))
    out, seen = to_host(result.output), np.tri(64) - np.tri(64, k=-window - 1)
    assert_allclose(out[0, 0], seen / seen.sum(-1, keepdims=True), rtol=1e-3)
    assert result.check.coverage == 1
    out[0, 0, 17:] = 0
    assert fmha.verify(out, q, q, v).failures == seen[17:].sum()


def test_powers_are_rounded_once(target):
    rng = np.random.default_rng(0)
    x = np.concatenate([ENDS, [-0.0, -1], np.arange(-20, 100), np.exp(rng.uniform(-20, 20, COUNT))])[:COUNT]
    x, (_, h, i, j) = x.astype(np.float32), inputs()
    powers = [lambda s, i, n=n: s**n for n in (0, 1, 3, -2, 7, -64, 65, 1.5, -0.5, 1 / 3, np.inf, np.nan)]
    powers += [lambda s, i: 2.0**s, lambda s, i: 10.0 ** (i - 20), lambda s, i: s ** ((i - 20) / 4)]
    got = elementwise(target, [lambda s, h, i, j, f=f: f(s, i) for f in powers], x, h, i, j)
    powers[9] = lambda s, i: s ** float(np.float32(1 / 3))
    for number, power in enumerate(powers):
        assert_array_equal(got[number], np.float32(power(np.float64(x), i)), err_msg=str(number))


def test_approximate_functions_take_and_give_subnormals(target):
    tiny = np.float32(2.0 ** np.linspace(-149, -120, COUNT))
    log, rsqrt = elementwise(target, [lambda s, *_, f=f: f(s) for f in (fn.log, fn.rsqrt)], tiny)
    assert_allclose(log, np.log(np.float64(tiny)), rtol=2**-21)
    assert_allclose(rsqrt, np.float64(tiny) ** -0.5, rtol=2**-21)
    (exp,) = elementwise(target, [lambda s, *_: fn.exp(s)], log)
    assert_allclose(exp, np.exp(np.float64(log)), rtol=2**-16, atol=2**-149)
    assert exp.all()


def test_the_logarithm_keeps_its_digits_near_one(target):
    steps = 2.0 ** np.linspace(-24, -1, COUNT // 2)
    x = np.float32([*(1 - steps), *(1 + steps)])
    assert_allclose(elementwise(target, [lambda s, *_: fn.log(s)], x)[0], np.log(np.float64(x)), rtol=2**-17)


@pytest.mark.parametrize("name", ["sm_90", pytest.param("gfx942", marks=pytest.mark.hiprtc), "gfx950"])
def test_no_compiler_fuses_a_product_with_a_sum(name):
    """The emulator never does, so this reads the code. PTX may still fuse what names no rounding."""
    arch = get_architecture(name)
    config = ReduceConfig(data_type="fp32", function=lambda x, w: x * w + x - fn.sum(x * w) * w)
    code = compiler_or_skip(arch).inspect(setup_dispatcher(config).kernels(arch)[0].source(arch))[1].assembly
    assert re.search(r"mul\.rn\.f32|v_(pk_)?mul_f32", code)
    assert not re.search(r"mul\.f32|fma\.rn\.f32|v_(pk_)?(fma|mad|mac)\w*_f32", code)


def test_constants_do_not_depend_on_how_numpy_prints():
    def text():
        return trace_element_function(lambda s: s * 1.2345678, {"s": "float"}, "float").cpp("f")

    with np.printoptions(legacy="1.13"):
        short = text()
    assert short == text()
