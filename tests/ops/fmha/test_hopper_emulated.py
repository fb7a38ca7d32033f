"""`wgmma` with no GPU, under the sanitizer: each of its features once, and faults planted in its source.

`make test-hopper` gives it all the other tests of attention too.
"""

from dataclasses import replace

import numpy as np
import pytest
from dispatcher_emu import SanitizerError

from dispatcher import MismatchError, setup_dispatcher
from dispatcher.ops.fmha.variants.hopper import HopperVariant
from tests.ops.fmha.engine import Engine
from tests.ops.fmha.features import blocks_and_stripes, relative_tanh
from tests.ops.fmha.inputs import sample, with_character
from tests.support import planted

CAUSAL = {"mask": "bottom_right", "hdim_q": 128}
HEAD = {"batch": 1, "nhead_q": 1, "nhead_k": 1}
# More jobs than blocks, and more tiles than stages, so that every buffer is used again.
LONG = HEAD | {"seqlen_q": 260, "seqlen_k": 392}
DECODE = {"nhead_q": 6, "nhead_k": 2, "seqlen_q": 1, "seqlens_k": [300, 0, 33], "num_splits": 2}
PACKED = {"nhead_q": 2, "nhead_k": 1, "seqlens_q": [130, 0, 1], "seqlens_k": [130, 5, 200]}
SHORT = HEAD | {"seqlen_q": 130, "seqlen_k": 90}
EXTRAS = {"bias": "additive", "alibi_slopes": True, "sinks": True}

# The config's fields, and the sizes of each call.
SUITE = {
    "causal": (CAUSAL, [LONG, HEAD | {"seqlen_q": 70, "seqlen_k": 1}, DECODE]),
    "packed, in a window": (CAUSAL | {"window_left": 70}, [PACKED]),
    "paged": (CAUSAL, [DECODE | {"page_size": 16}, PACKED | {"page_size": 24}]),
    "column-major": (
        {"vlayout": "c", "data_type": "bf16"},
        [HEAD | {"seqlen_q": 200, "seqlen_k": 328}, HEAD | {"seqlen_q": 2, "seqlen_k": 328, "num_splits": 2}],
    ),
    "fp8 cache": (
        CAUSAL | {"kv_data_type": "fp8", "data_type": "bf16"},
        [DECODE | {"page_size": 16, "seqlens_k": [700, 0, 33]}, LONG | {"page_size": 24}],
    ),
    "wide": ({"hdim_q": 200, "hdim_v": 72, "softcap": 9.0, "lse": False}, [SHORT | {"bias": "bool"}]),
    "modified": (
        {"mask": "top_left", "layout": "bshd", "score_mod": relative_tanh, "mask_mod": blocks_and_stripes},
        [SHORT | EXTRAS | {"nhead_q": 2}],
    ),
}

# The file, its text and what replaces that, and what the report says. A result that is only wrong has none.
# They are planted in the primitives, whoever calls those. The first warpgroup is the producer.
PRODUCTS, PIPELINE = "arch/warpgroup_matrix.h", "arch/pipeline_emulated.h"
WAIT = "emu::wait_parity(this, parity)"
FAULTS = {
    "no wait for wgmma": (PRODUCTS, "emu::wait_products(kPending);", "", "has not waited"),
    "no wait for TMA": (PIPELINE, WAIT, f"if (thread_id() < 128) {WAIT}", "nothing has written|race"),
    "no wait for a free stage": (PIPELINE, WAIT, f"if (thread_id() >= 128) {WAIT}", "race"),
    "wrong phase": (PIPELINE, "this, parity", "this, parity && thread_id() < 128", "has not waited"),
    "no proxy fence": (PIPELINE, "emu::fence_proxy();", "", "with no proxy fence"),
    # The descriptor of K names the swizzle of 64 bytes, and TMA has used that of 128.
    "wrong swizzle": (PRODUCTS, ", b});", ", kTransposedB ? b : b ^ 3ull << 62});", None),
}


class OnOneUnit(HopperVariant):
    """One block takes all the jobs."""

    def plan(self, call, arch):
        return super().plan(call, replace(arch, units=1))


class OneBlock(Engine):
    wgmma = OnOneUnit()


ENGINE = OneBlock("emu:sm_90", "wgmma")


@pytest.fixture(autouse=True)
def sanitized(monkeypatch):
    monkeypatch.setenv("DISPATCHER_EMU_SANITIZE", "1")


@pytest.mark.parametrize(("fields", "cases"), SUITE.values(), ids=SUITE)
def test_right_and_clean(fields, cases):
    fmha = ENGINE.setup(**fields)
    calls = [sample(fmha.config, **sizes) for sizes in cases]
    assert len(ENGINE.run_each(fmha, calls)) == len(calls)


def test_rows_that_meet_a_hidden_nan_are_recomputed():
    """The consumers then read the producer's list of jobs from global memory."""
    fmha = ENGINE.setup(**CAUSAL)
    inputs = sample(fmha.config, **HEAD | {"nhead_q": 3, "seqlen_q": 66, "seqlen_k": 66})
    inputs["v"][:, :, -1] = np.nan
    out, _ = ENGINE.run(fmha, inputs)
    assert not np.isnan(out[:, :, :-1]).any()


def test_rows_whose_maximum_keeps_rising_in_a_plain_launch(monkeypatch):
    monkeypatch.delenv("DISPATCHER_EMU_SANITIZE")
    fmha = ENGINE.setup(**CAUSAL)
    ENGINE.run(fmha, with_character(fmha.config, sample(fmha.config, **LONG), "rising"))


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("file", "old", "new", "report"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(monkeypatch, file, old, new, report):
    if not report:
        monkeypatch.delenv("DISPATCHER_EMU_SANITIZE")
    config = ENGINE.setup(**CAUSAL).config
    fmha = setup_dispatcher(config, ENGINE.target, planted(ENGINE.wgmma, file, old, new))
    with pytest.raises(SanitizerError if report else MismatchError, match=report) as caught:
        ENGINE.run(fmha, sample(config, **LONG))
    assert not report or caught.value.stack[-1].file.startswith("fmha/")
