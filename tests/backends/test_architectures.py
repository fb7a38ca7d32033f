"""Every op on the architectures that the ops' own tests leave out, and on those with little shared memory."""

from copy import copy

import pytest

from dispatcher import setup_dispatcher
from dispatcher.core.call.samples import sample_inputs
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import get_device
from dispatcher.hardware.occupancy import occupancy
from dispatcher.plugin import get_architecture
from dispatcher.validation.suite import Suite
from tests.backends.hip.test_shipped_kernels import ATTENTION, kernels_of
from tests.backends.isa.test_kernels import EVERY_FILE
from tests.support import compile_cleanly

# One of each family. Its others differ only in how many units and registers they have.
AMD = ("gfx908", "gfx1030", "gfx1151")
CASES = {case.name: case for case in Suite(EVERY_FILE)}


def run(name, target, **fields):
    case = CASES[name]
    dispatcher = setup_dispatcher(case.config.model_copy(update=fields), target)
    assert dispatcher.run(**sample_inputs(dispatcher.config, case.sizes, 0)).check.passed


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "target", ["emu:sm_75", "emu:sm_89", *(f"{backend}:{arch}" for backend in ("emu", "isa") for arch in AMD)]
)
def test_every_kernel_file(target, name):
    run(name, target)


@pytest.mark.parametrize("target", ["emu:sm_75", "isa:gfx908", "isa:gfx1030"])
def test_bfloat16_without_the_usual_instruction(target):
    run("gemv of blocks", target, data_type="bf16")


@pytest.fixture(scope="module")
def turings():
    return {}


@pytest.fixture
def as_turing(gpu_target, turings, monkeypatch):
    """The GPU, with the plans and the PTX of sm_75, which its driver compiles."""
    if not gpu_target.startswith("cuda"):
        pytest.skip("PTX is for NVIDIA's GPUs")
    from dispatcher_cuda.nvrtc import Nvrtc

    class Ptx(Nvrtc):
        def compile(self, source):
            return self.inspect(source)[1].assembly.encode() + b"\0"

    if not turings:
        device = turings[0] = copy(get_device(gpu_target))
        device.arch = get_architecture("sm_75")
        device.compiler = Ptx(device.arch)
        device.compiler.identity += " as PTX"
    monkeypatch.setattr(registry().backend("cuda"), "_devices", turings)
    return gpu_target


# Between them, these have every instruction that is sm_75's own.
USUAL = (
    "paged decoding, and its guard",
    "many vectors, after packing and in parts",
    "many 8-bit vectors",
    "append to fp8 pages",
)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name not in USUAL)) for name in CASES]
)
def test_sm_75_runs_on_a_later_gpu(as_turing, name):
    run(name, as_turing)


def attention(op, hdim, data_type, **fields):
    return {"op": op, "hdim_q": hdim, "data_type": data_type, "mask": "bottom_right", **fields}


@pytest.mark.sweep
@pytest.mark.parametrize("pages", [{}, {"page_size": 16}], ids=["dense", "paged"])
@pytest.mark.parametrize(
    ("target", "data_type"),
    [("emu:sm_75", "fp16"), ("emu:sm_89", "bf16"), ("isa:gfx1151", "fp32"), ("isa:gfx908", "fp32")],
)
def test_the_widest_heads(target, data_type, pages):
    """In float32 on RDNA two waves load all, so their tiles do not wait in registers."""
    fmha = setup_dispatcher(attention("fmha", 256, data_type), target)
    sizes = {"batch": 1, "nhead_q": 1, "seqlen_q": 20, "seqlen_k": 53}
    assert fmha.run(**sample_inputs(fmha.config, sizes | pages, 0)).check.passed


