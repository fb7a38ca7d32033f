"""A small fixed set of kernels serves every size and scalar, and compiles for both vendors."""

import time

import numpy as np
import pytest

from dispatcher import ReduceConfig, fn, setup_dispatcher
from dispatcher.core.call.request import Request
from dispatcher.ops.reduce.problem import MAX_CHAIN
from dispatcher.ops.reduce.variants import PortableReduce
from dispatcher.plugin import ARCHITECTURES, get_architecture
from tests.ops.reduce.helpers import long_chain
from tests.support import compile_cleanly, compiler_or_skip


@pytest.fixture(params=["sm_80", "sm_90", pytest.param("gfx942", marks=pytest.mark.hiprtc)])
def real_arch(request):
    return get_architecture(request.param)


@pytest.mark.one_in(3, start=1)
def test_a_long_function_compiles_in_seconds(real_arch):
    compiler, start = compiler_or_skip(real_arch), time.process_time()
    kernel = setup_dispatcher(ReduceConfig(function=long_chain)).kernels(real_arch)[0]
    compiler.compile(kernel.source(real_arch))
    assert time.process_time() - start < 6


@pytest.mark.sweep
def test_no_spills(real_arch):
    for kernel in setup_dispatcher(ReduceConfig(data_type="bf16", function="layernorm")).kernels(real_arch):
        compile_cleanly(kernel, real_arch)


@pytest.mark.one_in(9)
@pytest.mark.parametrize("arch", list(ARCHITECTURES.values()), ids=list(ARCHITECTURES))
def test_every_plan_is_within_the_set_and_the_limits(arch):
    reduce = setup_dispatcher(ReduceConfig(data_type="fp32", function="rmsnorm"))
    known = {kernel.key for kernel in reduce.kernels(arch)}
    assert len(known) <= 12
    rng = np.random.default_rng(0)
    memory = np.zeros(1, np.float32)  # Plans never look at it.
    for rows, length in (2 ** rng.uniform(0, (20, 30), (150, 2))).astype(int).tolist():
        length = max(length & rng.choice([-1, -4]), 1)
        x = np.lib.stride_tricks.as_strided(memory, (rows, length), (0, 4))
        call = Request(reduce.op, reduce.config, (x, x[0]), {"eps": rng.random()}, None).call
        for launch in PortableReduce().plan(call, arch).launches:
            kernel, arguments = launch.kernel, launch.arguments
            assert kernel.key in known and kernel.shared_bytes <= arch.shared_per_block
            assert launch.grid[0] * kernel.threads <= arch.max_threads_x
            assert arguments["slice_packets"] * arguments["slices"] >= length // 4
            # The error bound counts on these two.
            assert arguments["slice_packets"] <= MAX_CHAIN << arguments["lanes_log2"]
            assert arguments["partial_slices"] <= MAX_CHAIN * kernel.threads


def test_a_changed_body_or_captured_number_is_another_kernel():
    factor = 2.0

    def source(function):
        kernel = setup_dispatcher(ReduceConfig(function=function)).kernels("sm_80")[0]
        return kernel.source(get_architecture("sm_80"))

    def scaled(x):
        return fn.sum(x) * factor

    before = source(scaled)
    assert before == source(lambda y: fn.sum(y) * 2.0) != source(lambda x: fn.max(x) * 2.0)
    factor = 3.0
    assert before != source(scaled)
