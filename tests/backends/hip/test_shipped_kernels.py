"""What AMD's compilers make of the shipped kernels and tiles: hiprtc where it can, else clang."""

import re

import pytest
from dispatcher_emu import sanitize
from dispatcher_hip.compilers import Hiprtc, compiler_for

from dispatcher import setup_dispatcher
from dispatcher.core.call.samples import sample_inputs
from dispatcher.hardware.occupancy import occupancy
from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.plugin import Kernel, get_architecture
from tests.backends.hip.assembly import Assembly
from tests.backends.hip.toolchains import FIVE, both_compilers, edited
from tests.ops.fmha.engine import OnOneUnit

five = pytest.mark.parametrize("arch", [get_architecture(name) for name in FIVE], ids=FIVE)


def in_turn(rows, choices):
    """Each row on each architecture, with the choices taking turns. gfx1100, the tightest, takes all."""
    return [
        pytest.param(get_architecture(name), row, choice, id=f"{name}-{row}-{choice}")
        for i, name in enumerate(FIVE)
        for j, row in enumerate(rows)
        for choice in (choices if name == "gfx1100" else [choices[(i + j) % len(choices)]])
    ]


# The fields of a config, and the sizes of its inputs.
ATTENTION = {
    "plain": ({"data_type": "bf16", "mask": "causal"}, {}),
    "column-v": ({"data_type": "fp16", "vlayout": "c"}, {}),
    "everything": (
        {"data_type": "bf16", "mask": "bottom_right", "softcap": 30.0, "lse": True},
        {"bias": True, "alibi_slopes": True, "sinks": True, "page_size": 16, "seqlens_k": True},
    ),
}


def kernels_of(arch, config, sizes=None, packed=False, entry=""):
    dispatcher = setup_dispatcher(config, f"emu:{arch.name}")
    inputs = sample_inputs(dispatcher.config, sizes or {}, 0)
    if packed:
        inputs["weight"] = dispatcher.pack(inputs["weight"])
    kernels = [kernel for kernel in dispatcher.kernels(arch, **inputs) if kernel.entry != "strided_copy"]
    kernels = [kernel for kernel in kernels if kernel.entry.startswith(entry)]
    assert kernels
    return kernels


def build(arch, kernel, waves=1):
    """Its assembly, given that it fits and waits before each barrier."""
    _, resources = compiler_for(arch).inspect(kernel.source(arch))
    which = f"{kernel.entry} {dict(kernel.constants)}"
    assert (resources.spill_bytes, resources.scratch_bytes, resources.warnings) == (0, 0, ()), which
    assert kernel.shared_bytes + resources.static_shared_bytes <= arch.shared_per_block, which
    assert (
        occupancy(
            arch, kernel.threads, resources.registers, kernel.shared_bytes + resources.static_shared_bytes
        ).waves_per_simd
        >= waves
    ), which
    assert not Assembly(resources.assembly).early_barriers(), which
    return resources.assembly


def has_wide_loads(text):
    """And no flat ones, for which every wait for LDS would wait too."""
    return bool(re.search(r"global_load_(dwordx4|b128|lds_dwordx4)", text)) and "flat_load" not in text


@pytest.mark.hiprtc
def test_hiprtc_compiles_attention_for_gfx942():
    arch = get_architecture("gfx942")
    kernel = kernels_of(arch, {"op": "fmha", "hdim_q": 128})[0]
    _, resources = Hiprtc(arch).inspect(kernel.source(arch))
    assert "v_mfma_f32_32x32x8_f16" in resources.assembly and not resources.warnings


