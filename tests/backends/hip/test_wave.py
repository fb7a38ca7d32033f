"""AMD's lane exchanges: the emulator decodes their control words, and so does AMD's own disassembler."""

import re

import numpy as np
import pytest
from dispatcher_hip.compilers import compiler_for

from dispatcher.core.program import launch_once
from dispatcher.core.targets import get_device
from dispatcher.plugin import Kernel, PlanBuilder, TensorSpec, get_architecture
from tests.backends.hip.toolchains import FIVE

SOURCE = """
template <int kMask>
KD_DEVICE void exchange_from(kd::u32* rows) {
  rows[kMask * kThreads + kd::thread_id()] = kd::shuffle_xor<kMask>(rows[kd::thread_id()]);
  if constexpr (kMask + 1 < kd::kWaveSize) exchange_from<kMask + 1>(rows);
}
KD_KERNEL(every_mask) { exchange_from<1>(p.words); }
KD_KERNEL(sum) {
  p.words[kd::thread_id()] = kd::wave_reduce(p.words[kd::thread_id()], [](auto a, auto b) { return a + b; });
}
"""


def kernel_of(entry, arch):
    return Kernel("wave.cpp", entry, arch.wave_size, {"words": "kd::u32*"}, headers={"wave.cpp": SOURCE})


@pytest.mark.parametrize("name", ["gfx942", "gfx1100"])
def test_every_mask_reaches_its_lane(name):
    device = get_device(f"emu:{name}")
    lanes = np.arange(device.arch.wave_size, dtype=np.uint32)
    rows = np.tile(lanes, (len(lanes), 1))
    spec, builder = TensorSpec.dense("rows", rows.shape, rows.dtype), PlanBuilder()
    builder.launch(kernel_of("every_mask", device.arch), 1, {"words": spec})
    launch_once(builder.build(), device, {"rows": (rows.ctypes.data, spec)}, 0)
    assert (rows == lanes[:, None] ^ lanes).all()


@pytest.mark.parametrize("name", FIVE)
def test_a_reduction_compiles_to_these_exchanges(name):
    arch = get_architecture(name)
    kernel = kernel_of("sum", arch)
    source = kernel.source(arch)
    source.headers["wave.cpp"] = SOURCE[SOURCE.index("KD_KERNEL(sum)") :]
    assembly = compiler_for(arch).inspect(source)[1].assembly
    pattern = r"quad_perm:\S+|row_(?!mask)\S+|swizzle\(\S+|ds_bpermute|v_permlanex16"
    wider = {
        "cdna": "row_half_mirror quad_perm:[3,2,1,0] row_ror:8 swizzle(SWAP,16) ds_bpermute",
        "rdna": "row_xmask:4 row_xmask:8 v_permlanex16",
    }
    assert (
        re.findall(pattern, assembly)
        == f"quad_perm:[1,0,3,2] quad_perm:[2,3,0,1] {wider[arch.family]}".split()
    )
