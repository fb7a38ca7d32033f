"""The sanitizer is clean on every kernel that we ship, at the edges of its shapes."""

import numpy as np
import pytest
from dispatcher_emu import SanitizerError, sanitize

from dispatcher import FmhaKernelConfig, GemvConfig, ReduceConfig, RopeConfig, setup_dispatcher
from dispatcher.ops.reduce.tuning import TILES
from dispatcher.ops.reduce.variants import PortableReduce
from dispatcher.plugin import get_architecture
from tests.support import planted, shifted

VENDORS = ["emu:sm_80", "emu:gfx942"]
FAMILIES = [*VENDORS, "emu:gfx1100", "emu:gfx1201"]


def run_clean(config, target, cases, variant=None, packed=False):
    """Each case as it comes, and the first also with every tensor misaligned. `run` checks the results."""
    op = setup_dispatcher(config, target, variant)
    calls = [op.op.sample_inputs(op.config, np.random.default_rng(0), **sizes) for sizes in cases]
    tensors = {name: value for name, value in calls[0].items() if isinstance(value, np.ndarray)}
    calls.append(calls[0] | {name: shifted(tensor) for name, tensor in tensors.items()})
    with sanitize() as report:
        for inputs in calls:
            op.run(**inputs | ({"weight": op.pack(inputs["weight"])} if packed else {}))
    assert report.launches >= len(calls)
    return report


def heads(seqlen_q, seqlen_k, **others):
    return {"batch": 1, "nhead_q": 2, "nhead_k": 1, "seqlen_q": seqlen_q, "seqlen_k": seqlen_k, **others}


RAGGED = [heads(33, 67), heads(1, 1), heads(130, 129), heads(1, 200, num_splits=3), heads(70, 2)]
SEQUENCES = {"nhead_q": 2, "nhead_k": 1, "seqlens_q": [70, 0, 1, 5], "seqlens_k": [71, 9, 130, 0]}
DECODING = {"nhead_q": 4, "nhead_k": 1, "seqlen_q": 1, "seqlens_k": [1, 0, 150]}


@pytest.mark.one_in(3, start=1)
@pytest.mark.parametrize("target", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {"hdim_q": 64, "mask": "bottom_right", "lse": True},
        {"hdim_q": 100, "hdim_v": 19, "vlayout": "c", "data_type": "bf16"},
    ],
    ids=["even", "odd"],
)
def test_attention(target, options):
    run_clean(FmhaKernelConfig(**options), target, RAGGED)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("target", VENDORS)
@pytest.mark.parametrize(
    ("options", "cases"),
    [
        ({"hdim_q": 256, "layout": "bshd"}, [heads(33, 67), heads(1, 70)]),
        ({"hdim_q": 32, "mask": "bottom_right"}, [SEQUENCES, SEQUENCES | {"page_size": 3}]),
        ({"hdim_q": 64, "vlayout": "c"}, [heads(20, 393)]),
        ({"hdim_q": 32}, [DECODING, DECODING | {"page_size": 16, "num_splits": 4}]),
        (
            {"hdim_q": 32, "mask": "top_left", "window_left": 20, "softcap": 9.0},
            [heads(q, k, bias="additive", alibi_slopes=True, sinks=True) for q, k in ((131, 77), (2, 3))],
        ),
    ],
    ids=["wide", "packed", "skewed", "cached", "features"],
)
def test_attention_beyond_the_plain_call(target, options, cases):
    run_clean(FmhaKernelConfig(**options), target, cases)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("target", VENDORS)
@pytest.mark.parametrize(
    ("options", "angles"),
    [
        ({"hdim": 64}, "base"),
        ({"hdim": 80, "rotary_dim": 32, "style": "half"}, "tables"),
        ({"hdim": 6, "style": "half", "data_type": "fp32", "layout": "bhsd"}, "inv_freq"),
    ],
)
def test_rope(target, options, angles):
    cases = [{"seqlen": 7, "nhead_q": 5}, {"batch": 1, "seqlen": 1, "nhead_q": 1, "nhead_k": 0}]
    run_clean(RopeConfig(**options), target, [sizes | {"angles": angles} for sizes in cases])


@pytest.mark.sweep
@pytest.mark.parametrize("target", VENDORS)
@pytest.mark.parametrize("packed", [False, True], ids=["raw", "packed"])
@pytest.mark.parametrize("weight_format", ["q4_0", "q4_1", "q8_0", "q4_k", "q6_k"])
def test_gemv_of_blocks(target, weight_format, packed):
    block = 256 if weight_format.endswith("k") else 32
    cases = [{"n": 3, "k": 3 * block}, {"n": 1, "k": block}, {"n": 35, "k": 2304}]
    run_clean(GemvConfig(weight_format=weight_format), target, cases, packed=packed)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("target", FAMILIES[:3])
@pytest.mark.parametrize("x_type", ["int8", "float"])
def test_gemv_of_bytes(target, x_type):
    cases = [{"n": 3, "k": 97}, {"n": 1, "k": 1}, {"n": 19, "k": 2100}, {"n": 5, "k": 96, "m": 11}]
    run_clean(GemvConfig(weight_format="int8"), target, [sizes | {"x_type": x_type} for sizes in cases])


@pytest.mark.one_in(4, start=2)
@pytest.mark.parametrize("target", VENDORS)
@pytest.mark.parametrize("function", ["softmax", "layernorm"])
def test_reductions(target, function):
    shapes = [(5, 33), (1, 1), (70, 64), (2, 8200), (1, 20_001), (1, 120_003)]
    cases = [{"rows": rows, "length": length} for rows, length in shapes]
    run_clean(ReduceConfig(data_type="fp16", function=function), target, cases)


def test_a_reduction_over_a_cluster():
    tile = next(tile for tile in TILES.choices(get_architecture("sm_90")) if tile.cluster == 4)
    config, cases = ReduceConfig(data_type="fp16", function="layernorm"), [{"rows": 2, "length": 9001}]
    run_clean(config, "emu:sm_90", cases, PortableReduce(tiles=(tile,)))


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("target", "variant", "file", "old"),
    [
        ("emu:gfx942", "fmha/mfma", "arch/threads.h", "emu::sync_block();"),
        ("emu:sm_80", "fmha/mma", "arch/threads.h", "emu::sync_block();"),
        ("emu:sm_80", "fmha/mma", "arch/memory.h", "emu::wait_copies(kPending);"),
    ],
)
def test_attention_without_its_barriers_or_waits_is_caught(target, variant, file, old):
    faulty = planted(variant, file, old, ";")
    with pytest.raises(SanitizerError) as caught:
        run_clean(FmhaKernelConfig(hdim_q=32), target, [heads(130, 129)], faulty)
    assert caught.value.kind in ("race", "unwritten")
    assert caught.value.stack[-1].file == "fmha/forward/portable.cpp"


@pytest.mark.sweep
@pytest.mark.parametrize("target", FAMILIES)
def test_an_fp8_cache(target):
    attention = FmhaKernelConfig(hdim_q=64, kv_data_type="fp8", mask="bottom_right")
    run_clean(attention, target, [*RAGGED, DECODING | {"page_size": 16}])
    run_clean("kv_append_fp8", target, [{"packed": True, "page_size": 16}, {"angles": "tables"}])
