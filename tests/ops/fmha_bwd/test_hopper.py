"""The wgmma kernel, on a card and on the emulator under the sanitizer."""

import numpy as np
import pytest

from dispatcher import UnsupportedError
from dispatcher.plugin import get_architecture
from tests.conftest import GPU
from tests.kernel_src.harness import arch_of
from tests.ops.fmha_bwd.calls import EVERYTHING, HEADS, ONE_HEAD, PACKED, PLAIN, bent, prepared, striped
from tests.support import compile_cleanly

GROUPED = {"batch": 1, "nhead_q": 2, "nhead_k": 1}
ORDERED = {"mask": "bottom_right", "deterministic": True}


@pytest.fixture(params=["emu:sm_90", GPU])
def hopper(request, monkeypatch):
    if "wgmma" not in arch_of(request.param).features:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("DISPATCHER_EMU_SANITIZE", "1")
    return request.param


@pytest.mark.one_in(10)
@pytest.mark.parametrize(
    ("fields", "sizes"),
    [
        ({"hdim_q": 128, **ORDERED}, GROUPED | {"seqlen_q": 200, "seqlen_k": 270}),
        ({"hdim_q": 96, "hdim_v": 40, "layout": "bshd"}, HEADS | {"seqlen_q": 65, "seqlen_k": 129}),
        ({"hdim_q": 64, "hdim_v": 128, "mask": "top_left"}, ONE_HEAD | {"seqlen_q": 70, "seqlen_k": 300}),
        ({"hdim_q": 256, "dropout": True, **ORDERED}, GROUPED | {"seqlen_q": 150, "seqlen_k": 100}),
        ({"hdim_q": 192, "hdim_v": 128, "data_type": "bf16"}, GROUPED | PACKED | {"batch": 4}),
        ({"hdim_q": 64, "mask": "causal"}, GROUPED | {"seqlen_q": 600}),
        (EVERYTHING | {"score_mod": None, "mask_mod": None, "dropout": False}, PACKED | {"dlse": True}),
        ({"hdim_q": 128, "score_mod": bent}, GROUPED | {"scale": 0.2}),
        ({"hdim_q": 64, "mask_mod": striped}, GROUPED | {"alibi_slopes": True}),
        ({"hdim_q": 64, "deterministic": True}, HEADS | {"seqlen_q": 130, "seqlen_k": 260}),
    ],
)
def test_each_head_size_and_option(fields, sizes, hopper):
    op, inputs = prepared(fields, sizes, hopper, "wgmma")
    assert not op.run(check="full", **inputs).check.unbounded


def test_a_packed_sequence_reads_nothing_of_the_next(hopper):
    op, inputs = prepared({"hdim_q": 128, **ORDERED}, {"nhead_q": 1, "seqlens_q": [70, 9]}, hopper, "wgmma")
    ends = [inputs[f"cu_seqlens_{name}"][1] for name in "qkk"]
    clean = op.run(**inputs).output
    for name, end in zip(("q", "k", "v", "dout"), (*ends, ends[0]), strict=True):
        inputs[name][end:] = np.nan
    for gradient, expected, end in zip(op.run(check="off", **inputs).output, clean, ends, strict=True):
        np.testing.assert_array_equal(gradient[:end], expected[:end])


@pytest.mark.parametrize(
    ("fields", "sizes", "reason"),
    [
        ({}, {"seqlens_k": [5, 9]}, "seqlens_k"),
        ({"vlayout": "c"}, {}, "cannot read v"),
        ({"data_type": "fp32"}, {}, "not fp32"),
    ],
)
def test_the_portable_kernel_serves_what_tma_cannot_read(fields, sizes, reason):
    op, inputs = prepared(PLAIN | fields, HEADS | sizes, "emu:sm_90")
    assert op.explain(**inputs).variant == "mma"
    with pytest.raises(UnsupportedError, match=reason):
        prepared(PLAIN | fields, HEADS | sizes, "emu:sm_90", "wgmma")[0](**inputs)


@pytest.mark.one_in(6)
@pytest.mark.parametrize("fields", [{}, ORDERED], ids=str)
@pytest.mark.parametrize("hdim", [128, 64, 256])
def test_nothing_spills_and_no_product_is_serialised(hdim, fields):
    op, inputs = prepared({"hdim_q": hdim} | fields, ONE_HEAD, "emu:sm_90")
    arch = get_architecture("sm_90")
    (kernel,) = (each for each in op.kernels(arch, **inputs) if "hopper" in each.entry)
    compile_cleanly(kernel, arch)
