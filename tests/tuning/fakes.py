"""A GPU to tune on where there is none: the emulator, with a clock that launches move."""

import math
import os
import signal
import time

from dispatcher.bench.candidates import TuneJob
from dispatcher.core.plugins.targets import get_device
from tests.bench.fakes import FakeGpu

TARGET = "emu:sm_80"

SCRIPT = '''
from dispatcher import kernel

@kernel("""
__global__ void twice(const float* x, float* out, int n) {
  static_assert(MODE != 4, "no such mode");
  int i = blockIdx.x * BLOCK + threadIdx.x;
  if (i < n - (MODE == 1)) out[i] = 2 * x[i];
}""", signature="(n)->(n)", threads=lambda BLOCK: BLOCK, grid=lambda n, BLOCK: -(-n // BLOCK),
        constants={"BLOCK": [64, 256], "MODE": MODES})
def twice(x):
    return 2 * x
'''
WRONG, CRASHING, HANGING, BROKEN = 1, 2, 3, 4


def script(folder, *modes):
    (folder / "twice.py").write_text(SCRIPT.replace("MODES", repr([0, *modes])))
    return folder / "twice.py"


def seconds_of(kernel):
    """The best has 256 threads, and in RoPE 8 heads for each. A wrong kernel is faster still."""
    mode = kernel.constants.get("kd_constant_MODE")
    if mode == CRASHING:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(60 * (mode == HANGING))
    off = abs(math.log2(kernel.threads / 256)) + abs(math.log2(kernel.constants.get("kHeads", 8) / 8))
    return 1e-3 * (1 + off / 8) / (1 + (mode == WRONG))


class ClockedGpu(FakeGpu):
    l2_bytes = last_cache_bytes = 1

    def __init__(self):
        device = get_device(TARGET)

        def launcher(function, launch):
            real = type(device).launcher(device, function, launch)

            def timed(*arguments):
                FakeGpu.elapsed += seconds_of(launch.kernel)
                real(*arguments)

            return timed

        device.launcher = launcher


class FakeJob(TuneJob):
    def gpu(self):
        return ClockedGpu()
