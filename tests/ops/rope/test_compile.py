"""Each kind of RoPE kernel compiles for both vendors, and keeps its values in registers."""

import numpy as np
import pytest

from dispatcher import RopeConfig, setup_dispatcher
from dispatcher.plugin import get_architecture
from tests.support import compile_cleanly


@pytest.mark.one_in(3)
@pytest.mark.parametrize("arch", ["sm_90", pytest.param("gfx942", marks=pytest.mark.hiprtc)])
@pytest.mark.parametrize(
    ("data_type", "style", "angles"),
    [("bf16", "half", "base"), ("fp16", "interleaved", "tables"), ("fp32", "half", "inv_freq")],
)
def test_no_spills(arch, data_type, style, angles):
    rope = setup_dispatcher(RopeConfig(data_type=data_type, style=style))
    inputs = rope.op.sample_inputs(rope.config, np.random.default_rng(0), angles=angles)
    arch = get_architecture(arch)
    kernels = rope.kernels(arch, **inputs)
    assert len(kernels) == 2
    for kernel in kernels:
        compile_cleanly(kernel, arch)
