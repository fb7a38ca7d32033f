"""Faults in the machine code of our kernels, which the source does not show."""

import re

import numpy as np
import pytest

from dispatcher import LaunchError, MismatchError, setup_dispatcher
from dispatcher.core.plugins.targets import get_device
from tests.support import planted

ATTENTION = (
    {"op": "fmha", "data_type": "fp16", "hdim_q": 64},
    {"batch": 1, "nhead_q": 1, "seqlen_q": 137, "seqlen_k": 300},
)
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
def test_without_the_wait_before_a_barrier_attention_races(isa):
    variant = planted("fmha/mfma", "arch/threads.h", "  await_own_accesses();\n", "")
    target = by_hiprtc_6_3(isa, "gfx942")
    assert check(ATTENTION, "emu:gfx942", variant).passed
    assert check(ATTENTION, target).passed
    with pytest.raises(
        LaunchError, match=r"`ds_read.* a race at the LDS address \d+ with wave \d's `ds_write"
    ):
        check(ATTENTION, target, variant)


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
