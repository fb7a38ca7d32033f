"""AMD's lane exchanges: AMD's own tools read their control words as the emulator does, and keep them
where all lanes are active."""

import re

import pytest
from dispatcher_hip.compilers import compiler_for

from dispatcher.plugin import Kernel, get_architecture
from tests.backends.hip.assembly import Assembly
from tests.backends.hip.toolchains import FIVE, both_compilers, edited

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


# Only one lane uses the results, so a compiler would like to move their instructions into its branch.
BRANCH = """
#include "arch/matrix.h"
KD_KERNEL(branch) {
  using namespace kd;
  using Unit = Matrix<f16, 16>;
  const u32 word = p.words[thread_id()];
  const auto operand = Unit::load_a(reinterpret_cast<const f16*>(p.words), 16);
  Unit::C product = {};
  Unit::multiply(product, operand, operand);
  const u32 results[] = {shuffle_xor<1>(word), shuffle_xor<4>(word), shuffle_xor<8>(word),
                         shuffle_xor<16>(word), shuffle(word, word), wave_any(word > 5),
                         u32(uniform(word)), bit_cast<u32>(product[0])};
  if (lane_id() == 0) {
    KD_UNROLL
    for (int i = 0; i < 8; ++i) p.words[i] = results[i];
  }
}
"""
ACROSS_LANES = re.compile(r"dpp|permlane|swizzle|bpermute|readfirstlane|v_cmp\w+ [^\n]*\b[56]\b|wmma|mfma")


def before_and_in_the_branch(compiler, arch, kernel):
    assembly = "\n".join(Assembly(compiler.inspect(kernel.source(arch))[1].assembly).lines)
    return [ACROSS_LANES.findall(part) for part in re.split("saveexec|v_cmpx", assembly, maxsplit=1)]


@both_compilers
@pytest.mark.parametrize("name", ["gfx90a", "gfx942", "gfx1100", "gfx1201"])
def test_no_instruction_that_reads_other_lanes_moves_into_a_branch(kind, name):
    arch = get_architecture(name)
    kernel = Kernel("wave.cpp", "branch", arch.wave_size, {"words": "kd::u32*"}, headers={"wave.cpp": BRANCH})
    before, inside = before_and_in_the_branch(kind(arch), arch, kernel)
    assert len(before) >= 8 and not inside
    if name == "gfx1100":
        unpinned = edited(kernel, arch, "arch/wave_amd.h", 'asm("" : "+v"(result));', "")
        assert "wmma" in before_and_in_the_branch(kind(arch), arch, unpinned)[1]
