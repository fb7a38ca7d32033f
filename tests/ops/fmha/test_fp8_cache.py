"""K and V in fp8, with their scales."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dispatcher import FmhaKernelConfig, InputError
from dispatcher.plugin import DATA_TYPES
from tests.ops.fmha.inputs import on_cpu, same_bits, sample
from tests.support import shifted

FP8 = DATA_TYPES["fp8"]
FIELDS = {"kv_data_type": "fp8", "data_type": "bf16", "mask": "bottom_right"}
DECODE = {"nhead_q": 6, "nhead_k": 2, "seqlen_q": 1, "seqlens_k": [300, 0, 33], "num_splits": 2}
PREFILL = {"batch": 1, "nhead_q": 2, "nhead_k": 2, "seqlen_q": 130, "seqlen_k": 200}
PACKED = {"nhead_q": 2, "nhead_k": 1, "seqlens_q": [130, 0, 1], "seqlens_k": [130, 5, 200]}

CASES = {
    "decode": ({}, [DECODE, DECODE | {"kv_scales": "number"}, DECODE | {"kv_scales": "none"}]),
    "paged": ({"hdim_q": 128}, [DECODE | {"page_size": 16}, PACKED | {"page_size": 24}]),
    "fp16": ({"data_type": "fp16", "hdim_q": 96, "layout": "bshd"}, [DECODE, PREFILL, PACKED]),
    "wide": ({"hdim_q": 256, "hdim_v": 192}, [DECODE | {"num_splits": 1}, PREFILL]),
    "ragged": ({"hdim_q": 72, "hdim_v": 7}, [DECODE]),
    "column-major": ({"vlayout": "c"}, [DECODE, PREFILL | {"seqlen_k": 208}]),
    "modified": (
        {"softcap": 9.0, "window_left": 70, "dropout": True},
        [sizes | {"bias": "additive", "alibi_slopes": True, "sinks": True} for sizes in (PREFILL, DECODE)],
    ),
}


@pytest.mark.one_in(len(CASES))
@pytest.mark.parametrize(("fields", "cases"), CASES.values(), ids=CASES)
def test_right(engine, fields, cases):
    fmha = engine.setup(**FIELDS | fields)
    engine.run_each(fmha, [sample(fmha.config, **sizes) for sizes in cases])


def test_the_reference_is_attention_on_the_true_values():
    fmha, plain = on_cpu(**FIELDS, hdim_q=16), on_cpu(data_type="fp32", mask="bottom_right", hdim_q=16)
    inputs = sample(fmha.config, seqlen_q=3, seqlen_k=9)
    true = {name: inputs[name].astype(np.float32) * inputs[f"{name}_scale"][:, None, None] for name in "kv"}
    assert_allclose(fmha.reference(**inputs), plain.reference(inputs["q"].astype(np.float32), **true))


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_the_check_notices_another_heads_scale(name):
    fmha = on_cpu(**FIELDS, hdim_q=16)
    inputs = sample(fmha.config, seqlen_q=3, seqlen_k=40)
    assert not fmha.verify(fmha.reference(**inputs | {name: inputs[name][:1]}), **inputs).passed
    ignored = fmha.verify(fmha.reference(**inputs | {name: 1.0}), **inputs)
    assert f"{name} is ignored" in str(ignored)


@pytest.mark.one_in(2)
def test_every_byte_is_read_as_ocp_has_it(engine):
    """With one key, the output is its value."""
    fmha = engine.setup(**FIELDS)
    v = np.arange(256, dtype=np.uint8).view(FP8).reshape(4, 1, 1, 64)
    q = np.zeros(v.shape, fmha.config.dtype)
    out, _ = engine.run(fmha, {"q": q, "k": np.zeros_like(v), "v": v, "v_scale": 0.5})
    np.testing.assert_array_equal(out.astype(np.float32), v.astype(np.float32) / 2)


@pytest.mark.one_in(2)
def test_scales_of_any_form_and_views_of_any_alignment(engine):
    fmha = engine.setup(**FIELDS)
    inputs = sample(fmha.config, **DECODE, kv_scales="number")
    one = np.float32([inputs["k_scale"]])
    forms = [{}, {"k_scale": one}, {"k_scale": one.reshape(())}, {"k_scale": one.repeat(4)[::2]}]
    first, *others = engine.run_each(fmha, [inputs | form for form in forms])
    assert all(same_bits(other, first) for other in others)
    engine.run_each(fmha, [inputs | {"k_scale": -0.05}, inputs | {"k": shifted(inputs["k"], np.nan)}])


@pytest.mark.one_in(2, start=2)
def test_a_hidden_nan_takes_no_part(engine):
    fmha = engine.setup(**FIELDS)
    inputs = sample(fmha.config, **DECODE | {"seqlen_q": 2, "seqlens_k": [300]})
    inputs["v"][:, :, -1] = np.nan
    out, _ = engine.run(fmha, inputs)
    assert np.isnan(out[:, :, 1]).all() and not np.isnan(out[:, :, 0]).any()


def test_wrong_arguments():
    fmha = on_cpu(**FIELDS, hdim_q=16)
    inputs = sample(fmha.config, seqlen_q=1, seqlen_k=4)
    for change, message in (
        ({"k": inputs["k"].astype(fmha.config.dtype)}, "k has dtype bfloat16; expected float8_e4m3fn"),
        ({"k_scale": np.ones(4, np.float32)}, r"k_scale has shape \(4,\); expected \[2\]"),
        ({"v_scale": np.ones(2)}, "v_scale has dtype float64"),
        ({"v_scale": float("nan")}, "v_scale is float nan"),
    ):
        with pytest.raises(InputError, match=message):
            fmha.run(**inputs | change)
    plain = on_cpu(hdim_q=16)
    with pytest.raises(InputError, match="k_scale came, and the config has no fp8 cache"):
        plain.run(**sample(plain.config), k_scale=2.0)
    with pytest.raises(InputError, match="an fp8 cache does not give"):
        fmha.op.gradient(fmha.config, inputs, ["q"], False)


@pytest.mark.parametrize(("data_type", "kv_data_type"), [("fp32", "fp8"), ("fp16", "bf16")])
def test_types_that_do_not_go_together(data_type, kv_data_type):
    with pytest.raises(ValueError, match="kv_data_type"):
        FmhaKernelConfig(data_type=data_type, kv_data_type=kv_data_type)
    assert not FmhaKernelConfig(data_type=data_type, kv_data_type=data_type).fp8_cache
