"""Faults in the machine code of our kernels, which the source does not show."""

import re

import numpy as np
import pytest

from dispatcher import LaunchError, MismatchError, kernel, setup_dispatcher
from dispatcher.core.plugins.targets import get_device
from tests.support import planted

# The barrier at the loop's top must wait for the write at its bottom.
ROTATE = """
__global__ void rotate(const int* x, int* out, int n) {
  __shared__ int ring[2][128];
  const int t = threadIdx.x;
  int value = ring[0][t] = x[t];
  __syncthreads();
#pragma unroll 1
  for (int step = 0; step < n; ++step) {
    __syncthreads();
    value = ring[step % 2][(t + 1) % 128];
    ring[(step + 1) % 2][t] = value;
  }
  out[t] = value;
}"""
GEMV = {"op": "gemv", "data_type": "fp32", "weight_format": "int8"}, {"n": 37}
SOFTMAX = {"op": "reduce", "data_type": "fp32", "function": "softmax"}, {"rows": 3, "length": 4096}


def check(case, target, variant=None):
    config, sizes = case
    dispatcher = setup_dispatcher(config, target, variant)
    inputs = dispatcher.op.sample_inputs(dispatcher.config, np.random.default_rng(0), **sizes)
    return dispatcher.run(**inputs, check="full").check


def by_hiprtc_6_3(isa, name):
    """Which kernels come out wrong depends on the compiler."""
    target = isa(name, "hiprtc")
    if get_device(target).compiler.name != "hiprtc 6.3":
        pytest.skip("this machine's own ROCm is another")
    return target


@pytest.mark.hiprtc
def test_without_the_wait_before_a_barrier_a_loop_races(isa):
    @kernel(ROTATE, signature="(n)->(n)", threads=128, grid=1)
    def rotate(x):
        return x

    variant = planted("kernel/source", "arch/threads.h", "  await_own_accesses();\n", "")
    target, x = by_hiprtc_6_3(isa, "gfx942"), np.arange(128, dtype=np.int32)
    assert setup_dispatcher(rotate, "emu:gfx942", variant).run(x).check.passed
    assert setup_dispatcher(rotate, target).run(x).check.passed
    with pytest.raises(
        LaunchError, match=r"`ds_read.* a race at the LDS address \d+ with wave \d's `ds_write"
    ):
        setup_dispatcher(rotate, target, variant).run(x)


@pytest.mark.hiprtc
def test_an_exchange_that_is_not_pinned_moves_into_a_branch(isa):
    variant = planted("gemv/dot", "arch/wave_amd.h", 'asm("" : "+v"(result));', "")
    target = by_hiprtc_6_3(isa, "gfx1100")
    assert check(GEMV, "emu:gfx1100", variant).passed
    assert check(GEMV, target).passed
    with pytest.raises(MismatchError):
        check(GEMV, target, variant)


FAULTS = {
    "no wait for a load": (
        r"s_wait(cnt vmcnt\(\d+\)|_loadcnt \w+)\n",
        "\n",
        LaunchError,
        "before a wait has covered",
    ),
    "no wait for the arguments": (
        r"s_wait(cnt lgkmcnt\(0\)|_kmcnt 0x0)\n",
        "\n",
        LaunchError,
        r"s\d+ is touched",
    ),
    "no barrier": (r"\ts_barrier.*", "", LaunchError, "a race at the LDS address"),
    "operands swapped": (r"v_sub_f32", "v_subrev_f32", MismatchError, None),
    "a stray load": (
        r"(global_load_\w+ .*(off|\]))\n",
        r"\1 offset:-64\n",
        LaunchError,
        "outside the buffers",
    ),
    "a stray store": (
        r"(global_store_\w+ .*(off|\]))\n",
        r"\1 offset:-64\n",
        LaunchError,
        "outside the buffers",
    ),
    "a stray LDS address": (
        r"(ds_\w+_b32 .*offset:)\d+",
        r"\g<1>4096",
        LaunchError,
        "LDS address .* outside",
    ),
}


@pytest.mark.parametrize("name", ["gfx942", "gfx1201"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_planted_in_the_assembly_is_caught(isa, name, fault):
    pattern, replacement, error, report = FAULTS[fault]
    with pytest.raises(error, match=report):
        check(SOFTMAX, isa(name, edit=lambda assembly: re.sub(pattern, replacement, assembly)))


@pytest.mark.parametrize("name", ["gfx942", "gfx1201"])
def test_an_edit_that_changes_nothing_passes(isa, name):
    assert check(
        SOFTMAX, isa(name, edit=lambda assembly: assembly.replace("\ts_endpgm", "\ts_nop 0\n\ts_endpgm"))
    ).passed
