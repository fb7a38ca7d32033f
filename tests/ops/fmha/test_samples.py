"""Sample inputs, and the count of a call's work."""

import hashlib
import re

import numpy as np
import pytest

from dispatcher import FmhaKernelConfig, InputError
from dispatcher.core.call.request import Request
from dispatcher.ops.fmha.op import FmhaOp
from tests.ops.fmha.inputs import on_cpu, sample


def test_the_bytes_are_the_same_on_every_machine():
    config = FmhaKernelConfig(data_type="bf16", hdim_q=40, mask="bottom_right", window_left=9)
    inputs = sample(config, packed=True, page_size=4, bias="float32", alibi_slopes=True, sinks=True)
    digest = hashlib.sha256(b"".join(array.tobytes() for array in inputs.values()))
    assert digest.hexdigest()[:16] == "b493cbee2082732e"


def test_sizes_give_shapes():
    config = FmhaKernelConfig(hdim_q=8, hdim_v=4, layout="bshd", vlayout="c")
    inputs = sample(config, nhead_q=6, nhead_k=2, seqlen_q=5, seqlen_k=9, seqlens_k=[9, 0, 4], num_splits=2)
    assert [inputs[name].shape for name in "qkv"] == [(3, 5, 6, 8), (3, 9, 2, 8), (3, 2, 4, 9)]
    assert (inputs["seqlens_k"].tolist(), inputs["num_splits"]) == ([9, 0, 4], 2)
    assert np.isnan(inputs["k"][2, 4:]).all() and not np.isnan(inputs["k"][2, :4]).any()


@pytest.mark.parametrize("empty", ["batch", "nhead_q", "seqlen_q", "seqlen_k"])
@pytest.mark.parametrize("storage", [{}, {"packed": True}, {"page_size": 2}])
def test_any_size_may_be_zero(empty, storage):
    fmha = on_cpu(hdim_q=8)
    inputs = sample(fmha.config, **{"seqlen_q": 3, "seqlen_k": 4, empty: 0}, **storage, bias="bool")
    out = fmha.reference(**inputs)
    assert out.shape == inputs["q"].shape and not out.any()


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"seqlen": 4}, "no size 'seqlen'; did you mean"),
        ({"batch": -1}, "batch: Input should be greater than or equal to 0, not -1"),
        ({"batch": False}, "batch: Input should be a number, not False"),
        ({"nhead_q": 3, "nhead_k": 2}, "nhead_q is 3; expected a multiple of nhead_k"),
        ({"bias": "boolean"}, "did you mean 'bool'"),
        ({"sinks": 3}, "sinks: Input should be a valid boolean, not 3"),
        ({"page_size": 0}, "page_size: Input should be greater than or equal to 1"),
        ({"seqlens_k": 5}, "Input should be a valid list, not 5"),
        ({"seqlens_k": [1, 2], "batch": 3}, "seqlens_k lists 2 lengths; expected 3"),
        ({"seqlens_k": [9], "seqlen_k": 8}, "seqlens_k holds 9; expected at most 8"),
    ],
)
def test_wrong_sizes(sizes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        sample(FmhaKernelConfig(), **sizes)


@pytest.mark.parametrize(
    ("fields", "sizes", "pairs", "keys"),
    [
        ({}, {"seqlen_q": 4, "seqlen_k": 6}, 24, 6),
        ({"mask": "top_left"}, {"seqlen_q": 4, "seqlen_k": 6}, 1 + 2 + 3 + 4, 4),
        ({"mask": "bottom_right"}, {"seqlen_q": 5, "seqlen_k": 2}, 1 + 2, 2),
        ({"mask": "bottom_right", "window_left": 2}, {"seqlen_q": 1, "seqlen_k": 90}, 3, 3),
        ({}, {"seqlen_q": 1, "seqlen_k": 90, "seqlens_k": [7]}, 7, 7),
        ({"mask": "causal"}, {"batch": 2, "seqlens_q": [1, 3]}, 1 + 6, 4),
    ],
)
def test_work_counts_what_is_visible(fields, sizes, pairs, keys):
    config, op = FmhaKernelConfig(hdim_q=8, hdim_v=4, **fields), FmhaOp()
    inputs = sample(config, **{"batch": 1, "nhead_q": 3, "nhead_k": 1} | sizes)
    work = op.work_of_values(Request(op, config, (), inputs, None).call, inputs)
    assert work.flops == 2 * 3 * pairs * (8 + 4)
    assert work.bytes == 2 * (inputs["q"].size // 8 + keys) * (8 + 4)
