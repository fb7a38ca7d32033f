"""The bound rejects faulty kernels, and no correct one."""

import numpy as np
import pytest

from dispatcher import InconclusiveError, MismatchError, ReduceConfig, fn, setup_dispatcher
from dispatcher.ops.reduce import variants
from dispatcher.ops.reduce.variants import PortableReduce
from dispatcher.tracing import cpp
from tests.ops.reduce.helpers import Reduce, total
from tests.support import planted
from tests.tracing.random_functions import NUMPY, build, row_function

ROW, TEAM, PACKET, FUNCTION = (f"reduce/{name}.h" for name in ("row", "team", "packet", "function"))
ROUNDED = "kd::to_float(kd::from_float<kd::bf16>(a + b))"

FAULTS = {
    "a step of the butterfly is lost": ("softmax", 1000, TEAM, "kMask >= lanes", "2 * kMask >= lanes"),
    "a wave reads another row's total": ("rmsnorm", 3000, TEAM, "(wave_id() & -waves) + ", ""),
    "an edge is lost": ("rmsnorm", 1001, ROW, "add(totals, operands);", ""),
    "edges count in every slice": ("softmax", 100_003, ROW, "(slice_ == 0 ?", "(true ?"),
    "an edge is not written": ("softmax", 1001, ROW, "o < kPerElement; ++o) o", "index && !o; ++o) o"),
    "a slice is lost": ("softmax", 500_003, ROW, "< p.partial_slices", "< p.partial_slices - 2"),
    "the copies are not awaited": ("softmax", 9001, ROW, "wait_copies<0>();", ""),
    "sums have 16 bits": ("rmsnorm", 1000, FUNCTION, "a + b", ROUNDED),
    "the variance is the sample's": ("layernorm", 1000, FUNCTION, "float(length)", "float(length - 1)"),
    "the weight is another column's": ("rmsnorm", 1000, ROW, "[i][k], e)", "[i][k], e ^ i)"),
    "the result is truncated": (
        "softmax", 1000, PACKET, "pack2<T>(values[2 * word], values[2 * word + 1])",
        "bit_cast<u32>(values[2 * word]) >> 16 | (bit_cast<u32>(values[2 * word + 1]) & 0xffff0000u)",
    ),
}  # fmt: skip


@pytest.mark.parametrize("fault", list(FAULTS))
def test_planted_faults_are_rejected(target, fault):
    if fault == "the copies are not awaited" and target != "emu:sm_80":
        pytest.skip("only the emulator delays asynchronous copies for certain")
    function, length, *change = FAULTS[fault]
    sound = Reduce(function, target)
    inputs = sound.inputs(19 if length < 10_000 else 2, length)
    sound.run(**inputs)
    with pytest.raises(MismatchError):
        Reduce(function, target, variant=planted(PortableReduce(), *change)).run(**inputs)


def test_a_fault_in_writing_cpp_is_rejected(target, monkeypatch):
    monkeypatch.setitem(cpp._FORMS["float"], "sub", "kd::sub_rn({1}, {0})")
    monkeypatch.setattr(variants, "program_of", variants.program_of.__wrapped__)
    reduce = Reduce(lambda x: x - fn.max(x), target, "fp32")
    with pytest.raises(MismatchError, match="failed at"):
        reduce.run(**reduce.inputs(19, 1000))


@pytest.mark.parametrize("function", ["softmax", "layernorm", total])
def test_hard_inputs_are_not_rejected(target, function):
    reduce = Reduce(function, target, "fp32")
    for length in (1000, 200_001):
        inputs = reduce.inputs(8, length)
        x = inputs["x"]
        x[0], x[1], x[2] = 0.1, 0, np.resize([1e6, -1e6], length)
        x[3] += 1e4
        x[4:] *= np.array([[1e-30], [1e-42], [1e15], [40]], np.float32)
        reduce.run(**inputs)


def test_a_sample_covers_the_first_the_last_and_unwritten_rows():
    softmax = setup_dispatcher(ReduceConfig(data_type="fp32", function="softmax"), "emu:gfx942")
    x = np.random.default_rng(0).standard_normal((50, 40, 64), np.float32)
    good = softmax.reference(x).astype(np.float32)
    check = softmax.verify(good, x, check="sample", seed=0)
    assert check.passed and 0 < check.coverage < 0.1
    for index, value in (((0, 0, 5), 1), ((49, 39, 63), 1), ((31, 7, 9), np.nan)):
        bad = good.copy()
        bad[index] = value
        check = softmax.verify(bad, x, check="sample", seed=0)
        assert not check.passed and check.worst_index == index


def random_arguments(length):
    rng = np.random.default_rng(length)
    shapes = {"x": (5, length), "w": (length,), "t": (5, length)}
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} | {"s": 0.7}


def with_numpy(source, arguments, dtype):
    """The function's result without any of the library, in the shape of `x` or of its rows."""
    result = build(source, NUMPY)(*(np.asarray(value, dtype) for value in arguments.values()))
    return result[:, 0] if result.shape[-1] == 1 else np.broadcast_to(result, arguments["x"].shape)