@pytest.mark.one_in(28)
@pytest.mark.parametrize(
    ("arch", "hdim", "kind"),
    in_turn([64, 128, 256], ["everything"]) + in_turn([64, 128, 256], ["plain", "column-v"]),
)
def test_attention(arch, hdim, kind):
    fields, sizes = ATTENTION[kind]
    for kernel in kernels_of(arch, {"op": "fmha", "hdim_q": hdim, **fields}, sizes):
        if kernel.entry != "attention":
            if kind == "plain":
                build(arch, kernel)
            continue
        assembly = Assembly(build(arch, kernel, waves=2 if hdim <= 128 else 1))
        loop = "\n".join(assembly.lines[at] for at in assembly.main_loop())
        assert has_wide_loads(loop)

        rows, keys, size = (kernel.constants[name] for name in ("kBlockM", "kBlockN", "kMatrixSize"))
        depth = (512 if arch.name == "gfx950" else 256) // size
        per_product = rows * keys * hdim // (size * size * depth) // (kernel.threads // arch.wave_size)
        element = "bf16" if fields["data_type"] == "bf16" else "f16"
        instruction = rf"v_{arch.matrix}_f32_{size}x{size}x{depth}_?{element}"
        assert len(re.findall(instruction, loop)) == 2 * per_product

        # P reaches every instruction of the second product in registers, and only RDNA3 moves it.
        uses = assembly.uses_of_products()
        assert len(uses["products"]) == per_product and not uses["writes"]
        moves = {line.split()[0] for line in uses["exchanges"]}
        assert moves == ({"v_permlanex16_b32"} if arch.name == "gfx1100" else set())


@pytest.mark.sweep
@five
@pytest.mark.parametrize("hdim", [64, 128])
@pytest.mark.parametrize("fields", [{"dropout": True, "data_type": "bf16"}, {"data_type": "fp32"}], ids=str)
def test_attention_for_training(arch, hdim, fields):
    for kernel in kernels_of(arch, {"op": "fmha", "hdim_q": hdim, "mask": "causal", "lse": True, **fields}):
        if kernel.entry == "attention":
            assert has_wide_loads(build(arch, kernel))


@pytest.mark.one_in(2)
@both_compilers
def test_a_barrier_waits_for_writes_where_a_fence_alone_would_not(kind):
    text = """KD_KERNEL(loop) {
      int* shared = reinterpret_cast<int*>(kd::shared_memory());
      int x = 0;
      for (int step = 0; step < p.steps; ++step) {
        kd::sync_block();
        x += shared[kd::thread_id() ^ 64];
        kd::sync_block();
        if (x > step) shared[kd::thread_id()] = p.data[x];
      }
      p.data[kd::thread_id()] = x;
    }"""
    arch = get_architecture("gfx942")
    kernel = Kernel("loop.cpp", "loop", 128, {"data": "int*", "steps": "i32"}, headers={"loop.cpp": text})
    fenced = edited(kernel, arch, "arch/threads.h", "  await_own_accesses();\n", "")
    early = [
        Assembly(kind(arch).inspect(each.source(arch))[1].assembly).early_barriers()
        for each in (kernel, fenced)
    ]
    assert not early[0] and early[1]


def test_the_analysis_sees_a_product_that_goes_through_lds():
    text = """.L1:
        v_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[6:7], 0
        v_exp_f32_e32 v8, v2
        ds_write_b32 v20, v8
        ds_read_b64 v[8:9], v21
        v_mfma_f32_16x16x16_f16 v[10:13], v[4:5], v[8:9], v[10:13]
        s_cbranch_scc1 .L1
        s_endpgm"""
    assert Assembly(text).uses_of_products() == {
        "products": [],
        "writes": ["ds_write_b32 v20, v8"],
        "exchanges": [],
    }


@pytest.mark.sweep
@pytest.mark.parametrize(("hdim", "vlayout"), [(64, "r"), (128, "r"), (128, "c"), (256, "r")])
@pytest.mark.parametrize("name", ["gfx942", "gfx950"])
def test_attention_has_no_bank_conflict_on_cdna(hdim, vlayout, name):
    sizes = {"batch": 1, "nhead_q": 1, "seqlen_q": 72, "seqlen_k": 128}
    for shape, variant in (("prefill", OnOneUnit("mfma")), ("decode", "mfma")):
        fmha = setup_dispatcher({"op": "fmha", "hdim_q": hdim, "vlayout": vlayout}, f"emu:{name}", variant)
        assert fmha.explain(**sample_inputs(fmha.config, sizes, 0)).notes["shape"] == shape
        with sanitize() as report:
            fmha.run(**sample_inputs(fmha.config, sizes, 0))
        assert {access.writes for access in report.shared_accesses} == {False, True}
        assert not report.bank_conflicts, str(report)


