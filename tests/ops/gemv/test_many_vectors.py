"""The kernels for many vectors: their routing, their edges, and the check of their rounding."""

from contextlib import nullcontext

import numpy as np
import pytest
from dispatcher_emu import sanitize

from dispatcher import MismatchError, UnsupportedError
from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.ops.gemv.gemm import HopperGemm, PortableGemm
from dispatcher.ops.gemv.gemm_tuning import HOPPER, INTEGER, PORTABLE
from dispatcher.ops.gemv.integer_gemm import MAX_LENGTH, IntegerGemm
from dispatcher.plugin import DATA_TYPES, get_architecture
from tests.ops.gemv.helpers import Gemv, dequantize
from tests.ops.gemv.test_views import VIEWS
from tests.support import compile_cleanly, planted

SM_90 = get_architecture("sm_90")
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
HOPPERS = ["emu:sm_90", GPU]
WEIGHTS = "gemv/gemm/weights.h"


def tile_name(tuning):
    return "-".join(str(getattr(tuning, name, 1)) for name in ("vectors", "rows", "parts"))


def hopper(target, kind, data_type="bf16", tuning=None):
    gemv = Gemv(kind, target, data_type, HopperGemm(tuning))
    if gemv.dispatcher.explain().arch != "sm_90":
        pytest.skip("needs Hopper")
    return gemv


@pytest.mark.parametrize(
    ("arch", "kind", "data_type", "packed", "sizes", "variant"),
    [
        ("sm_90", "q4_0", "bf16", True, {"m": 8}, "matrix"),
        ("sm_90", "q4_0", "bf16", True, {"m": 9}, "hopper"),
        ("sm_90", "q4_0", "bf16", False, {"m": 24}, "matrix"),
        ("sm_90", "q4_0", "fp16", False, {"m": 25}, "hopper"),
        ("sm_90", "q4_0", "fp32", True, {"m": 9}, "portable"),
        ("gfx942", "int8", "bf16", True, {"m": 25}, "portable"),
        ("sm_90", "dot", "bf16", True, {"m": 8}, "dot"),
        ("sm_90", "dot", "bf16", False, {"m": 9}, "integer"),
        ("sm_90", "dot", "bf16", False, {"m": 9, "n": 1, "k": MAX_LENGTH + 1}, "dot"),
    ],
)
def test_routing(arch, kind, data_type, packed, sizes, variant):
    gemv = Gemv(kind, f"emu:{arch}", data_type)
    inputs = gemv.inputs(**sizes)
    if packed:
        inputs["weight"] = gemv.dispatcher.pack(inputs["weight"])
    assert gemv.dispatcher.explain(**inputs).variant == variant


def test_a_few_vectors_never_meet_rounded_weights():
    gemv = Gemv("q4_0", "emu:sm_80", variant="portable")
    with pytest.raises(UnsupportedError, match="more than 8 vectors"):
        gemv.run(gemv.inputs(m=8))


@pytest.mark.one_in(len(FORMATS) * 6)
@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_on_each_architecture(any_target, kind):
    turn = FORMATS[kind].index + sum(any_target.encode())
    gemv = Gemv(kind, any_target, ("bf16", "fp16", "fp32")[turn % 3], "portable")
    for n, k, m in [(37, gemv.block, 19), (70, 1280, 29)]:
        gemv.run(gemv.inputs(n=n, k=k, m=m), packed=n == 70)


@pytest.mark.one_in(len(FORMATS), start=4)
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("target", HOPPERS)
def test_each_format_on_hopper(target, kind):
    gemv = hopper(target, kind, ("bf16", "fp16")[FORMATS[kind].index % 2])
    with nullcontext() if target == "cuda" else sanitize():
        gemv.run(gemv.inputs(n=131, k=1024, m=13))
    if target == "cuda":
        gemv.run(gemv.inputs(n=37, k=gemv.block, m=11), packed=True)


@pytest.mark.one_in(100)
@pytest.mark.parametrize("tuning", HOPPER.choices(SM_90), ids=tile_name)
@pytest.mark.parametrize("target", HOPPERS)
def test_each_tile_of_hopper(target, tuning):
    gemv = hopper(target, "q4_0", tuning=tuning)
    # The parts of K are uneven. Without them, a block takes several tiles.
    n, k = (tuning.rows + 6, 256 * tuning.parts + 288) if tuning.parts > 1 else (70 * tuning.rows - 2, 288)
    inputs = gemv.inputs(n=n, k=k, m=tuning.vectors + 9)
    y = gemv.run(inputs, packed=True, check="auto")
    assert target != "cuda" or np.array_equal(gemv.run(inputs, packed=True, check="sample"), y)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["q4_0", "dot"])
@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_each_portable_tile_is_clean(arch, kind):
    known = get_architecture(arch)
    for tuning in INTEGER.choices(known) if kind == "dot" else PORTABLE.choices(known, x="bf16", bits=4):
        gemv = Gemv(kind, f"emu:{arch}", variant=(IntegerGemm if kind == "dot" else PortableGemm)(tuning))
        with sanitize():
            gemv.run(gemv.inputs(n=tuning.rows + 3, k=1312, m=4 * tuning.vectors + 9))


@pytest.mark.parametrize("kind", ["q4_k", "dot"])
def test_a_model_sized_prompt(gpu_target, kind):
    gemv = Gemv(kind, gpu_target)
    inputs = gemv.inputs(n=4096, k=4096, m=4096)
    y = gemv.run(inputs, packed=True, check="auto").copy()
    y[2345, 1234] += np.abs(y.astype(np.float32)).mean() / 4
    check = gemv.dispatcher.verify(y, **inputs)
    assert (check.passed, check.worst_index) == (False, (2345, 1234))