@pytest.mark.one_in(3, start=1)
@pytest.mark.parametrize("seed", range(12))
def test_random_functions_agree_with_numpy(target, seed):
    source = row_function(seed)
    reduce = Reduce(build(source, fn), target, "fp32")
    for length in (200, 77 if seed % 2 else 20_001):
        arguments = random_arguments(length)
        want = with_numpy(source, arguments, np.float64)
        np.testing.assert_allclose(reduce.run(**arguments), want, rtol=1e-3, atol=1e-3, err_msg=source)


@pytest.mark.sweep
def test_the_bound_on_random_functions_admits_float32_and_little_more():
    arguments, caught = random_arguments(50), 0
    for seed in range(100, 300):
        source = row_function(seed)
        reduce = setup_dispatcher(ReduceConfig(data_type="fp32", function=build(source, fn)), "emu:gfx942")
        want = with_numpy(source, arguments, np.float64)
        np.testing.assert_allclose(reduce.reference(**arguments), want, rtol=1e-9, atol=1e-12, err_msg=source)
        assert reduce.verify(with_numpy(source, arguments, np.float32), **arguments).passed, source
        caught += not reduce.verify(want + 1e-3 * (1 + np.abs(want)), **arguments).passed
    assert caught > 190


def one_pass_layernorm(x):
    mean = fn.mean(x)
    return (x - mean) * fn.rsqrt(fn.mean(x * x) - mean * mean + 1e-5)


def two_pass_layernorm(x):
    centred = x - fn.mean(x)
    return centred / fn.sqrt(fn.mean(centred * centred) + 1e-12)


NOISE = np.random.default_rng(0).standard_normal((4, 768), np.float32)


@pytest.mark.parametrize("check", ["full", "sample"])
@pytest.mark.parametrize(
    ("function", "x", "operands"),
    [
        (one_pass_layernorm, NOISE + 3000, {}),
        (two_pass_layernorm, np.full_like(NOISE, 1961.6707), {}),
        ("rmsnorm", np.full_like(NOISE, 1e30), {"weight": 1.0}),
        (lambda x: fn.where(x > fn.mean(x), 1.0, 0.0), np.full_like(NOISE, 0.1), {}),
    ],
)
def test_a_bound_that_leaves_no_digit_compares_nothing(function, x, operands, check):
    reduce, x = setup_dispatcher(ReduceConfig(data_type="fp32", function=function), "emu"), x.copy()
    verdict = reduce.verify(np.zeros_like(x), x, check=check, **operands)
    assert (verdict.passed, verdict.inconclusive, verdict.unbounded) == (False, True, x.size)
    with pytest.raises(InconclusiveError):
        reduce.run(x, check=check, **operands)
    x[0] = NOISE[0]
    with pytest.raises(InconclusiveError):
        reduce.run(x, check=check, **operands)
    x[:3] = NOISE[:3]
    assert reduce.run(x, check=check, **operands).check.coverage == 0.75


def test_nan_passes_only_where_float32_can_give_it():
    def failures(function, x, **operands):
        reduce = setup_dispatcher(ReduceConfig(data_type="fp32", function=function), "emu")
        return reduce.verify(np.full_like(x, np.nan), x, **operands).failures

    assert failures(one_pass_layernorm, NOISE + 3000) == 0
    assert failures("rmsnorm", np.full_like(NOISE, 1e30), weight=1.0) == NOISE.size
    holes = np.where(NOISE > 0, np.nan, NOISE)
    assert failures(lambda x: fn.where(x != x, 0.0, x), holes) == NOISE.size


@pytest.mark.parametrize(
    "source",
    [
        "lambda x: fn.where(x / fn.max(x) >= 1.0, 1.0, 0.0)",
        "lambda x: fn.where(x * 0.1 >= fn.max(x * 0.1), 1.0, 0.0)",
        "lambda x: fn.where(x >= fn.mean(x), 1.0, 0.0)",
        "lambda x: fn.where(x * 0.1 <= 0.3, 1.0, 0.0)",
        "lambda x: fn.where(fn.sum(x > 2) == x, 1.0, 0.0)",
        "lambda x: fn.where(x**1.5 >= 8, 1.0, 0.0)",
        "lambda x: fn.where(fn.exp(x - fn.max(x)) >= 1, 1.0, 0.0)",
    ],
)
def test_a_tie_has_one_right_answer(source):
    reduce = setup_dispatcher(ReduceConfig(data_type="fp32", function=build(source, fn)), "emu")
    x = np.array([[1, 2, 3, 4, 5], [0, 3, 3, 41, 3]], np.float32)
    want = build(source, NUMPY)(x).astype(np.float32)
    assert 0 < want.mean() < 1 and np.array_equal(reduce.reference(x), want)
    assert reduce.verify(1 - want, x).failures == x.size


def test_a_branch_that_only_float32_takes_rejects_no_kernel():
    root = ReduceConfig(
        data_type="fp32", function=lambda x: fn.where(x * 0.1 >= 0.3, fn.sqrt(x * 0.1 - 0.3), 0)
    )
    x = np.nextafter(np.float32(3), np.array([0, 3, 9], np.float32))
    assert np.isfinite(setup_dispatcher(root, "emu").run(np.append(x, np.float32(7))).output).all()
