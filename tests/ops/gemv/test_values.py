"""Answers that are known without our reference."""

import ml_dtypes
import numpy as np
import pytest

from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.plugin import DATA_TYPES
from tests.kernel_src.harness import adds_exactly
from tests.ops.gemv.helpers import GGUF_FORMATS, KINDS, Gemv, dequantize
from tests.support import on_target, to_host


@pytest.mark.parametrize("name", list(FORMATS)[1:])
def test_the_reference_reads_blocks_as_gguf_does(name):
    gemv = Gemv(name, "emu:sm_80", "fp32")
    weight = gemv.inputs(n=9, k=512)["weight"]
    ours = gemv.dispatcher.reference(weight, np.eye(512, dtype=np.float32)).T
    # gguf rounds to float32.
    np.testing.assert_allclose(ours, dequantize(weight, name), rtol=2**-23, atol=0)


@pytest.mark.parametrize("target", ["emu:gfx942", "emu:sm_80"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_unit_vectors_give_the_weights_of_gguf(target, name, packed):
    gemv = Gemv(name, target, "fp32")
    weight = gemv.inputs(n=16, k=256)["weight"]
    ours = gemv.run({"weight": weight, "x": np.eye(256, dtype=np.float32)}, packed).T
    np.testing.assert_allclose(ours, dequantize(weight, name), rtol=2**-23, atol=0)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q8_0"])
def test_real_weights_give_what_gguf_dequantizes_to(layer12, name):
    weight, x = layer12[f"k_proj_{name}"], layer12["norm_out"][:8]
    gemv = Gemv(name, "emu:gfx942", "fp32")
    truth = x.astype(np.float64) @ dequantize(weight, name).T
    np.testing.assert_allclose(gemv.run({"weight": weight, "x": x.astype(np.float32)}), truth, atol=2e-5)


@pytest.mark.parametrize(("name", "loss"), [("q4_0", 0.1), ("q4_1", 0.1), ("q8_0", 0.007)])
def test_real_weights_give_the_keys_of_the_model(target, layer12, name, loss):
    """`loss` is what the quantization costs: steps of about a third, or a fiftieth, of a typical weight."""
    inputs = {"weight": layer12[f"k_proj_{name}"], "x": layer12["norm_out"][:24]}
    keys = layer12["k_before_rope"].reshape(150, 192)[:24].astype(np.float32)
    for packed in (False, True):
        ours = Gemv(name, target).run(inputs, packed).astype(np.float32)
        assert np.linalg.norm(ours - keys) < loss * np.linalg.norm(keys)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("kind", ["int8", "dot"])
def test_rows_of_ones(any_target, kind):
    gemv = Gemv(kind, any_target, "fp32")
    for k in (1, 33, 64, 65, 1024):
        x = np.ones(k, np.int8 if kind == "dot" else np.float32)
        assert gemv.run({"weight": np.ones((3, k), np.int8), "x": x}).tolist() == [k] * 3


@pytest.mark.parametrize("x_type", [np.int8, np.uint8])
@pytest.mark.parametrize("weight_type", [np.int8, np.uint8])
def test_integer_sums_are_exact(target, weight_type, x_type):
    rng = np.random.default_rng(1)
    weight = rng.integers(0, 256, (5, 300), np.uint8).view(weight_type)
    x = rng.integers(0, 256, (1, 300), np.uint8).view(x_type)
    gemv = Gemv("dot", target, "fp32")
    assert np.array_equal(gemv.run({"weight": weight, "x": x}), x.astype(int) @ weight.T)

    for a, b in [(0, 128), (128, 0), (128, 128)]:
        y = gemv.run({"weight": weight, "x": x, "weight_zero_point": a, "input_zero_point": b})
        assert np.array_equal(y, (x.astype(int) - b) @ (weight.astype(int) - a).T)

    zeros, scales = weight[:, 0], np.float32([1, -2, 0.5, 4, 0.25])
    affine = {"weight_zero_point": zeros, "weight_scale": scales, "input_zero_point": 7, "input_scale": 0.5}
    sums = (x.astype(int) - 7) @ (weight.astype(int) - zeros[:, None]).T
    assert np.array_equal(gemv.run({"weight": weight, "x": x, **affine}), sums * scales * 0.5)


def test_integer_sums_are_exact_beyond_32_bits(target):
    half = 1_200_000
    weight = np.full((2, 2 * half + 3), -128, np.int8)
    x = np.full(2 * half + 3, -128, np.int8)
    x[-3:], weight[:, -3:] = (1, 1, 1), (1, 2, 4)
    weight[1, half:-3] = 127
    gemv = Gemv("dot", target, "fp32")
    # The second row climbs to 2e10, and the zero point brings it back to a number that float32 holds.
    sums = gemv.run({"weight": weight, "x": x}, packed=True)
    assert sums.tolist() == [np.float32(2 * half * 2**14 + 7), np.float32(half * 128 + 7)]
    weight[1, half:-3] = 126
    assert gemv.run({"weight": weight, "x": x, "weight_zero_point": -1}, packed=True)[1] == 10


@pytest.mark.parametrize("kind", ["int8", "dot"])
def test_each_form_of_scale_and_zero_point(target, kind):
    gemv = Gemv(kind, target)
    inputs = gemv.inputs(n=20, k=96, m=5, weight_type="uint8")
    plain = {"weight": inputs["weight"], "x": inputs["x"]}
    names = [("weight", 20), ("input", 5)][: 2 if kind == "dot" else 1]
    for prefix, count in names:
        scale, zero = f"{prefix}_scale", f"{prefix}_zero_point"
        want = gemv.run(plain | {scale: 0.25, zero: 100})
        assert not np.array_equal(want, gemv.run(plain))
        for shape, scale_type, zero_type in [
            ((), np.float32, np.int32),
            ((1,), ml_dtypes.bfloat16, np.uint8),
            ((count,), np.float32, np.int8),
            ((count, 1), ml_dtypes.bfloat16, np.int32),
        ]:
            tensors = {scale: np.full(shape, 0.25, scale_type), zero: np.full(shape, 100, zero_type)}
            assert np.array_equal(gemv.run(plain | tensors), want)
        spread = np.linspace(-32768, 32768, 2 * count)
        gemv.run(plain | {scale: spread.astype(np.float32)[::-2], zero: spread.astype(np.int32)[::2]})


@pytest.mark.one_in(2)
@pytest.mark.parametrize("data_type", ["bf16", "fp16", "fp32"])
def test_a_floating_point_x_is_used_as_it_is(any_target, data_type):
    """Every bit of it comes through an identity matrix, subnormal float16 values included."""
    rng = np.random.default_rng(2)
    exponents = rng.integers(-24, 15, 64) if data_type == "fp16" else rng.integers(-90, 120, 64)
    x = (rng.uniform(-2, 2, 64) * 2.0**exponents).astype(DATA_TYPES[data_type])
    y = Gemv("int8", any_target, data_type).run({"weight": np.eye(64, dtype=np.int8), "x": x})
    rtol = 0 if adds_exactly(any_target) else 2**-22
    np.testing.assert_allclose(y.astype(np.float64), x.astype(np.float64), rtol=rtol, atol=0)


@pytest.mark.parametrize(("data_type", "big"), [("bf16", 256), ("fp16", 2048)])
def test_sums_have_32_bits_and_round_once_to_even(target, data_type, big):
    weight = np.int8([[1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]])
    x = np.array([big, 1, 1, 1], DATA_TYPES[data_type])
    y = Gemv("int8", target, data_type).run({"weight": weight, "x": x})
    assert y.tolist() == [big, big + 2, big + 4]


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_a_nan_or_an_infinity_spoils_its_own_vector_alone(target, kind):
    gemv = Gemv(kind, target)
    inputs = gemv.inputs(m=8)
    inputs["x"][1, -1], inputs["x"][6, 0] = np.inf, np.nan
    for packed in (False, True):
        spoiled = np.isnan(gemv.run(inputs, packed).astype(np.float32))
        assert spoiled[[1, 6]].all() and spoiled.sum() == 2 * 37


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_extreme_scales(target, name):
    gemv, format = Gemv(name, target), FORMATS[name]
    inputs = gemv.inputs(n=5)
    blocks = inputs["weight"].reshape(5, -1, format.block_bytes)
    for at in format.halves:
        blocks[..., at : at + 2] = np.float16([0, 2**-24, -65504, np.nan, 1]).view(np.uint8).reshape(5, 1, 2)
    for packed in (False, True):
        y = gemv.run(inputs, packed).astype(np.float32)
        assert (
            y[0] == 0 and 0 < abs(y[1]) < 1 and abs(y[2]) > 65504 and np.isnan(y).tolist() == [0, 0, 0, 1, 0]
        )


def test_zero_points_beyond_their_range_give_nan_on_the_hot_path(target, monkeypatch):
    # Host arrays would be read and refused, unlike a GPU's.
    monkeypatch.setattr("dispatcher.ops.gemv.op.check_zero_points", lambda *_: None)
    wild = np.int32([0, 2**31 - 1])
    ones = np.ones((2, 16), np.int8)
    inputs = {"weight": ones, "x": ones, "weight_zero_point": wild, "input_zero_point": wild}
    gemv = Gemv("dot", target, "fp32").dispatcher
    y = to_host(gemv(**{name: on_target(value, target) for name, value in inputs.items()}))
    np.testing.assert_array_equal(y, [[16, np.nan], [np.nan, np.nan]])
