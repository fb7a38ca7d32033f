"""`wgmma` with no GPU, under the sanitizer: each of its kernels once, and faults planted in its source.

`make test-hopper` gives it all the other tests of attention too.
"""

from dataclasses import replace

import pytest
from dispatcher_emu import SanitizerError

from dispatcher import MismatchError, setup_dispatcher
from dispatcher.ops.fmha.variants.hopper import HopperVariant
from tests.ops.fmha.engine import Engine
from tests.ops.fmha.inputs import sample, with_character
from tests.support import planted

CAUSAL = {"mask": "bottom_right", "hdim_q": 128}
HEAD = {"batch": 1, "nhead_q": 1, "nhead_k": 1}
# More jobs than blocks, and more tiles than stages, so that every buffer is used again.
LONG = HEAD | {"seqlen_q": 260, "seqlen_k": 392}
DECODE = {"nhead_q": 6, "nhead_k": 2, "seqlen_q": 1, "seqlens_k": [300, 0, 33], "num_splits": 2}

# The file, its text and what replaces that, and what the report says. A result that is only wrong has none.
FAULTS = {
    "no wait for wgmma": ("arch/warpgroup_matrix.h", "emu::wait_products(kPending);", "", "has not waited"),
    "no wait for TMA": (
        "fmha/hopper.cpp",
        "shared.value_ring.await_filled(tiles - 1);",
        "",
        "has not waited for the transfer|nothing has written",
    ),
    "wrong phase": ("fmha/hopper_buffers.h", ".wait(n / kSlots & 1)", ".wait(0)", "race|deadlock"),
    "no proxy fence": ("fmha/hopper.cpp", "finish_shared_accesses();", "", "with no proxy fence"),
    "wrong swizzle": ("fmha/hopper.cpp", "^ row % 8", "^ row % 4", None),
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


@pytest.mark.parametrize(
    ("fields", "cases"),
    [
        (CAUSAL, [LONG, HEAD | {"seqlen_q": 70, "seqlen_k": 1}, DECODE]),
        (CAUSAL, [{"nhead_q": 1, "nhead_k": 1, "seqlens_q": [130, 0, 1], "seqlens_k": [130, 5, 200]}]),
        ({"vlayout": "c", "data_type": "bf16"}, [HEAD | {"seqlen_q": 200, "seqlen_k": 328}]),
        (
            {"hdim_q": 200, "hdim_v": 72, "softcap": 9.0},
            [HEAD | {"seqlen_q": 130, "seqlen_k": 90, "bias": "bool"}],
        ),
        (CAUSAL, [DECODE | {"page_size": 16}, HEAD | {"seqlen_q": 140, "seqlen_k": 203, "page_size": 24}]),
    ],
    ids=["causal", "packed", "column-major", "wide, with a bias", "paged"],
)
def test_right_and_clean(fields, cases):
    fmha = ENGINE.setup(**fields)
    calls = [sample(fmha.config, **sizes) for sizes in cases]
    assert len(ENGINE.run_each(fmha, calls)) == len(calls)


def test_rows_whose_maximum_keeps_rising_in_a_plain_launch(monkeypatch):
    monkeypatch.delenv("DISPATCHER_EMU_SANITIZE")
    fmha = ENGINE.setup(**CAUSAL)
    ENGINE.run(fmha, with_character(fmha.config, sample(fmha.config, **LONG), "rising"))


@pytest.mark.parametrize(("file", "old", "new", "report"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(monkeypatch, file, old, new, report):
    if not report:
        monkeypatch.delenv("DISPATCHER_EMU_SANITIZE")
    config = ENGINE.setup(**CAUSAL).config
    fmha = setup_dispatcher(config, ENGINE.target, planted(ENGINE.wgmma, file, old, new))
    with pytest.raises(SanitizerError if report else MismatchError, match=report) as caught:
        ENGINE.run(fmha, sample(config, **LONG))
    assert not report or caught.value.stack[-1].file.startswith("fmha/")
