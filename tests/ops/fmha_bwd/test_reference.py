"""The reference against autograd, and what the check makes of right and of wrong gradients."""

import numpy as np
import pytest

from dispatcher import InputError
from tests.ops.fmha_bwd import oracle
from tests.ops.fmha_bwd.calls import (
    BIASED,
    EVERYTHING,
    HEADS,
    ONE_HEAD,
    OPERANDS,
    PACKED,
    PLAIN,
    changed,
    gaussian,
    prepared,
)

SMALL = HEADS | {"seqlen_q": 37, "seqlen_k": 50}
GRADIENTS = ("dq", "dk", "dv", "dbias", "dsinks")


def rounded(op, inputs):
    pairs = zip(op.reference(**inputs), op.config.differentiated, strict=True)
    return [exact.astype(inputs[name].dtype) for exact, name in pairs]


@pytest.mark.parametrize(
    ("fields", "sizes"),
    [
        (EVERYTHING, OPERANDS | PACKED),
        (EVERYTHING | {"layout": "bshd", "vlayout": "c"}, SMALL | OPERANDS | {"seqlens_k": [50, 9]}),
        ({"hdim_q": 16, "mask": "top_left"}, SMALL | {"bias": "bool", "dlse": True}),
    ],
    ids=["packed", "cache", "boolean"],
)
def test_the_reference_is_autograds(fields, sizes):
    op, inputs = prepared(fields, sizes)
    for ours, theirs in zip(op.reference(**inputs), oracle.gradients(op.config, inputs), strict=True):
        # The reference starts from a rounded output, which K's large channel magnifies.
        assert np.linalg.norm(ours - theirs) < 2e-3 * np.linalg.norm(theirs)


@pytest.mark.parametrize("shape", [(50,), (37, 50), (2, 1, 1, 50), (4, 37, 50), (2, 4, 37, 1), ()], ids=str)
@pytest.mark.parametrize("check", ["full", "sample"])
def test_a_broadcast_bias_sums_its_gradient(shape, check):
    op, inputs = prepared(BIASED, SMALL | {"dlse": True})
    inputs = changed(op, inputs, bias=np.random.default_rng(0).standard_normal(shape).astype(np.float32))
    ours, theirs = op.reference(**inputs)[3], oracle.gradients(op.config, inputs)[3]
    assert ours.shape == shape and np.linalg.norm(ours - theirs) < 1e-2 * np.linalg.norm(theirs)
    assert op.verify(rounded(op, inputs), check=check, **inputs).passed


@pytest.mark.parametrize("check", ["full", "sample"])
@pytest.mark.parametrize("name", GRADIENTS)
def test_a_small_gain_or_one_nan_in_any_gradient_fails(name, check, monkeypatch):
    op, inputs = prepared(EVERYTHING, OPERANDS | {"seqlens_q": [70, 3], "seqlens_k": [90, 5], "nhead_q": 2})
    monkeypatch.setattr(op.op, "mistakes", lambda *_: ())  # Trying them would take most of the time.
    right, at = rounded(op, inputs), GRADIENTS.index(name)
    assert op.verify(right, check=check, seed=0, **inputs).passed
    holed = right[at].copy()
    holed.flat[holed.size // 3] = np.nan
    for wrong in ((right[at] * 1.01).astype(holed.dtype), holed):
        verdict = op.verify([*right[:at], wrong, *right[at + 1 :]], check=check, seed=0, **inputs)
        assert verdict.failures and verdict.worst_output == name


@pytest.mark.parametrize("name", ["dq", "dk", "dv"])
def test_a_sample_reaches_every_head(name):
    op, inputs = prepared(PLAIN, {"batch": 3, "nhead_q": 4, "seqlen_q": 70})
    outputs = rounded(op, gaussian(op, inputs))
    outputs[GRADIENTS.index(name)][1, 2] *= 2
    assert op.verify(outputs, check="sample", seed=1, **gaussian(op, inputs)).worst_index[:2] == (1, 2)


def test_a_missing_scale_is_named():
    op, inputs = prepared(PLAIN, ONE_HEAD)
    dq, dk, dv = rounded(op, inputs)
    assert "the factor scale is missing from dk" in str(op.verify([dq, dk * 8, dv], **inputs).diagnosis)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"dout": x["dout"][:, :, 1:]}, "dout has shape"),
        (lambda x: {"o": x["o"].astype(np.float32)}, "o has dtype float32"),
        (lambda x: {"lse": x["lse"].astype(np.float16)}, "lse has dtype float16"),
        (lambda x: {"dlse": x["lse"][0]}, "dlse has shape"),
        (lambda x: {"bias": None}, "asks for dbias, and the call has no tensor bias"),
        (lambda x: {"bias": x["bias"] > 0}, "bias is boolean"),
        (lambda x: {"block_table": np.zeros((2, 1), np.int32)}, "block_table"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    op, inputs = prepared(BIASED, SMALL)
    with pytest.raises(InputError, match=message):
        op.run(**inputs | change(inputs))


def test_tf32_does_not_pass_for_float32():
    op, inputs = prepared({"hdim_q": 64, "data_type": "fp32"}, ONE_HEAD | {"seqlen_q": 500})
    inputs = gaussian(op, inputs)
    cut = {name: inputs[name].astype(np.float16).astype(np.float32) for name in ("q", "k", "v", "dout")}
    right, coarse = rounded(op, inputs), rounded(op, inputs | cut)
    assert op.verify(right, **inputs).passed
    for at in range(3):
        assert op.verify([*right[:at], coarse[at], *right[at + 1 :]], **inputs).failures


def test_a_group_that_is_not_summed_is_named():
    op, inputs = prepared(PLAIN, SMALL)
    _, dk, dv = rounded(op, inputs | {"dout": inputs["dout"] * (np.arange(4) % 2 == 0)[:, None, None]})
    verdict = op.verify([rounded(op, inputs)[0], dk, dv], **inputs)
    assert "only the first query head of each group" in str(verdict.diagnosis)
