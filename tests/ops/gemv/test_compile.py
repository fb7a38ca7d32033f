"""The real compilers keep the kernels in registers, and use the instructions that we mean."""

import pytest

from dispatcher.plugin import get_architecture
from tests.ops.gemv.helpers import KINDS, Gemv
from tests.support import compile_cleanly

INSTRUCTIONS = {
    "sm_90": ("mma.sync", "dp4a"),
    "gfx942": ("v_mfma_f32_16x16x16", "v_dot4"),
    "gfx1100": ("v_wmma_f32_16x16x16", "v_dot4"),
}


def inspect_all(arch_name, kind, data_type, packed, vectors):
    arch = get_architecture(arch_name)
    gemv = Gemv(kind, "emu:sm_80", data_type)
    inputs = gemv.inputs()
    if packed:
        inputs["weight"] = gemv.dispatcher.pack(inputs["weight"])
    kernels = [each for each in gemv.dispatcher.kernels(arch, **inputs) if each.entry.startswith("gemv")]
    assert {kernel.constants["kVectors"] for kernel in kernels} == {1, 2, 4, 8}
    for kernel in (each for each in kernels if each.constants["kVectors"] == vectors):
        resources = compile_cleanly(kernel, arch)
        assert INSTRUCTIONS[arch_name][kind == "dot"] in resources.assembly
        assert kernel.shared_bytes <= arch.shared_per_block


@pytest.mark.one_in(8)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "arch", ["sm_90", *(pytest.param(name, marks=pytest.mark.hiprtc) for name in ("gfx942", "gfx1100"))]
)
def test_no_spills(arch, kind):
    inspect_all(arch, kind, "bf16", True, 1)
    inspect_all(arch, kind, "fp32", False, 8)


@pytest.mark.parametrize("kind", KINDS)
def test_prepare_covers_every_size(kind):
    gemv = Gemv(kind, "emu:sm_80")
    prepared = {kernel.key for kernel in gemv.dispatcher.kernels("sm_90", **gemv.inputs())}
    for n, k, m in [(1, 0, 1), (500, 4099, 3), (16, 1, 20)]:
        inputs = gemv.inputs(n=n, k=k + -k % gemv.block, m=m)
        if kind == "dot":
            inputs |= {"input_scale": 0.1 * n, "weight_zero_point": m}
        assert {kernel.key for kernel in gemv.dispatcher.kernels("sm_90", **inputs)} == prepared
