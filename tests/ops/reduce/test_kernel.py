"""Rows of every length, wherever they wait. `run` holds each result against the reference."""

import math

import ml_dtypes
import numpy as np
import pytest

from dispatcher import fn
from dispatcher.core.plugins.targets import get_device
from dispatcher.ops.reduce.tuning import TILES
from dispatcher.ops.reduce.variants import PortableReduce
from dispatcher.plugin import DATA_TYPES
from tests.ops.reduce.helpers import IN_GLOBAL, IN_SHARED, Reduce, gated, long_chain, total
from tests.support import shifted


def value_range(x):
    return (x - fn.min(x)) / (fn.max(x) - fn.min(x) + 1)


def textbook(name, x, weight=None, bias=None, eps=None):
    x, weight, bias = (np.asarray(value, np.float64) for value in (x, weight, bias))
    if "softmax" in name:
        logarithm = x - np.logaddexp.reduce(x, -1, keepdims=True)
        return logarithm if name == "log_softmax" else np.exp(logarithm)
    if name == "rmsnorm":
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps) * weight
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


@pytest.mark.parametrize(
    ("name", "data_type"),
    [("softmax", "bf16"), ("log_softmax", "fp32"), ("rmsnorm", "fp16"), ("layernorm", "fp32")],
)
def test_presets_are_the_textbooks(target, name, data_type):
    reduce = Reduce(name, target, data_type)
    for rows, length in ((300, 1), (70, 2), (70, 8), (19, 77), (19, 576), (7, 1001), (7, 4096), (2, 100_003)):
        inputs = reduce.inputs(rows, length)
        reduce.run(**inputs)
        want = textbook(name, **inputs)
        np.testing.assert_allclose(reduce.dispatcher.reference(**inputs), want, rtol=1e-9, atol=1e-10)


def full_tiles(target, data_type):
    """Each tile, as a variant, with the longest row that it holds."""
    width = 16 // DATA_TYPES[data_type].itemsize
    for tile in TILES.choices(get_device(target).arch):
        yield tile, PortableReduce(tiles=(tile,)), tile.threads * tile.packets * tile.cluster * width