@pytest.mark.one_in(5)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", ["q4_0", "dot", "int8"])
def test_a_view_gives_what_a_copy_gives(target, kind, view):
    gemv = Gemv(kind, target)
    inputs = gemv.inputs(n=38, m=27, k=288 if kind == "q4_0" else 301)
    want = gemv.run(inputs)
    views = {name: VIEWS[view](value) for name, value in inputs.items() if isinstance(value, np.ndarray)}
    assert np.array_equal(gemv.run(inputs | views | {"out": VIEWS[view](np.zeros_like(want))}), want)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("x_type", [np.uint8, np.int8])
@pytest.mark.parametrize("weight_type", [np.uint8, np.int8])
def test_integer_sums_are_exact(target, weight_type, x_type):
    rng = np.random.default_rng(1)
    weight = rng.integers(0, 256, (35, 201), np.uint8).view(weight_type)
    x = rng.integers(0, 256, (19, 201), np.uint8).view(x_type)
    gemv = Gemv("dot", target, "fp32")
    middles = [128 * (each == np.uint8) for each in (weight_type, x_type)]
    for a, b in [middles, (0, 7), (weight[:, :1], x[:, :1])]:
        y = gemv.run({"weight": weight, "x": x, "weight_zero_point": a, "input_zero_point": b})
        assert np.array_equal(y, (x.astype(int) - b) @ (weight.astype(int) - a).T)


def test_the_longest_integer_rows_do_not_overflow(gpu_target):
    lowest = np.full((9, MAX_LENGTH), -128, np.int8)
    assert (Gemv("dot", gpu_target, "fp32", "integer").run({"weight": lowest, "x": lowest}) == 2**30).all()


def test_a_nan_or_an_infinity_spoils_its_own_vector_alone(target):
    gemv = Gemv("q4_0", target)
    inputs = gemv.inputs(m=12, k=1056)
    inputs["x"][1, -1], inputs["x"][10, 0] = np.inf, np.nan
    spoiled = np.isnan(gemv.run(inputs, packed=True).astype(np.float32))
    assert spoiled[[1, 10]].all() and spoiled.sum() == 2 * 37


@pytest.mark.one_in(6)
@pytest.mark.parametrize("data_type", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["q4_0", "q4_1", "q6_k"])
def test_repeated_and_extreme_weights_pass(target, kind, data_type):
    """Their roundings all lean one way. In fp16 the third row overflows, and the second is subnormal."""
    gemv, format = Gemv(kind, target, data_type), FORMATS[kind]
    inputs = gemv.inputs(n=12, k=2048, m=12)
    blocks = inputs["weight"].reshape(12, -1, format.block_bytes)
    blocks[:] = blocks[:, :1]
    for at in format.halves:
        blocks[:4, :, at : at + 2] = np.float16([0, 2**-24, -65504, np.nan]).view(np.uint8).reshape(4, 1, 2)
    inputs["x"][:] = np.linspace(2**-12, 2**-8, 12)[:, None]
    y = gemv.run(inputs, packed=True).astype(np.float32)
    assert np.isnan(y[0, :5]).tolist() == [False, False, data_type == "fp16", True, False]


@pytest.mark.parametrize("data_type", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["q4_0", "q4_k"])
def test_the_check_allows_a_rounding_of_the_weights_and_little_more(kind, data_type):
    gemv, dtype = Gemv(kind, "emu:sm_80", data_type), DATA_TYPES[data_type]
    inputs = gemv.inputs(n=64, k=4096, m=64)
    weights = dequantize(inputs["weight"], kind)

    def passes(weights, vectors=64):
        x = inputs["x"][:vectors]
        y = x.astype(np.float32) @ weights.astype(dtype).astype(np.float32).T
        return gemv.dispatcher.verify(y.astype(dtype), inputs["weight"], x).passed

    assert passes(weights)
    assert data_type == "fp16" or not passes(weights, vectors=8)
    assert not passes(weights * 1.01)
    weights[5, 4000:4008] = 0
    assert not passes(weights)


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    ("kind", "variant", "file", "old", "new"),
    [
        ("q4_0", "portable", "gemv/gemm/sum.cpp", "int part = 0", "int part = 1"),
        ("q4_k", "portable", WEIGHTS, "fma(scale, float(kMiddle), offset)", "offset"),
        ("q4_0", "hopper", "gemv/gemm/hopper.cpp", "+= chunk[e]", "+= i ? chunk[e] : 0"),
        ("dot", "integer", "gemv/gemm/integer.cpp", "steps * kStep - p.length", "0"),
    ],
)
def test_a_planted_fault_is_rejected(kind, variant, file, old, new):
    target = "emu:sm_90" if variant == "hopper" else "emu:sm_80"
    gemv = Gemv(kind, target, variant=planted(f"gemv/{variant}", file, old, new))
    sizes = {"k": 1000, "x_type": "uint8"} if kind == "dot" else {"k": 2048}
    with pytest.raises(MismatchError):
        gemv.run(gemv.inputs(m=12, **sizes), packed=True)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [*FORMATS, "dot"])
def test_no_tile_spills_or_waits_for_each_wgmma(kind):
    gemv = Gemv(kind, "emu:sm_90")
    for kernel in gemv.dispatcher.kernels(SM_90, **gemv.inputs()):
        if instruction := {"gemm_hopper": "wgmma.mma_async", "gemm_integer": "s32.s8.s8"}.get(kernel.entry):
            assert instruction in compile_cleanly(kernel, SM_90).assembly
