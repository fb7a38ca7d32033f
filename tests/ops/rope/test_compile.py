"""Each kind of RoPE kernel compiles for both vendors, and keeps its values in registers."""

import time

import numpy as np
import pytest

from dispatcher import RopeConfig, UnsupportedError, setup_dispatcher
from dispatcher.core.registry import registry
from dispatcher.plugin import get_architecture


@pytest.mark.parametrize(
    ("backend", "arch"), [("cuda", "sm_90"), pytest.param("hip", "gfx942", marks=pytest.mark.hiprtc)]
)
@pytest.mark.parametrize(
    ("data_type", "style", "angles"),
    [("bf16", "half", "base"), ("fp16", "interleaved", "tables"), ("fp32", "half", "inv_freq")],
)
def test_no_spills_and_two_seconds_at_most(backend, arch, data_type, style, angles):
    rope = setup_dispatcher(RopeConfig(data_type=data_type, style=style))
    inputs = rope.op.sample_inputs(rope.config, np.random.default_rng(0), angles=angles)
    arch = get_architecture(arch)
    try:
        compiler = registry().backend(backend).compiler(arch)
    except UnsupportedError as error:
        pytest.skip(str(error))
    kernels = rope.kernels(arch, **inputs)
    assert len(kernels) == 2
    for kernel in kernels:
        start = time.process_time()
        _, resources = compiler.inspect(kernel.source(arch))
        assert arch.vendor != "nvidia" or time.process_time() - start < 2
        assert (resources.spill_bytes, resources.scratch_bytes) == (0, 0)
