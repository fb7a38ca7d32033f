"""The check rejects faults planted in the kernels, and accepts other correct arithmetic."""

import numpy as np
import pytest

from dispatcher import MismatchError
from dispatcher.ops.common.quantized.formats import FORMATS
from tests.ops.gemv.helpers import GGUF_FORMATS, Gemv
from tests.support import planted

SMALL, SUPER, MATRIX = "formats/small_blocks.h", "formats/super_blocks.h", "gemv/matrix.cpp"
FAULTS = {
    "a wrong zero": ("q4_0", SMALL, "kOffset ? 0 : 8", "kOffset ? 0 : 7"),
    "swapped nibbles": ("q4_0", SMALL, "8, quarter / 2)", "8, 1 - quarter / 2)"),
    "lost top bits of a scale": ("q4_k", SUPER, "own >> 2 & 0x30303030u", "own >> 2 & 0x10101010u"),
    "unsigned scales": ("q6_k", SUPER, "float(i8(byte", "float(u8(byte"),
    "no offsets": ("q4_1", MATRIX, "if (Format::kHasOffset)", "if (false)"),
    "a dropped wave": ("q8_0", MATRIX, "wave < p.split ?", "wave < p.split && wave != 2 ?"),
    "an unwritten row": ("q8_0", MATRIX, "row >= p.rows ||", "row >= p.rows - 1 ||"),
    "x cut to 8 bits": (
        "q4_0",
        "tile/thin.h",
        "take_terms(x[0], x[kSecond])",
        "&term == b ? take_terms(x[0], x[kSecond]) : 0",
    ),
    "x not zero past its end": ("int8", "gemv/inputs.h", "k < length_ ? -1 : 0", "-1"),
    "no product of zero points": ("dot", "gemv/common.h", "u64(p.length) * a * b", "0"),
    "a sum off by one": ("dot", "gemv/common.h", "f64(sum)", "f64(sum + 1)"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_rejected(target, fault):
    kind, file, old, new = FAULTS[fault]
    variant = planted("gemv/dot" if kind == "dot" else "gemv/matrix", file, old, new)
    sound, faulty = Gemv(kind, target, "fp32"), Gemv(kind, target, "fp32", variant)
    sound.run(sound.inputs())
    with pytest.raises(MismatchError):
        faulty.run(sound.inputs())


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_a_plain_float32_product_passes(name):
    gemv = Gemv(name, "emu:sm_80", "fp32")
    inputs = gemv.inputs(k=8192)
    inputs["x"] = np.abs(inputs["x"]) + 100
    weights = FORMATS[name].terms(inputs["weight"])[0].astype(np.float32)
    assert gemv.dispatcher.verify(np.cumsum(weights * inputs["x"], axis=1)[:, -1], **inputs).passed


@pytest.mark.parametrize("sizes", [{}, {"m": 3}, {"m": 500}])
@pytest.mark.parametrize("kind", ["q4_0", "dot"])
def test_a_sample_finds_a_nan_anywhere(kind, sizes):
    gemv = Gemv(kind, "emu:sm_80", "fp32")
    inputs = gemv.inputs(n=3000, k=32, **sizes)
    y = gemv.dispatcher.reference(**inputs).astype(np.float32)
    check = gemv.dispatcher.verify(y, **inputs, check="sample", seed=0)
    assert check.passed and check.coverage < 0.03
    index = tuple(extent * 2 // 3 for extent in y.shape)
    y[index] = np.nan
    check = gemv.dispatcher.verify(y, **inputs, check="sample", seed=0)
    assert not check.passed and check.worst_index == index


@pytest.mark.parametrize("kind", ["int8", "q8_0"])
def test_a_subnormal_x_passes_where_the_matrix_unit_aligns_it_as_a_normal_one(any_target, kind):
    codes = np.random.default_rng(0).choice(np.int8([-64, 64]), (256, 32))
    x = np.full(32, 2.0**-24, np.float16)
    if kind == "int8":
        inputs = {"weight": codes, "weight_scale": 1024.0}
    else:
        inputs = {
            "weight": np.hstack([np.full((256, 1), 1024, np.float16).view(np.int8), codes]).view(np.uint8)
        }
    y = Gemv(kind, any_target, "fp16").run(inputs | {"x": x})
    np.testing.assert_allclose(y, codes.sum(axis=1) * 2.0**-14, rtol=2**-10, atol=2**-12)


@pytest.mark.parametrize("kind", ["int8", "q8_0", "q4_1"])
def test_only_a_sum_that_overflows_float32_excuses_a_nan(target, kind):
    gemv = Gemv(kind, target, "fp32")
    inputs = gemv.inputs(n=8, k=64, m=3)
    if kind == "int8":
        inputs["weight_scale"] = 2.0**-20
    else:
        blocks = inputs["weight"].reshape(8, 2, -1)
        for at in FORMATS[kind].halves:
            blocks[..., at : at + 2] = np.float16([2.0**-20]).view(np.uint8)
    # The codes meet x before their scale does, so the second vector overflows though its result would fit.
    inputs["x"] = np.float32([[1], [3e38], [1e32]]).repeat(64, axis=1)
    y = gemv.run(inputs)
    assert np.isfinite(gemv.dispatcher.reference(**inputs)).all()
    assert np.isnan(y).all(axis=1).tolist() == [False, True, False]
    y[2, 5] = np.nan
    check = gemv.dispatcher.verify(y, **inputs)
    assert (check.failures, check.worst_index, check.unbounded) == (1, (2, 5), 8)