@pytest.mark.sweep
@pytest.mark.parametrize("keys", [53, 700], ids=["whole", "split"])
def test_the_widest_heads_of_an_fp8_cache_on_rdna4(keys):
    fmha = setup_dispatcher(attention("fmha", 256, "bf16", kv_data_type="fp8"), "isa:gfx1201")
    sizes = {"batch": 1, "nhead_q": 1, "seqlen_q": 20, "seqlen_k": keys, "page_size": 16}
    assert fmha.run(**sample_inputs(fmha.config, sizes, 0)).check.passed


EVERY_OPERAND = ATTENTION["everything"][1]
TIGHT = {
    f"{name}-{hdim}": (config, sizes, entry)
    for hdim in (64, 128, 256)
    for name, config, sizes, entry in (
        ("plain", attention("fmha", hdim, "fp16"), {}, "attention"),
        ("everything", attention("fmha", hdim, "bf16", softcap=30.0), EVERY_OPERAND, "attention"),
        ("fp8", attention("fmha", hdim, "fp16", kv_data_type="fp8"), {"page_size": 16}, "attention"),
        ("bf16", attention("fmha", hdim, "bf16"), {}, "attention"),
        ("fp32", attention("fmha", hdim, "fp32"), {}, "attention"),
        ("paged", attention("fmha", hdim, "fp16"), {"page_size": 16}, "attention"),
        ("bias", attention("fmha", hdim, "fp16"), {"bias": True}, "attention"),
        ("dropout", attention("fmha", hdim, "fp16", dropout=True), {}, "attention"),
        ("backward", attention("fmha_bwd", hdim, "fp16"), {}, ""),
        ("backward-bf16", attention("fmha_bwd", hdim, "bf16"), {}, ""),
    )
} | {
    f"{weights}-{data_type}": ({"op": "gemv", "weight_format": weights, "data_type": data_type}, {}, "gem")
    for weights, data_type in (("q4_k", "fp16"), ("q6_k", "bf16"), ("int8", "fp32"))
} | {"layernorm": ({"op": "reduce", "function": "layernorm", "data_type": "bf16"}, {}, "")}  # fmt: skip


@pytest.mark.sweep
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", TIGHT)
@pytest.mark.parametrize("name", ["sm_75", "sm_89", *AMD])
def test_no_spills(name, kind, request):
    if name == "sm_89" and kind in ("everything-256", "bias-256", "dropout-64"):
        request.applymarker(pytest.mark.xfail(strict=True, reason="it spills up to 124 bytes"))
    arch, (config, sizes, entry) = get_architecture(name), TIGHT[kind]
    for kernel in kernels_of(arch, config, sizes, entry=entry):
        compile_cleanly(kernel, arch)
        assert kernel.shared_bytes <= arch.shared_per_block


@pytest.mark.sweep
@pytest.mark.parametrize(("op", "function"), [("reduce", "add_rmsnorm"), ("reduce_bwd", "log_softmax")])
@pytest.mark.parametrize("name", ["sm_75", *AMD])
def test_rows_of_two_tensors_do_not_spill(name, op, function):
    arch = get_architecture(name)
    for kernel in kernels_of(arch, {"op": op, "function": function, "data_type": "bf16"}):
        compile_cleanly(kernel, arch)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["sm_86", "sm_89", "sm_120"])
@pytest.mark.parametrize(
    ("config", "entry"),
    [
        (attention("fmha", 128, "bf16"), "attention"),
        (attention("fmha_bwd", 128, "bf16"), "attention_backward"),
        ({"op": "gemv", "weight_format": "q4_k", "data_type": "bf16"}, "gemm_portable"),
        ({"op": "gemv", "weight_format": "int8"}, "gemm_integer"),
    ],
    ids=["forward", "backward", "quantized", "integer"],
)
def test_each_scheduler_has_two_warps_in_100_kib(name, config, entry):
    arch = get_architecture(name)
    for kernel in kernels_of(arch, config, entry=entry):
        if kernel.entry == entry:
            registers = compile_cleanly(kernel, arch).registers
            assert occupancy(arch, kernel.threads, registers, kernel.shared_bytes).waves_per_simd >= 2
