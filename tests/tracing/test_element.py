"""Functions of one element: their C++ agrees with NumPy, within a bound that is neither wrong nor idle."""

import math

import numpy as np
import pytest

from dispatcher import fn
from dispatcher.tracing import trace_element_function
from dispatcher.tracing.cpp import INCLUDE
from tests.kernel_src import harness
from tests.tracing.random_functions import NUMPY, build, element_function

PARAMETERS = {"score": "float", "h": "int", "i": "int", "j": "int"}
COUNT = 256


def inputs(largest=40):
    rng = np.random.default_rng(0)
    score = (3 * rng.standard_normal(COUNT)).astype(np.float32)
    return [score, *(rng.integers(0, top, COUNT).astype(np.int32) for top in (4, largest, largest))]


def run_cpp(target, functions, values):
    """One kernel computes them all."""
    members = (f.cpp(f"f{n}").replace(INCLUDE, "static") for n, f in enumerate(functions))
    calls = (
        f"p.out[{n * COUNT} + t] = F::f{n}(p.score[t], p.h[t], p.i[t], p.j[t]);"
        for n in range(len(functions))
    )
    out = np.zeros((len(functions), COUNT), np.float32)
    body = f"struct F {{ {''.join(members)} }};\n" + "\n".join(calls)
    arguments = dict(zip(PARAMETERS, values, strict=True))
    harness.run(target, body, threads=COUNT, includes=["arch/elementary.h"], out=out, **arguments)
    return out


def within(got, value, bound):
    with np.errstate(invalid="ignore"):
        return (got == value) | (np.abs(got - value) <= bound) | (np.isnan(got) & np.isnan(value))


@pytest.mark.parametrize("largest", [40, 2**29])
def test_random_functions_agree_with_numpy(target, largest):
    sources = [(element_function(seed, kind), kind) for seed in range(40) for kind in "FC"]
    results = {"F": "float", "C": "bool"}
    functions = [trace_element_function(build(text, fn), PARAMETERS, results[kind]) for text, kind in sources]
    values = inputs(largest)
    wide = [values[0].astype(np.float64), *(index.astype(np.int64) for index in values[1:])]
    tight = []
    for (text, kind), function, got in zip(
        sources, functions, run_cpp(target, functions, values), strict=True
    ):
        value, bound = function.evaluate(wide, [0.0] * 4)
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(
                value, build(text, NUMPY)(*wide), rtol=1e-12, atol=1e-300, err_msg=text
            )
        if kind == "C":
            assert not bound.any() and np.array_equal(got, value), text
        else:
            assert (within(got, value, bound) | np.isinf(bound)).all(), text
            tight.append(bound <= 1e-4 * (1 + np.abs(value)))
    assert np.mean(tight) > 0.95


