"""AMD's lane exchanges: AMD's own tools read their control words as the emulator does."""

import re

import pytest
from dispatcher_hip.compilers import compiler_for

from dispatcher.plugin import Kernel, get_architecture
from tests.backends.hip.toolchains import FIVE

SOURCE = """
KD_KERNEL(sum) {
  p.words[kd::thread_id()] = kd::wave_reduce(p.words[kd::thread_id()], [](auto a, auto b) { return a + b; });
}
"""


@pytest.mark.parametrize("name", FIVE)
def test_a_reduction_compiles_to_these_exchanges(name):
    arch = get_architecture(name)
    kernel = Kernel("wave.cpp", "sum", arch.wave_size, {"words": "kd::u32*"}, headers={"wave.cpp": SOURCE})
    assembly = compiler_for(arch).inspect(kernel.source(arch))[1].assembly
    pattern = r"quad_perm:\S+|row_(?!mask)\S+|swizzle\(\S+|ds_bpermute|v_permlanex16"
    wider = {
        "cdna": "row_half_mirror quad_perm:[3,2,1,0] row_ror:8 swizzle(SWAP,16) ds_bpermute",
        "rdna": "row_xmask:4 row_xmask:8 v_permlanex16",
    }
    assert (
        re.findall(pattern, assembly)
        == f"quad_perm:[1,0,3,2] quad_perm:[2,3,0,1] {wider[arch.family]}".split()
    )
