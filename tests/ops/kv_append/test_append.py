"""The append on every kind of cache, its errors, and the hot path's answer to wrong values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dispatcher import (
    InputError,
    KvAppendConfig,
    MismatchError,
    RopeConfig,
    capture,
    setup_dispatcher,
    validate,
)
from dispatcher.core.plugins.targets import get_device
from dispatcher.ops.kv_append.op import KvAppendOp
from dispatcher.testing.forms import awkward_view
from dispatcher.validation.suite import Suite
from tests.support import on_target, planted, to_host

FP8 = {"data_type": "bf16", "kv_data_type": "fp8", "hdim": 64, "style": "half"}
PAGED = {"page_size": 4, "packed": True}
PLACES = [{"placed_by": by} for by in ("seqlens_k", "positions", "both", "neither")]
CASES = {
    "fp8": (
        FP8,
        [*PLACES, *(PAGED | each for each in PLACES), {"kv_scales": "number"}, {"kv_scales": "none"}],
    ),
    "partial": (
        {"hdim": 80, "hdim_v": 24, "rotary_dim": 32, "layout": "bhsd"},
        [{}, {"page_size": 16}, PAGED],
    ),
    "tables": ({"style": "half", "hdim": 20}, [{"angles": "tables"} | each for each in PLACES]),
    "frequencies": (
        {"data_type": "fp32", "hdim": 64},
        [{"angles": "inv_freq", "inplace": True, "nhead_q": 1}],
    ),
    "no rope": ({"rope": False, "hdim": 7, "kv_data_type": "fp8"}, [{}, {"placed_by": "positions"}]),
    "empty": (FP8, [{"batch": 0}, {"seqlen_q": 0}, {"nhead_k": 0}, {"nhead_q": 0}, PAGED | {"seqlen_q": 0}]),
}


def sample(fields, **sizes):
    return KvAppendOp().sample_inputs(KvAppendConfig(**fields), np.random.default_rng(0), **sizes)


def placed(inputs, target):
    return {name: on_target(value, target) for name, value in inputs.items()}


@pytest.mark.one_in(5)
@pytest.mark.parametrize(("fields", "cases"), CASES.values(), ids=CASES)
def test_right(target, fields, cases):
    append = setup_dispatcher(KvAppendConfig(**fields), target)
    for sizes in cases:
        inputs = placed(sample(fields, **sizes), target)
        *_, k_cache, v_cache = append.run(**inputs, check="full").output
        assert k_cache is inputs["k_cache"] and v_cache is inputs["v_cache"]


def test_views_of_any_strides(target):
    inputs = {name: awkward_view(x) for name, x in sample(FP8, **PAGED, angles="tables").items()}
    setup_dispatcher(KvAppendConfig(**FP8), target).run(**placed(inputs, target), check="full")


def test_the_reference_is_rope_and_an_assignment():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 3, 2, 8)).astype(np.float16)
    pool = np.ones((5, 2, 4, 2, 8), np.float16)  # The pages of K and V alternate.
    table, lengths = np.int32([[4, 1], [2, -1]]), np.int32([6, 3])
    got = setup_dispatcher(KvAppendConfig(hdim=8), "emu").reference(
        q, k, v, pool[:, 0], pool[:, 1], lengths, table
    )
    q, k = setup_dispatcher(RopeConfig(hdim=8), "emu").reference(q, k, np.int32([[3, 4, 5], [0, 1, 2]]))
    caches = np.ones((2, 5, 4, 2, 8))
    caches[:, [[4, 1, 1], [2, 2, 2]], [[3, 0, 1], [0, 1, 2]]] = k, v
    for each, expected in zip(got, (q, *caches), strict=True):
        assert_allclose(each, expected)


def wrong(inputs, name, index, value):
    inputs[name][index] = value
    return inputs


def small(**sizes):
    """Three sequences of two new tokens, each in a page of its own."""
    inputs = sample(FP8, seqlen_q=2, seqlen_k=8, page_size=4, **sizes)
    inputs["block_table"] = np.arange(6, dtype=np.int32).reshape(3, 2)
    if "cu_seqlens_q" in inputs:
        inputs["cu_seqlens_q"] = np.int32([0, 2, 4, 6])
    if "positions" in inputs:
        return inputs | {"positions": np.int64([[1, 2]] * 3)}
    return inputs | {"seqlens_k": np.int32([3, 3, 3])}


# The sizes, the change, the tokens that then have no place, and what `run` says.
OUTSIDE = {
    "too long": ({}, ("seqlens_k", 1, 9), [2, 3], r"seqlens_k\[1\] is 9; expected 2 to 8"),
    "too short": ({}, ("seqlens_k", 1, 1), [2, 3], r"seqlens_k\[1\] is 1; expected 2 to 8"),
    "wild length": ({}, ("seqlens_k", 0, -(2**31)), [0, 1], r"seqlens_k\[0\]"),
    "no page": ({}, ("block_table", (2, 0), -1), [4, 5], r"block_table\[2, 0\] is -1; expected 0 to 5"),
    "past the pool": ({}, ("block_table", (0, 0), 6), [0, 1], r"block_table\[0, 0\] is 6"),
    "position": ({"placed_by": "positions"}, ("positions", (1, 1), 8), [3], r"positions\[1, 1\] is 8"),
    "wide position": ({"placed_by": "positions"}, ("positions", (0, 1), 2**32), [1], "expected 0 to 7"),
    "offset": ({"packed": True}, ("cu_seqlens_q", 3, 7), [4, 5], "cu_seqlens_q runs from 0 to 7"),
    "falling offsets": ({"packed": True}, ("cu_seqlens_q", 1, 5), range(6), "cu_seqlens_q"),
}


@pytest.mark.parametrize(("sizes", "change", "lost", "message"), OUTSIDE.values(), ids=OUTSIDE)
def test_a_token_with_no_place(target, monkeypatch, sizes, change, lost, message):
    append, inputs = setup_dispatcher(KvAppendConfig(**FP8), target), wrong(small(**sizes), *change)
    with pytest.raises(InputError, match=message):
        append.run(**placed(inputs, target))
    q_right, *caches = to_host(append(**placed(small(**sizes), target)))
    for cache, name in zip(caches, ("k_cache", "v_cache"), strict=True):
        for token in lost:
            at = token // 2 * 2, 1 + token % 2
            cache[at] = inputs[name][at]
    q_right.reshape(6, -1)[list(lost)] = np.nan
    monkeypatch.setattr(append.op, "check_values", lambda *_: None)  # As for tensors on a device.
    for got, expected in zip(to_host(append(**placed(inputs, target))), (q_right, *caches), strict=True):
        assert_array_equal(got.astype(np.float32), expected.astype(np.float32))


def test_the_head_size_has_attentions_name_too():
    assert KvAppendConfig(hdim_q=64) == KvAppendConfig(hdim=64)


def test_wrong_arguments_change_nothing():
    append, inputs = setup_dispatcher(KvAppendConfig(**FP8), "emu"), small()
    before = inputs["k_cache"].tobytes()
    tables = dict.fromkeys(("cos", "sin"), np.ones((2, 32), np.float32))
    for change, message in (
        ({"q": None, "inplace": True}, "inplace came without q"),
        ({"v_cache": None}, "v_cache is missing"),
        ({"v_cache": inputs["k_cache"]}, "k_cache is written and overlaps v_cache"),
        (
            {"k_cache": inputs["k_cache"].astype(np.float16)},
            "k_cache has dtype float16; expected float8_e4m3fn",
        ),
        ({"v": inputs["v"][:, :1]}, r"v has shape \(3, 1, 3, 64\); expected \[3, 2, 3, 64\]"),
        ({"block_table": np.int32([[0, 1], [2, 3], [0, 5]])}, "two new tokens go to row 1 of page 0"),
        ({"block_table": None}, r"k_cache has shape \(6, 4, 3, 64\); expected \[3, room"),
        ({"k_scale": 0.0}, "k_scale is float 0.0"),
        ({"v_scale": np.float32([1, -1, 1])}, r"v_scale\[1\] is -1.0"),
        (tables, "cos and sin have 2 rows; expected one for position 2"),
    ):
        with pytest.raises(InputError, match=message):
            append.run(**inputs | change)
    assert inputs["k_cache"].tobytes() == before
    with pytest.raises(InputError, match="q came, and the config has rope=False"):
        setup_dispatcher(KvAppendConfig(hdim=64, rope=False), "emu").run(**inputs)
    with pytest.raises(ValueError, match="style is set, and rope is false"):
        KvAppendConfig(rope=False, style="half")


# The file, its text and what replaces that, and the cause that the failure names.
FAULTS = {
    "one row early": ("places.h", "length - count + index", "max(length - count + index - 1, 0)", None),
    "angle": ("places.h", "p.positions ? given : key}", "key + 1}", "too high by one"),
    "scale": ("append.cpp", "low / scale, high / scale", "low, high", "scale is ignored"),
    "pairing": ("append.cpp", "kHalfSplit ?", "!kHalfSplit ?", None),
    "V unwritten": ("append.cpp", "move<kV>(", "if (false) move<kV>(", None),
    "spare tokens": ("places.h", "{Place::kSpare}", "{Place::kInside}", None),
}


@pytest.mark.one_in(6, start=1)
@pytest.mark.parametrize(("file", "old", "new", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_rejected(file, old, new, cause):
    faulty = planted("kv_append/portable", f"kv_append/{file}", old, new)
    for check in ("full", "sample"):
        with pytest.raises(MismatchError, match=cause):
            setup_dispatcher(KvAppendConfig(**FP8), "emu", faulty).run(**sample(FP8, **PAGED), check=check)


def test_a_stray_write_is_found_in_a_large_cache(target, monkeypatch):
    monkeypatch.setattr("dispatcher.core.call.dispatcher.screening_gpu", lambda *_: get_device(target))
    append, inputs = (
        setup_dispatcher(KvAppendConfig(**FP8), target),
        sample(FP8, seqlen_k=700, nhead_k=1, **PAGED),
    )
    outputs = append(**{name: x.copy() for name, x in inputs.items()})
    check = append.verify(outputs, **inputs, check="sample", seed=0)
    assert check.passed and check.screened == 1 and check.coverage < 0.2
    outputs[2].view(np.uint8)[333, 2, 0, 5] ^= 1
    assert append.verify(outputs, **inputs, check="sample", seed=0).worst_index == (333, 2, 0, 5)
    with pytest.raises(InputError, match="v_cache is the output itself; expected a copy of it from before"):
        append.verify(outputs, **inputs | {"v_cache": outputs[2]})


def test_a_capture_holds_what_the_call_overwrote(tmp_path, no_workers):
    append, inputs = setup_dispatcher(KvAppendConfig(**FP8), "emu"), sample(FP8, **PAGED, inplace=True)
    before = {name: inputs[name].copy() for name in ("q", "k_cache", "v_cache")}
    with capture(tmp_path) as calls:
        append(**inputs)
    (case,) = Suite(calls.suite)
    assert all(case.arguments()[name].tobytes() == old.tobytes() for name, old in before.items())
    mine = sample(FP8, **PAGED, inplace=True)
    for suite in (calls.suite, [{"config": append.config, "inputs": mine}]):
        assert validate(suite, ["emu:gfx942", "emu:sm_80"]).passed
    assert all(mine[name].tobytes() == old.tobytes() for name, old in before.items())
