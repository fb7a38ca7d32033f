"""Bad input gets an error that says what came and what was expected."""

import numpy as np
import pytest
from pydantic import ValidationError

from dispatcher import GemvConfig, InputError
from tests.ops.gemv.helpers import Gemv

TARGET = "emu:sm_80"


def blocks(*shape):
    return np.zeros(shape, np.uint8)


def floats(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("q4_0", {"weight": blocks(4, 325)}, "325 bytes in a row; expected a multiple of 18"),
        ("q6_k", {"weight": blocks(4, 144)}, "144 bytes in a row; expected a multiple of 210"),
        ("q4_0", {"weight": blocks(4, 360)}, "x has length 576; expected 640.* K = 576 takes 324 bytes"),
        ("q4_0", {"x": floats(575)}, "x has length 575; expected 576.* a multiple of 32"),
        ("int8", {"x": floats(2, 5)}, "x has length 5; expected 576"),
        ("q4_0", {"weight": blocks(324)}, r"weight has shape \(324,\); expected \[N, bytes\]"),
        ("q4_0", {"weight": floats(4, 324)}, "weight has dtype float32; expected uint8"),
        ("int8", {"weight": floats(4, 576)}, "weight has dtype float32; expected int8 or uint8"),
        ("q4_0", {"weight": [1, 2]}, "weight is list"),
        ("q4_0", {"x": floats()}, r"expected \[\.\.\., 576\]"),
        ("q4_0", {"x": np.zeros(576, np.float16)}, "x has dtype float16; expected float32"),
        ("q4_0", {"x": blocks(576)}, "x has dtype uint8; expected float32"),
        ("q4_0", {"weight_scale": 2.0}, "weight_scale"),
        ("int8", {"input_scale": 2.0}, "input_scale is for an int8 or uint8 x"),
        ("int8", {"input_zero_point": 0}, "input_zero_point is for an int8 or uint8 x"),
        (
            "dot",
            {"weight_scale": floats(36)},
            r"weight_scale has shape \(36,\); expected a scalar, or \[37\]",
        ),
        ("dot", {"input_scale": floats(576)}, r"\[1\]: one for each vector of x"),
        ("dot", {"weight_scale": np.zeros(37)}, "weight_scale has dtype float64; expected float32"),
        ("dot", {"weight_scale": float("nan")}, "expected a finite number"),
        ("dot", {"weight_zero_point": 1.5}, "weight_zero_point is float 1.5; expected an integer"),
        ("dot", {"weight_zero_point": floats(37)}, "expected int32 or int8 or uint8"),
        ("dot", {"input_zero_point": 40000}, "from -32768 to 32768"),
        ("dot", {"weight_zero_point": np.full(37, -(2**31), np.int32)}, "is -2147483648; expected"),
        ("dot", {"out": floats(36)}, "36"),
    ],
)
def test_bad_arguments(kind, changes, message):
    gemv = Gemv(kind, TARGET, "fp32")
    with pytest.raises(InputError, match=message):
        gemv.dispatcher.run(**gemv.inputs() | changes)


def test_packing_checks_its_weight_and_remembers_it():
    q4_0, q4_k = Gemv("q4_0", TARGET, "fp32").dispatcher, Gemv("q4_k", TARGET, "fp32").dispatcher
    with pytest.raises(InputError, match="expected a multiple of 18"):
        q4_0.pack(blocks(4, 20))
    packed = q4_0.pack(blocks(4, 144))
    with pytest.raises(InputError, match="packed as 'gemv/v2/q4_0/4x256'; expected 'gemv/v2/q4_k/NxK"):
        q4_k(packed, floats(256))
    with pytest.raises(InputError, match="x has length 224; expected 256"):
        q4_0(packed, floats(224))


def test_a_packed_weight_is_no_other_argument():
    gemv = Gemv("dot", TARGET)
    weight, x = blocks(1, 16), blocks(1, 16)
    packed = gemv.dispatcher.pack(weight)
    with pytest.raises(InputError, match="x is a packed weight"):
        gemv.dispatcher(weight, packed)
    with pytest.raises(InputError, match="weight_zero_point has shape"):
        gemv.dispatcher(weight, x, weight_zero_point=packed)


@pytest.mark.parametrize("fields", [{"weight_format": "iq2_xs"}, {"data_type": "int8"}, {"group_size": 32}])
def test_bad_configs(fields):
    with pytest.raises(ValidationError, match=next(iter(fields))):
        GemvConfig(**fields)


@pytest.mark.parametrize(
    ("kind", "sizes", "message"),
    [
        ("q4_k", {"k": 576}, "k: Input should be a multiple of 256, not 576"),
        ("q4_0", {"x_type": "int8"}, "has no size 'x_type'"),
        ("dot", {"x_type": "int4"}, "expected one of: int8, uint8, float"),
        ("dot", {"n": -1}, "n: Input should be greater than or equal to 0"),
    ],
)
def test_bad_sample_sizes(kind, sizes, message):
    with pytest.raises(InputError, match=message):
        Gemv(kind, TARGET).inputs(**sizes)
