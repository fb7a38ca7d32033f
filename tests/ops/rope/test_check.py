"""The check rejects faulty kernels and outputs."""

import numpy as np
import pytest

from dispatcher import MismatchError, RopeConfig, setup_dispatcher
from dispatcher.ops.rope.variants import PortableRope
from tests.support import planted

CONFIG = RopeConfig(data_type="bf16", hdim=80, rotary_dim=64, style="half")

PAIRING = "first = kHalfSplit ? pair : 2 * pair, second = first + (kHalfSplit ?"
# None reaches outside an array or a tensor, which on a GPU would end the tests that follow.
FAULTS = {
    "turned the wrong way": ("rope.cpp", "fma(x, r.cos, -(y * r.sin))", "fma(x, r.cos, y * r.sin)"),
    "the other style": ("rope.cpp", PAIRING, PAIRING.replace("kHalfSplit", "!kHalfSplit")),
    "last head unwritten": ("rope.cpp", "heads - group,", "heads - group - 1,"),
    "copied columns turned": ("rope.cpp", "if (chunk < p.rotary_chunks)", "if (true)"),
    "first batch's positions": ("rope.cpp", "position_of(p, batch, token)", "position_of(p, 0, token)"),
    "rounded twice": ("rope.cpp", "x * r.sin);", "to_float(from_float<Element>(x * r.sin)));"),
    "angle in float": ("angles.h", "= rotation_by(quadrants)", "= rotation_by(float(quadrants))"),
    "frequencies off by one": ("angles.h", "p.chunk_ratio, chunk)", "p.chunk_ratio, chunk) * p.pair_ratio"),
    "wrong quadrant": ("angles.h", "quadrant & 2", "quadrant & 4"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_is_rejected(target, fault):
    file, old, new = FAULTS[fault]
    rope = setup_dispatcher(CONFIG, target, variant=planted(PortableRope(), f"rope/{file}", old, new))
    inputs = rope.op.sample_inputs(CONFIG, np.random.default_rng(0))
    for check in ("full", "sample"):
        with pytest.raises(MismatchError):
            rope.run(**inputs, check=check)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_verify_names_the_wrong_element(layout):
    rope = setup_dispatcher(CONFIG.model_copy(update={"layout": layout}), "emu:gfx942")
    inputs = rope.op.sample_inputs(rope.config, np.random.default_rng(0), seqlen=3000, nhead_q=2)
    q, k = rope(**inputs)
    sampled = rope.verify((q, k), **inputs, check="sample")
    assert sampled.passed
    assert 0 < sampled.coverage < 0.1

    index = (1, 1234, 1, 70) if layout == "bshd" else (1, 1, 1234, 70)
    k.view(np.uint16)[index] ^= 1  # A copied column must be exact.
    check = rope.verify((q, k), **inputs, check="full")
    assert (check.passed, check.worst_output, tuple(check.worst_index)) == (False, "k_out", index)
    k[index] = np.nan
    assert not rope.verify((q, k), **inputs, check="sample").passed