def test_each_function_keeps_its_stated_error_over_its_whole_range(target):
    exponents = np.linspace(-140, 127, COUNT // 4)
    near = np.linspace(0, 1.5, COUNT // 4)
    score = np.concatenate([2**exponents, -(2 ** np.maximum(exponents, -126)), near, -60 * near]).astype(
        np.float32
    )
    score[[0, -1, -2]] = np.nan, np.inf, -np.inf
    unary = (fn.exp, fn.log, fn.sqrt, fn.rsqrt, fn.tanh, fn.sigmoid, lambda x: 3 / x, lambda x: x**1.7)
    unary += (lambda x: fn.maximum(x, 1), lambda x: fn.minimum(1, x), lambda x: (x / 1e37) ** (0 * x + 3))
    functions = [trace_element_function(lambda s, h, i, j, f=f: f(s), PARAMETERS, "float") for f in unary]
    values = [score, *inputs()[1:]]
    for number, got in enumerate(run_cpp(target, functions, values)):
        value, bound = functions[number].evaluate(values, [0.0] * 4)
        assert (within(got, value, bound) | np.isinf(bound) & ~np.isnan(value)).all(), number


def test_division_is_pythons_and_never_traps(target):
    forms = (
        lambda s, h, i, j: (i - 20) // (j - 20),
        lambda s, h, i, j: (i - 20) % (j - 20),
        lambda s, h, i, j: 3 * i / 3,
    )
    _, _, i, j = values = inputs()
    got = run_cpp(target, [trace_element_function(form, PARAMETERS, "float") for form in forms], values)
    assert 20 in j
    want = [
        (*(divmod(a - 20, b - 20) if b != 20 else (0, 0)), a)
        for a, b in zip(i.tolist(), j.tolist(), strict=True)
    ]
    assert np.array_equal(got.T, want)


def test_a_function_too_long_to_inline(target):
    def wobble(score, h, i, j):
        for step in range(40):
            score = fn.tanh(0.5 * score) + (i + step) % 3
        return score

    function, values = trace_element_function(wobble, PARAMETERS, "float"), inputs()
    assert "noinline" in function.cpp("f")
    assert within(run_cpp(target, [function], values)[0], *function.evaluate(values, [0] * 4)).all()


def test_the_bound_covers_the_errors_of_the_inputs():
    rng = np.random.default_rng(1)
    score, *indices = inputs()
    for seed in range(100):
        function = trace_element_function(build(element_function(seed, "F"), fn), PARAMETERS, "float")
        value, bound = function.evaluate([score, *indices], [1e-2, 0, 0, 0])
        moved, _ = function.evaluate([score + rng.choice([-1e-2, 1e-2], COUNT), *indices], [0] * 4)
        assert within(moved, value, bound).all(), seed


def test_a_comparison_within_the_error_may_go_either_way():
    step = trace_element_function(lambda s: fn.where(s > 1, 5.0, -math.inf), {"s": "float"}, "float")
    value, bound = step.evaluate([np.array([0.0, 1.05, 2.0])], [0.1])
    assert value.tolist() == [-math.inf, 5, 5] and bound.tolist() == [0, math.inf, 0]


def test_augmented_assignment_changes_no_other_value():
    def shifted(score, h, i, j):
        before = score
        score += j
        i /= 2
        return score - before + i

    score = np.array([1.0])
    value, _ = trace_element_function(shifted, PARAMETERS, "float").evaluate([score, 0, [3], [1, 2]], [0] * 4)
    assert value.tolist() == [2.5, 3.5] and score == 1


@pytest.mark.parametrize(
    ("function", "want"),
    [
        (lambda s: (s > 0) * np.int8(100) * 2, 200),
        (lambda s: (s > 0) - np.uint8(2), -1),
        (lambda s: (s > 0) * np.float16(1) / 3, 1 / 3),
        (lambda s: fn.where(s > 0, np.float32(1), np.float32(2)) / 3, 1 / 3),
    ],
)
def test_a_captured_narrow_number_does_not_narrow_the_reference(function, want):
    value, _ = trace_element_function(function, {"s": "float"}, "float").evaluate([np.ones(1)], [0])
    assert value.tolist() == [want]


def test_a_changed_body_or_captured_number_changes_the_text():
    def text(number, function=fn.tanh):
        return trace_element_function(lambda s: number * function(s), {"s": "float"}, "float").cpp("f")

    assert text(2.0) == text(np.float32(2)) == text(np.float64(2))
    assert len({text(2.0), text(2.0000005), text(-2.0), text(0.0), text(-0.0), text(2.0, fn.exp)}) == 6


def test_usual_masks_need_only_32_bit_integers():
    def mask(score, h, i, j):
        return (i - j <= 1024) & (j <= i + 128) | (i // 64 == j // 64) | ((i - j) % 4 == 0)

    assert "64 " not in trace_element_function(mask, PARAMETERS, "bool").cpp("f")


def test_integers_wrap_at_64_bits_and_a_divisor_of_zero_gives_zero(target):
    wrapped = trace_element_function(
        lambda s, h, i, j: (i * i * i * i >> 40) + i // (j - j), PARAMETERS, "float"
    )
    values = inputs(2**29)
    expected = [((int(i) ** 4 + 2**63) % 2**64 - 2**63) >> 40 for i in values[2]]
    assert min(expected) < 0 and run_cpp(target, [wrapped], values)[0].tolist() == expected