@pytest.mark.one_in(34)
@pytest.mark.parametrize(
    ("arch", "weight_format", "packed"),
    in_turn(FORMATS, [False, True]),
)
def test_gemv(arch, weight_format, packed):
    data_type = "bf16" if packed else "fp32"
    config = {"op": "gemv", "weight_format": weight_format, "data_type": data_type}
    sizes = {"x_type": "float"} if weight_format == "int8" else {}
    for kernel in kernels_of(arch, config, sizes, packed, "gemv"):
        # The fewest vectors and the most stand for those between, but for the format nearest the limit.
        if (arch.name, weight_format) == ("gfx1100", "int8") or kernel.constants["kVectors"] in (1, 8):
            assembly = build(arch, kernel)
            assert f"v_{arch.matrix}_f32_16x16x16" in assembly and has_wide_loads(assembly)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("name", "weight_format"), [("gfx1100", "q4_0"), ("gfx1100", "q6_k"), ("gfx1201", "q4_1")]
)
def test_packed_float32_gemv_stays_in_rdnas_registers(name, weight_format):
    arch, config = get_architecture(name), {"op": "gemv", "weight_format": weight_format, "data_type": "fp32"}
    for kernel in kernels_of(arch, config, packed=True, entry="gemv"):
        if kernel.constants["kVectors"] >= 4:
            build(arch, kernel)


@pytest.mark.one_in(3)
@five
def test_integer_gemv(arch):
    for kernel in kernels_of(arch, {"op": "gemv", "weight_format": "int8"}, entry="gemv"):
        assembly = build(arch, kernel)
        assert "v_dot4" in assembly and has_wide_loads(assembly)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("arch", "weight_format", "data_type"),
    in_turn(["int8", "q8_0", "q5_k", "q6_k"], ["bf16", "fp16", "fp32"]),
)
def test_many_vectors(arch, weight_format, data_type):
    config = {"op": "gemv", "weight_format": weight_format, "data_type": data_type}
    entry, sums = ("gemm_integer", "i32") if weight_format == "int8" else ("gemm_portable", "f32")
    for kernel in kernels_of(arch, config, entry=entry):
        assembly = build(arch, kernel)
        assert f"v_{arch.matrix}_{sums}_16x16" in assembly and has_wide_loads(assembly)


@pytest.mark.one_in(6, start=3)
@pytest.mark.parametrize(("arch", "data_type", "function"), in_turn(["bf16"], ["softmax", "layernorm"]))
def test_reductions(arch, data_type, function):
    for kernel in kernels_of(arch, {"op": "reduce", "function": function, "data_type": data_type}):
        assembly = build(arch, kernel)
        assert "_dpp" in assembly and has_wide_loads(assembly)


@pytest.mark.one_in(3)
@five
@pytest.mark.parametrize(("style", "angles"), [("half", "base"), ("interleaved", "tables")])
def test_rope(arch, style, angles):
    kernels = kernels_of(arch, {"op": "rope", "hdim": 128, "style": style}, {"angles": angles})
    wide, _narrow = [build(arch, kernel) for kernel in kernels]
    assert has_wide_loads(wide)


@pytest.mark.sweep
@five
@pytest.mark.parametrize("hdim", [64, 128, 256])
def test_an_fp8_cache(arch, hdim):
    types = {"data_type": "bf16", "kv_data_type": "fp8"}
    attention = kernels_of(arch, {"op": "fmha", "hdim_q": hdim, **types}, {"page_size": 16})
    append = kernels_of(arch, {"op": "kv_append", "hdim": hdim, **types})
    for kernel in (*(each for each in attention if each.entry == "attention"), append[0]):
        assembly = build(arch, kernel)
        assert has_wide_loads(assembly)
        assert arch.name != "gfx942" or not re.search(r"v_\w*_fp8", assembly)
