"""What docs/cuda-source.md lists, beside the math."""

import ctypes
from pathlib import Path

import numpy as np
import pytest
from dispatcher_cuda.nvrtc import Nvrtc

from dispatcher import CompileError, LaunchError
from dispatcher.plugin import compile_cached, get_architecture
from tests.authoring.helpers import probe, targets

X = np.arange(128, dtype=np.float32)


def features(target):
    return probe(
        Path(__file__).with_name("features.cu"),
        target,
        "()->(768),(96)",
        lambda one: None,
        threads=(16, 4, 2),
        grid=(1, 2, 3),
        shared_bytes=2048,
        out_dtype=(np.int32, np.float64),
    )


@targets("emu:gfx942", "emu:sm_80", "isa:gfx90a", "isa:gfx1201")
def test_every_check_holds(target):
    failed_lines, _ = features(target).run(1, check="off").output
    assert set(failed_lines.tolist()) == {0}


def test_nvrtc_takes_them_all():
    arch = get_architecture("sm_80")
    (kernel,) = features("emu").kernels(arch, 1)
    assert compile_cached(Nvrtc(arch), kernel.source(arch)).startswith(b"\x7fELF")


def test_printf_and_assert(capfd):
    source = """#include <stdio.h>
    __global__ void probe(const float* x, float* out, int n) {
      if (threadIdx.x == 5) printf("thread %d has %.1f, %s\\n", threadIdx.x, x[5], "really");
      assert(x[threadIdx.x] < 100);
    }"""
    with pytest.raises(
        LaunchError, match=r"thread 100 fails the assertion at probe.cu:4: x\[threadIdx.x\] < 100"
    ):
        probe(source, "emu")(X)
    assert capfd.readouterr().out == "thread 5 has 5.0, really\n"


def test_printf_on_a_gpu(gpu_target, capfd):
    source = """__global__ void probe(const float* x, float* out, int n) {
      if (threadIdx.x == 5) printf("%.1f\\n", x[5]);
    }"""
    probe(source, gpu_target)(X)
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "5.0\n"


@pytest.mark.parametrize("target", ["emu", "isa", "nvrtc"])
@pytest.mark.parametrize("line", ['#include "lost.h"', "__device__ int f() { return tex1Dfetch(0); }"])
def test_the_rest_is_an_error_at_its_line(target, line):
    made = probe(
        f"\n\n{line}\n__global__ void probe(float*, float*, int) {{ f(); }}", target.replace("nvrtc", "emu")
    )
    with pytest.raises(CompileError, match=r"probe\.cu[:(]3\b"):
        if target == "nvrtc":
            arch = get_architecture("sm_80")
            Nvrtc(arch).compile(made.kernels(arch, X)[0].source(arch))
        made(X)