def test_the_edges_of_every_tile(target):
    for tile, variant, longest in full_tiles(target, "bf16"):
        reduce = Reduce("softmax", target, variant=variant)
        fitting = (longest, longest - 8) if tile.aligned else (longest, longest + 7, longest // 2 + 1)
        for length in fitting:
            inputs = reduce.inputs(3, length)
            assert reduce.notes(**inputs)["row_kept_in"] == tile.storage
            reduce.run(**inputs)
        for length in (longest - 1 if tile.aligned else longest + 9, longest + 8):
            assert reduce.notes(**reduce.inputs(2, length))["row_kept_in"] == "global"


@pytest.mark.one_in(2)
def test_every_architecture(any_target):
    reduce = Reduce("softmax", any_target)
    for length in (8, 1000, 1001, 9001, 70_001):
        reduce.run(**reduce.inputs(3, length))


@pytest.mark.parametrize(
    ("function", "data_type"),
    [
        ("log_softmax", "fp16"),
        ("rmsnorm", "bf16"),
        ("layernorm", "fp32"),
        (gated, "bf16"),
        (value_range, "fp32"),
    ],
)
def test_other_functions_in_every_tile(gpu_target, function, data_type):
    Reduce(function, gpu_target, data_type).dispatcher.prepare()
    for tile, variant, longest in full_tiles(gpu_target, data_type):
        reduce = Reduce(function, gpu_target, data_type, variant)
        reduce.run(**reduce.inputs(5, longest // 4 - (0 if tile.aligned else 3)))


def test_many_long_rows(gpu_target):
    """Blocks of many clusters come and go on each unit."""
    reduce = Reduce("softmax", gpu_target)
    for length in (50_257, 131_072):
        x = np.tile(reduce.inputs(6, length)["x"], (100, 1))
        got = reduce.run(check="off", x=x).reshape(100, 6, length)
        assert reduce.dispatcher.verify(got[-1], x[:6]).passed
        assert (np.abs(got.view(np.int16) - got[-1].view(np.int16)) <= 1).all()


@pytest.mark.parametrize("variant", [None, IN_SHARED, IN_GLOBAL])
def test_sums_of_ones_are_exact(target, variant):
    reduce = Reduce(total, target, "fp32", variant)
    for length in (1, 33, 64, 65, 1024, 1025, 8200, 300_001):
        assert reduce.run(x=np.ones((3, length), np.float32)).tolist() == [length] * 3


@pytest.mark.parametrize("variant", [None, IN_SHARED, IN_GLOBAL])
def test_every_short_length(target, variant):
    reduce = Reduce(gated, target, variant=variant)
    for length in (*range(1, 42), 63, 64, 65, 127, 129, 255, 257, 511, 513, 2047, 2049):
        reduce.run(**reduce.inputs(9, length))


def test_a_few_long_rows_fill_the_device(target):
    reduce = Reduce("softmax", target)
    inputs = reduce.inputs(1, 3_000_001)
    assert reduce.notes(**inputs)["blocks_per_row"] >= get_device(target).arch.units
    reduce.run(**inputs)


def test_sums_and_squares_have_32_bits_and_one_rounding_to_nearest_even(target):
    reduce = Reduce(total, target, "fp16")
    rows = np.zeros((3, 4096), np.float16)
    rows[0] = 1  # A sum in fp16 stops at 2048.
    rows[1:, :2] = (2048, 1), (2048, 3)
    assert reduce.run(x=rows).tolist() == [4096, 2048, 2052]
    x = np.full((1, 576), 300, np.float16)  # Each square overflows fp16.
    assert (Reduce("rmsnorm", target, "fp16").run(x=x, weight=np.ones(576, np.float16)) == 1).all()


@pytest.mark.parametrize("length", [8, 77, 100_003])
def test_infinities_and_nan_stay_in_their_rows(target, length):
    reduce = Reduce("softmax", target)
    x = reduce.inputs(5, length)["x"]
    x[0, 1:], x[1], x[2, -1], x[3, 0] = -np.inf, -np.inf, np.nan, 3e38
    got = reduce.run(x=x).astype(np.float32)
    assert got[0, 0] == got[3, 0] == 1 and not got[[0, 3], 1:].any()
    assert np.isnan(got[1:3]).all() and np.isfinite(got[4]).all()


def log_sum_exp(x):
    def combine(a, b):
        top = fn.maximum(a, b)
        return top + fn.log(fn.exp(a - top) + fn.exp(b - top))

    return fn.reduce(x, combine, -math.inf)


def test_a_log_sum_exp_of_masked_rows(target):
    reduce = Reduce(log_sum_exp, target, "fp32")
    x = reduce.inputs(3, 1000)["x"]
    x[0, 3:], x[1] = -np.inf, -np.inf
    want = np.logaddexp.reduce(np.float64(x), -1)
    np.testing.assert_allclose(reduce.run(x=x), want, rtol=1e-5)
    assert reduce.dispatcher.verify(want + 0.01, x).failures == 2
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(log_sum_exp(x)[:, 0], want)


def p_norm(x, p):
    return fn.reduce(abs(x), lambda a, b: (a**p + b**p) ** (1 / p), identity=0)


@pytest.mark.parametrize(
    ("function", "scalars", "want", "passes"),
    [
        (log_sum_exp, {}, lambda x: np.logaddexp.reduce(x, -1), 1),
        (p_norm, {"p": 3}, lambda x: np.linalg.norm(x, 3, -1), 1),
        (value_range, {}, lambda x: (x - x.min(-1)[:, None]) / (np.ptp(x, -1)[:, None] + 1), 2),
        (long_chain, {}, np.ones_like, 3),
        (lambda x: x * fn.sigmoid(x), {}, lambda x: x / (1 + np.exp(-x)), 1),
        (lambda x: fn.sum(x > 1), {}, lambda x: (x > 1).sum(-1), 1),
        (lambda x: x**0, {}, np.ones_like, 1),
        (lambda x: sum(fn.mean(x**k) for k in (0, 2)), {}, lambda x: 1 + (x * x).mean(-1), 1),
        (lambda x: fn.size(x) // 2, {}, lambda x: [x.shape[-1] // 2] * 7, 0),
    ],
)
def test_own_functions(target, function, scalars, want, passes):
    reduce = Reduce(function, target, "fp32")
    for length in (3, 1000, 700 if function is long_chain else 70_001):
        x = reduce.inputs(7, length)["x"]
        np.testing.assert_allclose(
            reduce.run(x=x, **scalars), want(x.astype(np.float64)), rtol=2e-5, atol=1e-30
        )
    assert reduce.notes(x=x, **scalars)["passes"] == passes


def test_a_real_models_rmsnorm(target, layer12):
    inputs = {"x": layer12["norm_in"], "weight": layer12["norm_weight"], "eps": 1e-5}
    got, want = (
        Reduce("rmsnorm", target).run(**inputs).astype(np.float64),
        layer12["norm_out"].astype(np.float64),
    )
    # The model rounds twice, so the two are one step of bf16 apart at most.
    assert (np.abs(got - want) <= 2**-7 * np.abs(want)).all()
    assert np.linalg.norm(got - want) < 4e-3 * np.linalg.norm(want)
    halves = inputs | {name: inputs[name].astype(np.float16) for name in ("x", "weight")}
    np.testing.assert_allclose(Reduce("rmsnorm", target, "fp16").run(**halves), want, rtol=2**-6, atol=1e-6)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("emulated", ["emu:gfx942", "emu:sm_80"])
def test_the_sanitizer_finds_nothing(emulated, monkeypatch):
    monkeypatch.setenv("DISPATCHER_EMU_SANITIZE", "1")
    reduce = Reduce("layernorm", emulated, "fp32")
    for rows, length in ((9, 40), (3, 4096), (9, 37), (3, 4099), (3, 5003), (2, 70_001)):
        reduce.run(**reduce.inputs(rows, length))


@pytest.mark.parametrize("length", [768, 100_003])
def test_layernorm_of_flat_rows_far_from_zero(target, length):
    reduce, rng = Reduce("layernorm", target, "fp32"), np.random.default_rng(0)
    x = np.repeat(np.float32([[1961.6707], [-1961.6707], [3e38], [1961.6707], [-7e9]]), length, 1)
    x[3:] += np.spacing(x[3:]) * rng.integers(-2, 3, (2, length)).astype(np.float32)
    inputs = {"x": x, "weight": 1.0, "bias": 0.0, "eps": 1e-12}
    got = reduce.run(**inputs)
    assert not got[:3].any()
    np.testing.assert_allclose(got[3:], textbook("layernorm", **inputs | {"x": x[3:]}), atol=1e-5)
    assert reduce.dispatcher.verify(got + np.float32(1e-3), **inputs, check="full").failures == x.size


def larger(a, b):
    return fn.where(a > b, a, b)


@pytest.mark.parametrize("variant", [None, IN_SHARED, IN_GLOBAL])
def test_the_identity_is_the_result_of_an_empty_row_alone(target, variant):
    def totals(x):
        known, own, added = (
            fn.reduce(x, combine, 2.0) for combine in (fn.maximum, larger, lambda a, b: a + b)
        )
        return known + 10 * own + 100 * added

    reduce = Reduce(totals, target, "fp32", variant)
    for length in (1, 5, 1024, 9001, 40_001):
        assert reduce.run(x=np.full((3, length), -3, np.float32)).tolist() == [-33 - 300 * length] * 3
    assert reduce.run(x=np.zeros((3, 0), np.float32)).tolist() == [222] * 3


def test_a_combining_function_loses_no_nan(target):
    x = np.ones((2, 100), np.float32)
    x.view(np.uint32)[0, 7] = 0x7FD5A5A5  # What the kernel keeps for no element.
    got = Reduce(lambda x: fn.reduce(x, lambda a, b: a * b, 1.0), target, "fp32").run(x=x)
    np.testing.assert_array_equal(got, [np.nan, 1])


@pytest.mark.parametrize(("data_type", "other"), [("bf16", "fp32"), ("fp32", "fp16"), ("fp16", "bf16")])
def test_vectors_of_another_dtype(target, data_type, other):
    reduce, rng = Reduce("layernorm", target, data_type), np.random.default_rng(0)
    for rows, length, view in (
        (5, 576, np.asarray),
        (5, 1001, shifted),
        (5, 64, np.flip),
        (1, 70_001, np.asarray),
    ):
        inputs = reduce.inputs(rows, length)
        inputs["weight"] = view(rng.standard_normal(length).astype(DATA_TYPES[other]))
        inputs["x"] = inputs["x"][0] if rows == 1 else inputs["x"]
        got, rounding = reduce.run(**inputs), float(ml_dtypes.finfo(DATA_TYPES[data_type]).eps) / 2
        assert got.dtype == DATA_TYPES[data_type]
        np.testing.assert_allclose(np.float64(got), textbook("layernorm", **inputs), rounding + 1e-5, 1e-5)
