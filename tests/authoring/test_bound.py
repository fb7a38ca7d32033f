"""The estimated bound: honest arithmetic passes, and small faults do not."""

import ml_dtypes
import numpy as np
import pytest

from dispatcher import InputError
from tests.authoring.helpers import probe

BF16 = ml_dtypes.bfloat16
N = 20_000


def judge(signature, reference, output, *inputs, **options):
    made = probe("__global__ void probe() {}", "emu", signature, reference, **options)
    return made.verify(np.asarray(output), *inputs)


def one_by_one(terms):
    """Sums over the last axis in their own type, in the worst order."""
    return np.cumsum(terms, axis=-1, dtype=terms.dtype)[..., -1]


def turned(x):
    angles = np.arange(len(x), dtype=x.dtype)[:, None] * x.dtype.type(1e4) ** -np.linspace(
        0, 1, 24, dtype=x.dtype
    )
    return x * np.cos(angles) - x[:, ::-1] * np.sin(angles)


def normal(rng, shape):
    return rng.standard_normal(shape)


def positive(rng, shape):
    return rng.random(shape)


def gelu(x):
    return x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / one_by_one(weights)[:, None]


def layernorm(x):
    mean = one_by_one(x)[:, None] / x.shape[1]
    return (x - mean) / np.sqrt(one_by_one(x * x)[:, None] / x.shape[1] - mean * mean)


# Each function is the reference in float64, and a plain kernel in the inputs' own type.
FUNCTIONS = [
    ("(n),(n)->(n)", lambda x, y: 1.7 * x + y, [N, N]),
    ("(n)->(n)", gelu, [N]),
    ("(n)->(n)", lambda x: np.log(1 + np.exp(8 * x)), [N]),
    ("(n)->(n)", lambda x: np.roll(x, 1) - 2 * x + np.roll(x, -1), [N]),
    ("(m,n)->(m)", one_by_one, [(20, 5000)]),
    ("(n)->(n)", lambda x: np.cumsum(x), [N]),
    ("(m,k),(n,k)->(m,n)", lambda a, b: one_by_one(a[:, None] * b), [(20, 2000), (20, 2000)]),
    ("(m,n)->(m,n)", softmax, [(8, 4000)]),
    ("(m,n)->(m,n)", layernorm, [(8, 4000)]),
    ("(m,n)->(m,n)", turned, [(2048, 24)]),
]


@pytest.mark.parametrize("draw", [normal, positive])
@pytest.mark.parametrize(("signature", "function", "shapes"), FUNCTIONS)
def test_float32_passes_and_a_thousandth_more_does_not(signature, function, shapes, draw):
    rng = np.random.default_rng(0)
    inputs = [draw(rng, shape).astype(np.float32) for shape in shapes]
    output = function(*inputs)
    assert output.dtype == np.float32
    assert judge(signature, function, output, *inputs).max_ratio < 0.6
    assert judge(signature, function, output * np.float32(1.001), *inputs).failures


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize(("signature", "function", "shapes"), [FUNCTIONS[0], FUNCTIONS[3]])
def test_a_few_steps_in_16_bits_pass(signature, function, shapes, dtype):
    rng = np.random.default_rng(0)
    inputs = [normal(rng, shape).astype(dtype) for shape in shapes]
    output = function(*inputs).astype(dtype)
    assert judge(signature, function, output, *inputs)
    assert not judge(signature, function, (output.astype(float) * 1.015).astype(dtype), *inputs)


@pytest.mark.parametrize("function", [lambda x: np.log(1 + x * x), lambda x: 1 - np.cos(x)])
def test_a_kernel_may_cancel_the_digits_that_its_reference_does(function):
    x = normal(np.random.default_rng(0), 1000).astype(np.float32) / 10
    assert judge("(n)->(n)", function, function(x), x)
    assert not judge("(n)->(n)", function, function(x) * np.float32(1.001), x)


def test_a_reference_may_work_in_place_or_refuse_a_subclass():
    def in_place(x):
        x -= x.mean()
        return np.multiply(x, 2, out=x)

    def picky(x):
        assert type(x) is np.ndarray
        return in_place(x)

    x = normal(np.random.default_rng(0), 1000).astype(np.float32)
    for function in (in_place, picky):
        assert judge("(n)->(n)", function, in_place(x.copy()), x)
        assert not judge("(n)->(n)", function, 2 * x, x)


