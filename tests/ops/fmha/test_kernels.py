"""The kernels against the reference, which `run` applies, over head sizes, layouts and lengths."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatcher import FmhaKernelConfig, setup_dispatcher
from tests.ops.fmha.engine import Engine, few_examples
from tests.ops.fmha.features import shapes
from tests.ops.fmha.inputs import CHARACTERS, same_bits, sample, with_character
from tests.support import to_host

# Within a tile, just past one, and decode with and without a split.
SMALL = [
    {"seqlen_q": 20, "seqlen_k": 8},
    {"seqlen_q": 129, "seqlen_k": 200, "batch": 1},
    {"seqlen_q": 1, "seqlen_k": 328, "nhead_q": 6, "nhead_k": 2},
    {"seqlen_q": 3, "seqlen_k": 520, "num_splits": 3},
]
# Many tiles of keys, odd lengths, more blocks than a GPU holds at once, and decode over a long cache.
LARGE = [
    {"seqlen_q": 1111, "seqlen_k": 1111, "batch": 1, "nhead_q": 2},
    {"seqlen_q": 390, "seqlen_k": 1000, "batch": 1, "nhead_q": 3, "nhead_k": 1},
    {"seqlen_q": 270, "seqlen_k": 248, "batch": 7, "nhead_q": 18, "nhead_k": 6},
    {"seqlen_q": 1, "seqlen_k": 3000, "batch": 3, "nhead_q": 16, "nhead_k": 2},
]


@pytest.mark.parametrize("vlayout", ["r", "c"])
def test_real_model(engine, layer12, vlayout):
    fmha = engine.setup(data_type="bf16", mask="causal", vlayout=vlayout, lse=False)
    inputs = {name: layer12[name] for name in "qkv"}
    if vlayout == "c":  # Rows of 150 keys, which start at no multiple of 16 bytes, and then rows that do.
        v = np.ascontiguousarray(inputs["v"].swapaxes(2, 3))
        calls = [
            inputs | {"v": v},
            inputs | {"v": np.concatenate([v, v[..., :2] * np.nan], axis=3).astype(v.dtype)[..., :150]},
        ]
    else:
        calls = [inputs]
    own = layer12["attn_out"].astype(np.float64)
    for out in engine.run_each(fmha, calls):
        assert np.linalg.norm(out.astype(np.float64) - own) < 5e-3 * np.linalg.norm(own)


@pytest.mark.one_in(2)  # Each character once, and the masks in turn.
@pytest.mark.parametrize(
    ("character", "mask"),
    [
        (character, mask)
        for turn, character in enumerate(CHARACTERS)
        for mask in sorted(["no", "bottom_right"], reverse=turn % 2 == 0)
    ],
)
def test_no_shape_or_kind_of_input_is_rejected(engine, mask, character):
    fmha, calls = engine.setup(mask=mask), []

    @few_examples(8 if engine.emulated else 12)
    @given(shapes(270 if engine.emulated else 600), st.sampled_from([None, None, 2, 7]), st.integers(0, 99))
    def draw(shape, num_splits, seed):
        inputs = sample(fmha.config, seed, **shape, num_splits=num_splits)
        calls.append(with_character(fmha.config, inputs, character, seed))

    draw()
    engine.run_each(fmha, calls)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "fields",
    [
        {"hdim_q": 1, "hdim_v": 250, "layout": "bshd", "mask": "top_left"},
        {"hdim_q": 256, "hdim_v": 3, "data_type": "bf16", "vlayout": "c"},
        {"hdim_q": 128, "data_type": "bf16", "mask": "bottom_right"},
    ],
    ids=str,
)
def test_head_sizes(engine, fields):
    fmha = engine.setup(**fields)
    engine.run_each(fmha, [sample(fmha.config, **sizes) for sizes in SMALL])


@pytest.mark.one_in(3)
@pytest.mark.parametrize("arch", ["gfx90a", "gfx950", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("fields", [{"mask": "bottom_right"}, {"data_type": "bf16", "vlayout": "c"}], ids=str)
def test_other_architectures(arch, fields):
    engine = Engine(f"emu:{arch}")
    fmha = engine.setup(**fields)
    inputs = sample(fmha.config, batch=1, num_splits=1)
    engine.run_each(fmha, [with_character(fmha.config, inputs, character) for character in CHARACTERS])


MATRIX = [
    {"hdim_q": hdim, "vlayout": vlayout, "mask": mask, "data_type": ("fp16", "bf16")[(d + v + m) % 2]}
    | {"layout": ("bhsd", "bshd")[(d + v) % 2], "lse": bool((d + m) % 2)}
    for d, hdim in enumerate([64, 128, 256])
    for v, vlayout in enumerate("rc")
    for m, mask in enumerate(["no", "bottom_right"])
] + [
    {"hdim_q": 16, "mask": "top_left", "data_type": "bf16"},
    {"hdim_q": 32, "vlayout": "c"},
    {"hdim_q": 80, "mask": "bottom_right", "layout": "bshd"},
    {"hdim_q": 96, "data_type": "bf16", "vlayout": "c", "mask": "top_left"},
    {"hdim_q": 160, "data_type": "bf16"},
    {"hdim_q": 192, "hdim_v": 128, "data_type": "bf16", "mask": "bottom_right"},
    {"hdim_q": 56, "hdim_v": 200, "vlayout": "c"},
    {"hdim_q": 99, "hdim_v": 127, "mask": "top_left"},
]


@pytest.mark.parametrize("fields", MATRIX, ids=lambda fields: "-".join(map(str, fields.values())))
def test_matrix(gpu, fields):
    fmha = gpu.setup(**fields)
    gpu.run_each(fmha, (sample(fmha.config, **sizes) for sizes in SMALL + LARGE))
    inputs = sample(fmha.config, **LARGE[1])
    gpu.run_each(
        fmha, [with_character(fmha.config, inputs, kind) for kind in ("rising", "falling", "peaked")]
    )


@pytest.mark.parametrize("fields", MATRIX[:12], ids=lambda fields: "-".join(map(str, fields.values())))
@pytest.mark.parametrize("seqlen", [1, 1000])
def test_wgmma_serves_the_usual_calls(fields, seqlen):
    fmha = setup_dispatcher(FmhaKernelConfig(**fields), variant="wgmma")
    assert fmha.kernels("sm_90", **sample(fmha.config, batch=1, seqlen_q=seqlen, seqlen_k=1000))


def test_whatever_routing_chooses(target):
    """With the real number of units, which decides between the tiles and how the keys are split."""
    fmha = setup_dispatcher(FmhaKernelConfig(hdim_q=64, lse=True, mask="bottom_right"), target)
    for sizes in SMALL + (LARGE[3:] if target.startswith("emu") else LARGE):
        assert fmha.run(**sample(fmha.config, **sizes), check="full").check.passed


@pytest.mark.parametrize(("hdim", "bias"), [(64, "float32"), (128, "bool"), (256, "additive")])
@pytest.mark.parametrize("vlayout", ["r", "c"])
def test_the_tiles_for_a_bias(gpu, hdim, bias, vlayout):
    fmha = gpu.setup(hdim_q=hdim, vlayout=vlayout, mask="bottom_right")
    gpu.run_each(fmha, [sample(fmha.config, **sizes, bias=bias) for sizes in (LARGE[1], SMALL[2])])


def test_a_long_sequence(gpu):
    fmha = gpu.setup(**MATRIX[5])
    gpu.run(fmha, sample(fmha.config, batch=1, nhead_q=4, nhead_k=2, seqlen_q=9000), check="sample")


@pytest.mark.parametrize("group", [1, 3, 8, 17, 71, 130])
def test_decode_with_any_group(engine, group):
    fmha = engine.setup(mask="bottom_right")
    sizes = {"batch": 2, "nhead_k": 2, "nhead_q": 2 * group, "seqlen_k": 300}
    calls = [(1, None), (1, 5), (2, 2)] + ([] if engine.emulated else [(5, None), (16, 3), (33, 64)])
    engine.run_each(fmha, [sample(fmha.config, **sizes, seqlen_q=q, num_splits=n) for q, n in calls])


def test_results_repeat_bit_for_bit(engine):
    fmha = engine.setup(mask="bottom_right")
    for sizes in SMALL[1:] if engine.emulated else SMALL + LARGE:
        inputs = engine.place(sample(fmha.config, **sizes))
        first = engine.run(fmha, inputs, check="off")
        assert all(same_bits(to_host(fmha(**inputs)), first) for _ in range(1 if engine.emulated else 20))


def test_memory_is_the_output_and_little_more(engine):
    fmha = engine.setup(mask="bottom_right")
    q = np.zeros((1, 16, 16384, 64), np.float16)
    if refusal := engine.refusal(fmha, dict.fromkeys("qkv", q)):
        pytest.skip(refusal)
    assert fmha.explain(q, q, q).scratch_bytes <= 16 * 16384 * 8


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["gfx942", "sm_80", "gfx1100"])
@pytest.mark.parametrize("vlayout", ["r", "c"])
def test_no_race_or_stray_access(monkeypatch, arch, vlayout):
    monkeypatch.setenv("DISPATCHER_EMU_SANITIZE", "1")
    engine = Engine(f"emu:{arch}")
    fmha = engine.setup(vlayout=vlayout, mask="bottom_right", window_left=250)
    engine.run_each(fmha, [sample(fmha.config, **sizes | {"batch": 1}) for sizes in SMALL])
