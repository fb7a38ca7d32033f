"""Rows of a table, against `gguf`."""

import numpy as np
import pytest

from dispatcher import DequantizeConfig, InputError, MismatchError, Packed, setup_dispatcher
from dispatcher.ops.dequantize.op import DequantizeOp
from dispatcher.plugin import DATA_TYPES, Op
from tests.ops.gemv.helpers import Gemv, dequantize
from tests.support import on_target, planted, shifted, to_host


def lookup_and_inputs(target, name="q4_0", data_type="fp32", variant=None, **sizes):
    lookup = setup_dispatcher(DequantizeConfig(weight_format=name, data_type=data_type), target, variant)
    inputs = lookup.op.sample_inputs(lookup.config, np.random.default_rng(0), **sizes)
    return lookup, inputs["weight"], inputs["indices"]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (3, 1, 7)])
def test_indices_of_any_shape(target, shape):
    lookup, weight, _ = lookup_and_inputs(target)
    indices = np.array(np.random.default_rng(1).integers(0, 37, shape))
    for check in ("full", "sample"):
        rows = lookup.run(on_target(weight, target), on_target(indices, target), check=check).output
        assert np.array_equal(to_host(rows), dequantize(weight, "q4_0")[indices])


@pytest.mark.parametrize("data_type", ["fp16", "bf16"])
def test_a_narrow_type_rounds_what_gguf_gives(target, data_type):
    lookup, weight, indices = lookup_and_inputs(target, "q2_k", data_type, index_type="int32")
    packed = Gemv("q2_k", target).dispatcher.pack(weight)  # As a tied output layer has it.
    rows = lookup.run(packed, on_target(indices, target)).output
    assert np.array_equal(to_host(rows), dequantize(weight, "q2_k")[indices].astype(DATA_TYPES[data_type]))


def test_views(target):
    lookup, weight, indices = lookup_and_inputs(target)
    packed, want = lookup.pack(weight), dequantize(weight, "q4_0")[indices[::-2]]
    tables = [on_target(view, target) for view in (shifted(weight), np.asfortranarray(weight))]
    for table in (*tables, Packed(on_target(shifted(to_host(packed.data)), target), packed.tag)):
        for out in (shifted(np.zeros_like(want)), np.zeros((11, 300), np.float32)[:, 4:292]):
            out = on_target(out, target)
            lookup.run(table, on_target(indices[::-2], target), out=out)
            assert np.array_equal(to_host(out), want)


def test_nothing_is_written_past_the_last_row_or_block(target):
    lookup, weight, indices = lookup_and_inputs(target)
    for table in (on_target(weight, target), lookup.pack(weight)):
        out = on_target(np.full((32, 288), 7, np.float32), target)
        lookup(table, on_target(indices, target), out=out[:21])
        assert (to_host(out)[21:] == 7).all()


def test_an_index_outside_the_table(target, monkeypatch):
    lookup, weight, _ = lookup_and_inputs(target)
    indices = np.array([36, 37, -1, 2**32, -(2**63), 0])
    with pytest.raises(InputError, match=r"indices\[1\] is 37; expected 0 to 36"):
        lookup.run(on_target(weight, target), on_target(indices, target))
    with pytest.raises(InputError, match="expected 0 to 36"):
        lookup(weight, indices)

    monkeypatch.setattr(DequantizeOp, "check_values", Op.check_values)  # As for a GPU's tensors.
    for table in (on_target(weight, target), lookup.pack(weight)):
        rows = to_host(lookup(table, on_target(indices, target)))
        assert np.isnan(rows[1:5]).all()
        assert np.array_equal(rows[[0, 5]], dequantize(weight, "q4_0")[[36, 0]])
    for table in (on_target(weight[:0], target), lookup.pack(weight[:0])):
        assert np.isnan(to_host(lookup(table, on_target(indices, target)))).all()


def test_every_exponent_of_mxfp4(target):
    lookup, weight, _ = lookup_and_inputs(target, "mxfp4", n=256, k=32)
    weight[:, 0] = np.arange(256)
    rows = lookup.run(on_target(weight, target), on_target(np.arange(256), target)).output
    with np.errstate(over="ignore"):
        assert np.array_equal(to_host(rows), dequantize(weight, "mxfp4"))


def test_wrong_arguments():
    lookup, weight, indices = lookup_and_inputs("emu:sm_80")
    wrong = {
        "indices has dtype float64; expected int32 or int64": (weight, indices * 1.0),
        "indices is list": (weight, [1, 2]),
        "indices is missing": (weight,),
        "expected a multiple of 18": (weight[:, 1:], indices),
        "packed as 'gemv/v2/iq4_nl": (Gemv("iq4_nl", "emu").dispatcher.pack(weight), indices),
    }
    for message, arguments in wrong.items():
        with pytest.raises(InputError, match=message):
            lookup(*arguments)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("formats/small_blocks.h", "kOffset ? 0 : 8", "0", "zero point of q4_0 is dropped"),
        ("dequantize/dequantize.cpp", "p.indices[place]", "place", ""),
    ],
)
def test_a_planted_fault_is_rejected(target, file, old, new, cause):
    lookup, *inputs = lookup_and_inputs(target, variant=planted("dequantize/portable", file, old, new))
    with pytest.raises(MismatchError, match=cause or "failed"):
        lookup.run(*inputs)


def test_a_table_beyond_2_gb(gpu_target):
    torch = pytest.importorskip("torch")
    lookup, weight, _ = lookup_and_inputs(gpu_target, "q8_0", n=40, k=4096)
    table = torch.zeros(600_000, weight.shape[1], dtype=torch.uint8, device="cuda")
    table[-40:] = torch.from_numpy(weight)
    for each in (table, lookup.pack(table)):
        rows = lookup(each, torch.arange(len(table), device="cuda", dtype=torch.int32))
        assert np.array_equal(to_host(rows[-40:]), dequantize(weight, "q8_0")) and not rows[:-40].any()