def test_a_mask_does_not_hide_the_length_of_a_sum():
    x = positive(np.random.default_rng(0), (8, N)).astype(np.float32)
    x[:, 0] = -1
    assert judge("(m,n)->(m)", lambda x: np.maximum(x, 0).sum(1), one_by_one(np.maximum(x, 0)), x)


def test_a_row_of_small_values_is_held_to_its_own_size():
    x = (normal(np.random.default_rng(0), (10, 100)) * np.array([1e-3, *[1] * 9])[:, None]).astype(BF16)
    output = x.copy()
    output[0] = 0
    assert judge("(m,n)->(m,n)", lambda x: x, output, x).failures > 90


def test_a_sum_kept_in_16_bits_fails():
    x = normal(np.random.default_rng(0), (20, 2000)).astype(np.float16)
    assert judge("(m,n)->(m)", one_by_one, one_by_one(x.astype(np.float32)).astype(np.float16), x)
    assert not judge("(m,n)->(m)", one_by_one, one_by_one(x), x)


def test_a_reference_may_round_its_own_result():
    def rounded(x):
        return (1.7 * x).astype(np.float16)

    x = normal(np.random.default_rng(0), 200_000).astype(np.float32)
    assert (rounded(x) != rounded(x.astype(float))).any()
    assert judge("(n)->(n)", rounded, rounded(x), x, out_dtype="fp16")
    assert not judge("(n)->(n)", rounded, rounded(1.002 * x), x, out_dtype="fp16")


def test_a_mask_reaches_the_reference_as_one():
    x = np.arange(8, dtype=np.float32)
    assert judge("(n),(n)->(n)", lambda x, mask: np.where(~mask, x, 0), x * (x < 4), x, x >= 4)


def test_a_bound_for_each_row():
    x, options = np.float32([[1, 2], [100, 200]]), {"bound": lambda x: x[:, :1] / 10}
    assert judge("(m,n)->(m,n)", lambda x: x, x + 1, x, **options).failures == 2


def test_float64_is_held_to_float64():
    x = normal(np.random.default_rng(0), 100)
    assert judge("(n)->(n)", lambda x: x / 3, x * (1 / 3), x)
    assert not judge("(n)->(n)", lambda x: x / 3, x * np.float32(1 / 3), x)


def test_a_step_of_the_function_does_not_widen_the_bound():
    x = np.arange(1, 100, dtype=np.float32)
    assert judge("(n)->(n)", lambda x: np.floor(x), x, x)
    assert judge("(n)->(n)", lambda x: np.floor(x), x - (x == 50), x).failures == 1


def test_nan_proves_nothing_so_samples_stay_in_the_domain():
    x = normal(np.random.default_rng(0), 100).astype(np.float32)
    assert judge("(n)->()", lambda x: np.log(x).sum(), np.float32("nan"), x).inconclusive
    made = probe("__global__ void probe() {}", "emu", "(n)->()", lambda x: np.log(x).sum())
    assert np.isfinite(made.reference(**made.op.sample_inputs(made.config, np.random.default_rng(0))))


def test_integers_are_exact_beyond_float64():
    x = 2**62 + np.arange(4)
    assert judge("(n)->(n)", lambda x: x + 1, x + 1, x)
    assert judge("(n)->(n)", lambda x: x + 1, x, x).failures == 4
    assert not judge("(n)->(n)", lambda x: x / 4, np.arange(4) // 4, np.arange(4))


def test_the_verdict_calls_it_an_estimate_unless_a_bound_is_given():
    x = np.linspace(1, 2, 8, dtype=np.float32)
    for output in (x, 1.01 * x):
        assert "estimate" in str(judge("(n)->(n)", lambda x: x, output, x))
    given = judge("(n)->(n)", lambda x: x, 1.01 * x, x, bound=lambda x: 0.02 * x)
    assert given and "estimate" not in str(given)


@pytest.mark.parametrize(
    ("reference", "problem"),
    [
        (lambda x: x[1:], r"probe returns the shape \(7,\) for out; expected \(8,\)"),
        (lambda x: None, "probe returns None for out; expected real numbers"),
        (lambda x: [x, x[1:]], "probe returns .* for out; expected real numbers"),
        (lambda x: x.sum(1), "probe raised AxisError"),
    ],
)
def test_a_wrong_reference_is_told(reference, problem):
    x = np.ones(8, np.float32)
    with pytest.raises(InputError, match=problem):
        judge("(n)->(n)", reference, x, x)
