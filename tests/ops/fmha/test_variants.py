"""Routing, the choice of splits, and the shipped NVIDIA tiles as the real compiler builds them."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from dispatcher_cuda.nvrtc import Nvrtc

from dispatcher import FmhaKernelConfig, setup_dispatcher
from dispatcher.core.call.routing import Router
from dispatcher.core.plugins.targets import get_device
from dispatcher.ops.fmha import tuning as tiles
from dispatcher.ops.fmha.variants import VARIANTS
from dispatcher.plugin import ARCHITECTURES, get_architecture
from tests.ops.fmha.inputs import same_bits, sample
from tests.support import on_target, to_host

HOPPER = get_architecture("sm_90")


def tensor(*shape):
    return np.broadcast_to(np.zeros(shape[-1], np.float16), shape)


def on_hopper(q, k, v=None, fields=None, **operands):
    """What an H100 would run."""
    fmha = setup_dispatcher(FmhaKernelConfig(**fields or {}))
    call = fmha._request((q, k, k if v is None else v), operands).call
    return Router("fmha").explain(call, get_device("emu:sm_90"))


@pytest.mark.parametrize(
    ("q", "k", "variant", "splits"),
    [
        ((4, 16, 4096), (4, 16, 4096), "wgmma", 1),
        ((2, 8, 128), (2, 8, 128), "wgmma", 1),
        ((1, 32, 1), (1, 8, 32768), "wgmma", 16),
        ((64, 32, 1), (64, 8, 8192), "wgmma", 1),
        ((1, 32, 1), (1, 8, 100), "wgmma", 1),
        ((1, 2, 256), (1, 2, 65536), "wgmma", 16),
    ],
)
def test_shapes_choose_the_variant_and_the_split(q, k, variant, splits):
    chosen = on_hopper(tensor(*q, 128), tensor(*k, 128))
    assert (chosen.variant, chosen.notes["splits"]) == (variant, splits)


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [((2, 11, 380, 128), "decode"), ((2, 11, 390, 128), "prefill"), ((2, 8, 128, 256), "prefill")],
)
def test_a_small_call_takes_the_smaller_tile_while_one_round_holds_it(sizes, shape):
    chosen = on_hopper(tensor(*sizes), tensor(*sizes), fields={"hdim_q": sizes[-1]})
    assert (chosen.variant, chosen.notes["shape"]) == ("wgmma", shape)


@pytest.mark.parametrize(("hdim", "vlayout"), [(64, "r"), (128, "c")])
def test_small_calls_as_they_are_routed(gpu_target, hdim, vlayout):
    fmha = setup_dispatcher(FmhaKernelConfig(hdim_q=hdim, vlayout=vlayout, mask="bottom_right"), gpu_target)
    for seqlen_q, seqlen_k in ((150, 152), (333, 200), (70, 1000)):
        inputs = sample(fmha.config, nhead_q=6, nhead_k=2, seqlen_q=seqlen_q, seqlen_k=seqlen_k)
        assert fmha.run(**inputs, check="full").check.passed


def test_what_tma_cannot_read_goes_to_mma_with_the_reason():
    x = np.zeros((2, 4, 256, 128), np.float16)
    shifted = np.zeros(x.size + 1, np.float16)[1:].reshape(x.shape)
    wide = tensor(2, 4, 256, 256)
    lengths = np.int32([9, 250])
    for chosen, reason in [
        (on_hopper(shifted, x), "TMA cannot read q"),
        (on_hopper(x, x[:, :, ::-1]), "TMA cannot read k"),
        (on_hopper(x, x, shifted), "TMA cannot read v"),
        (
            on_hopper(x, x.swapaxes(1, 2)[:, :250], block_table=np.int32([[0], [1]]), seqlens_k=lengths),
            "block_table",
        ),
        (on_hopper(wide, wide, fields={"hdim_q": 256}, num_splits=2), "split"),
        (on_hopper(x, x[:, :, :0]), "empty"),
    ]:
        assert chosen.variant == "mma"
        assert reason in chosen.losers["wgmma"]


@pytest.mark.parametrize(
    ("seqlen_q", "keys", "operands", "variant", "v"),
    [
        (4096, 96, {}, "wgmma", "column-major"),
        (1, 96, {}, "wgmma", "column-major"),
        (4096, 99, {}, "wgmma", "column-major, copied"),
        (1, 99, {}, "mma", "column-major"),
        (4096, 96, {"seqlens_k": np.int32([9, 96])}, "mma", "column-major"),
    ],
)
def test_column_major_v_is_copied_only_for_prefill_at_odd_lengths(seqlen_q, keys, operands, variant, v):
    fmha = setup_dispatcher(FmhaKernelConfig(vlayout="c"))
    tensors = (tensor(2, 8, seqlen_q, 128), tensor(2, 8, keys, 128), np.zeros((2, 8, 128, keys), np.float16))
    call = fmha._request(tensors, operands).call
    winner = Router("fmha").choose(call, HOPPER, "cuda:0")
    plan = winner.plan(call, HOPPER)
    assert (winner.name, plan.notes["v"]) == (variant, v)
    assert (plan.launches[-1].arguments["v"].buffer == "v") == ("copied" not in v)
    assert {launch.kernel.key for launch in plan.launches} <= {kernel.key for kernel in fmha.kernels(HOPPER)}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("vlayout", ["r", "c"])
def test_every_tile_fits_in_shared_memory(name, vlayout):
    for hdim in (1, 64, 96, 128, 192, 256):
        for fields in ({}, {"dropout": True}, {"data_type": "fp32"}):
            config = FmhaKernelConfig(hdim_q=hdim, vlayout=vlayout, **fields)
            for kernel in setup_dispatcher(config).kernels(name):
                assert kernel.shared_bytes <= ARCHITECTURES[name].shared_per_block


@pytest.mark.one_in(6, start=1)
@pytest.mark.parametrize("hdim", [64, 128, 256])
@pytest.mark.parametrize(("data_type", "vlayout"), [("bf16", "r"), ("fp16", "c")])
def test_shipped_tiles_neither_spill_nor_serialize_wgmma(hdim, data_type, vlayout):
    config = FmhaKernelConfig(data_type=data_type, hdim_q=hdim, vlayout=vlayout)
    kernels = setup_dispatcher(config).kernels(HOPPER)
    instructions = {"attention_hopper": "wgmma.mma_async", "attention": "mma.sync", "attention_merge": "ex2"}
    instructions["strided_copy"] = "griddepcontrol.wait"
    assert {kernel.entry for kernel in kernels} == instructions.keys()
    for kernel in kernels:
        _, report = Nvrtc(HOPPER).inspect(kernel.source(HOPPER))
        assert (report.spill_bytes, report.scratch_bytes, report.warnings) == (0, 0, ()), kernel.constants
        assert instructions[kernel.entry] in report.assembly


@pytest.mark.sweep
@pytest.mark.parametrize(("hdim", "bias"), [(64, "additive"), (128, "bool"), (256, "additive")])
def test_nor_do_those_of_wgmma_for_a_bias(hdim, bias):
    fmha = setup_dispatcher(FmhaKernelConfig(hdim_q=hdim), variant="wgmma")
    kernel = fmha.kernels(HOPPER, **sample(fmha.config, bias=bias))[0]
    _, report = Nvrtc(HOPPER).inspect(kernel.source(HOPPER))
    assert (report.spill_bytes, report.warnings) == (0, ())


@pytest.mark.sweep
@pytest.mark.parametrize("hdim", [64, 128, 256])
def test_nor_do_those_of_wgmma_for_pages(hdim):
    fmha = setup_dispatcher(FmhaKernelConfig(hdim_q=hdim), variant="wgmma")
    for kernel in fmha.kernels(HOPPER, **sample(fmha.config, page_size=16)):
        _, report = Nvrtc(HOPPER).inspect(kernel.source(HOPPER))
        assert (report.spill_bytes, report.warnings) == (0, ()), kernel.constants


@pytest.mark.sweep
@pytest.mark.parametrize("hdim", [64, 128, 256])
@pytest.mark.parametrize("name", ["sm_80", "sm_100", "sm_120"])
def test_nor_does_prefill_on_other_nvidia_gpus(name, hdim):
    arch = get_architecture(name)
    kernel = setup_dispatcher(FmhaKernelConfig(data_type="bf16", hdim_q=hdim)).kernels(arch)[0]
    assert not kernel.constants["kCanSplit"]
    assert Nvrtc(arch).inspect(kernel.source(arch))[1].spill_bytes == 0


def test_no_buffer_goes_back_to_tma_while_it_is_being_read():
    """The arrival can overtake an ldmatrix, unless a fence lies between them."""
    fmha = setup_dispatcher(FmhaKernelConfig(vlayout="c"), variant="wgmma")
    kernel = fmha.kernels(HOPPER, **sample(fmha.config))[0]
    assembly = Nvrtc(HOPPER).inspect(kernel.source(HOPPER))[1].assembly
    steps = re.findall(r"ldmatrix|fence\.proxy\.async|mbarrier\.arrive", assembly)
    assert "ldmatrix" in steps
    assert ("ldmatrix", "mbarrier.arrive") not in set(pairwise(steps))


@pytest.mark.sweep
@pytest.mark.parametrize("hdim", [64, 128])
@pytest.mark.parametrize(
    ("variant", "fields"), [("wgmma", {"dropout": True}), ("mma", {"data_type": "fp32"})]
)
def test_nor_do_those_for_dropout_and_float32(hdim, variant, fields, request):
    if (hdim, variant) == (64, "mma"):
        request.applymarker(pytest.mark.xfail(reason="its 32 rows for each wave spill 84 bytes", strict=True))
    kernel = setup_dispatcher(FmhaKernelConfig(hdim_q=hdim, **fields), variant=variant).kernels(HOPPER)[0]
    _, report = Nvrtc(HOPPER).inspect(kernel.source(HOPPER))
    assert (report.spill_bytes, report.warnings) == (0, ())


@pytest.mark.sweep
def test_a_tile_that_is_too_large_shows_in_the_report():
    tile = tiles.HOPPER.choice(HOPPER, case="prefill", hdim=64)
    greedy = type(VARIANTS[-1])(("prefill", replace(tile, keys=192, stages=2)))
    kernel = setup_dispatcher(FmhaKernelConfig(hdim_q=64), variant=greedy).kernels(HOPPER)[0]
    _, report = Nvrtc(HOPPER).inspect(kernel.source(HOPPER))
    assert report.spill_bytes > 0
    assert any("serialized" in warning for warning in report.warnings)


def test_a_packed_sequence_is_untouched_by_its_neighbours(engine):
    fmha = engine.setup(mask="bottom_right")
    inputs = sample(fmha.config, 0, seqlens_q=[70, 150, 40], seqlens_k=[90, 170, 300])
    clean = engine.run(fmha, inputs)[0]
    for name, (start, end) in (("q", (70, 220)), ("k", (90, 260)), ("v", (90, 260))):
        inputs[name][:start] = inputs[name][end:] = np.nan
    assert same_bits(to_host(fmha(**engine.place(inputs)))[0][70:220], clean[70:220])


@pytest.mark.parametrize(("hdim", "page_size"), [(64, 8), (128, 16), (128, 48), (256, 256)])
def test_pages_in_fused_and_head_major_caches(gpu, hdim, page_size):
    fmha = gpu.setup(hdim_q=hdim, mask="bottom_right")
    calls = []
    splits = 1 if gpu.variant == "wgmma" and hdim > 128 else 3
    for sizes in ({"seqlen_q": 1}, {"seqlen_q": 2, "num_splits": splits}, {"seqlen_q": 200}):
        inputs = sample(fmha.config, 0, seqlens_k=[700, 0, 1, 33, 512], page_size=page_size, **sizes)
        fused = np.stack([inputs["k"], inputs["v"]], axis=1)
        head_major = inputs["v"].swapaxes(1, 2).copy().swapaxes(1, 2)
        calls += [inputs, inputs | {"k": fused[:, 0], "v": head_major}]
    assert len(gpu.run_each(fmha, calls)) == len(calls)


def test_the_counter_of_jobs_is_cleared_by_a_prepared_kernel():
    fmha = setup_dispatcher(FmhaKernelConfig(mask="causal"))
    call = fmha._request([tensor(4, 16, 4096, 128)] * 3, {}).call
    clear, attention = Router("fmha").choose(call, HOPPER, "cuda:0").plan(call, HOPPER).launches
    cleared, counter = clear.arguments["target"], attention.arguments["item_counter"]
    assert replace(cleared, dtype=counter.dtype) == counter and clear.arguments["value"] == 0
    assert clear.kernel.key in {kernel.key for kernel in fmha.kernels(HOPPER)}


@pytest.mark.parametrize("word", [0, 5, 2**64 - 1, 0xB5AD4ECEDA1CE2A9 + 5])
def test_jobs_are_dealt_once_whatever_the_scratch_memory_held(gpu_target, word):
    fmha = setup_dispatcher(FmhaKernelConfig(hdim_q=64, mask="causal"), gpu_target)
    inputs = sample(fmha.config, 0, batch=9, nhead_q=16, seqlen_q=400)
    inputs = {name: on_target(value, gpu_target) for name, value in inputs.items()}
    plan = fmha.explain(**inputs)
    if plan.variant != "wgmma":
        pytest.skip("only wgmma deals jobs")
    first = to_host(fmha.run(**inputs).output)
    out = on_target(np.zeros_like(first), gpu_target)
    # Freed at once, so the next scratch memory.
    on_target(np.full(plan.scratch_bytes // 8 - 1, word, np.uint64), gpu_target)
    assert same_bits(to_host(fmha(**inputs, out=out)), first)
