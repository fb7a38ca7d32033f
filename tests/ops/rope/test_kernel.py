"""The kernel against the reference, which `run` applies, and against truths from outside."""

import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dispatcher import RopeConfig, setup_dispatcher
from dispatcher.ops.rope.variants import PortableRope
from dispatcher.plugin import DATA_TYPES
from tests.support import on_target, shifted, to_host

HALF = RopeConfig(data_type="bf16", hdim=64, style="half", base=100000)
INTERLEAVED = RopeConfig(data_type="fp32", hdim=64)


def sample(rope, seed=0, **sizes):
    return rope.op.sample_inputs(rope.config, np.random.default_rng(seed), **sizes)


def placed(inputs, target):
    return {name: on_target(array, target) for name, array in inputs.items()}


def assert_same(got, expected):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_array_equal(to_host(a).astype(np.float32), to_host(b).astype(np.float32))


@pytest.mark.parametrize(
    ("style", "expected"),
    [("half", [-1.9841, 1.9599, 2.4624, 4.0198]), ("interleaved", [-1.1426, 1.9221, 2.9599, 4.0298])],
)
def test_known_values(target, style, expected):
    rope = setup_dispatcher(RopeConfig(data_type="fp32", hdim=4, style=style), target)
    x = np.broadcast_to(np.float32([1, 2, 3, 4]), (1, 2, 1, 4))
    output = rope.run(x).output
    np.testing.assert_array_equal(output[0, 0, 0], [1, 2, 3, 4])
    np.testing.assert_allclose(output[0, 1, 0], expected, atol=6e-5)


def test_real_model(target, layer12):
    """The model rounds its tables and each product to bf16, so it is a few roundings from the truth."""
    outputs = setup_dispatcher(HALF, target).run(layer12["q_before_rope"], layer12["k_before_rope"]).output
    for output, name in zip(outputs, "qk", strict=True):
        own = layer12[name].transpose(0, 2, 1, 3).astype(np.float64)
        assert np.linalg.norm(output.astype(np.float64) - own) < 4e-3 * np.linalg.norm(own)


def test_every_architecture(any_target):
    rope = setup_dispatcher(HALF, any_target)
    assert rope.run(**sample(rope), check="full").check.coverage == 1


@pytest.mark.parametrize("base", [1, 1.5, 1e4, 5e5, 1e12])
def test_angles_hold_at_long_contexts(target, base):
    rope = setup_dispatcher(INTERLEAVED.model_copy(update={"base": base}), target)
    positions = np.r_[2**24 - 1, 10**6, -(10**6), np.random.default_rng(0).integers(0, 2**24, 2000)]
    unit = np.ones((1, len(positions), 1, 32), np.complex64).view(np.float32)
    turned = rope.run(unit, positions=positions).output.view(np.complex64)[0, :, 0]
    truth = np.exp(1j * np.outer(positions, base ** (-np.arange(0, 64, 2) / 64)))
    assert np.abs(turned - truth).max() < 3e-7


def test_positions_at_the_ends_of_int32(target):
    rope = setup_dispatcher(INTERLEAVED, target)
    q = sample(rope, batch=1, seqlen=2)["q"]
    assert rope.run(q, positions=np.int32([2**31 - 1, -(2**31)])).check.max_abs < 1e-5


@pytest.mark.parametrize(
    ("config", "angles", "dtype"),
    [
        (HALF, "tables", "bfloat16"),
        (HALF, "inv_freq", "float32"),
        (INTERLEAVED, "tables", "float32"),
        (INTERLEAVED, "inv_freq", "float64"),
    ],
)
def test_angles_from_operands(target, config, angles, dtype):
    rope = setup_dispatcher(config, target)
    for max_position in (0, 999):
        inputs = sample(rope, angles=angles, max_position=max_position)
        inputs |= {name: inputs[name].astype(dtype) for name in ("cos", "sin", "inv_freq") if name in inputs}
        assert rope.run(**inputs, check="full").check.passed


def test_all_sources_of_angles_agree():
    rope = setup_dispatcher(INTERLEAVED, "emu:gfx942")
    inputs = sample(rope, max_position=99, nhead_k=0)
    inv_freq = 1e4 ** (-np.arange(0, 64, 2) / 64)
    turns = np.exp(1j * np.outer(np.arange(100), inv_freq))
    truth = (inputs["q"].view(np.complex64) * turns[inputs["positions"], None]).view(np.float64)
    tables = {"cos": turns.real.astype(np.float32), "sin": turns.imag.astype(np.float32)}
    for operands in ({}, {"inv_freq": inv_freq}, tables):
        np.testing.assert_allclose(rope.reference(**inputs, **operands), truth, atol=1e-6)
        np.testing.assert_allclose(rope(**inputs, **operands), truth, atol=2e-6)


def run_drawn_case(target, data, data_type, style, multiple):
    pairs = multiple * data.draw(st.integers(1, 9))
    config = RopeConfig(
        data_type=data_type,
        style=style,
        rotary_dim=2 * pairs,
        hdim=2 * pairs + multiple * data.draw(st.integers(0, 5)),
        layout=data.draw(st.sampled_from(["bshd", "bhsd"])),
    )
    rope = setup_dispatcher(config, target)
    limits = {"batch": (1, 3), "seqlen": (1, 70), "nhead_q": (1, 9), "nhead_k": (0, 5), "seed": (0, 999)}
    sizes = {name: data.draw(st.integers(*limit)) for name, limit in limits.items()}
    inputs = sample(rope, max_position=data.draw(st.sampled_from([0, 50, 2**24 - 1])), **sizes)
    if "positions" in inputs:
        form = data.draw(st.sampled_from([0, slice(1), slice(None)]))
        inputs["positions"] = inputs["positions"][form].astype(data.draw(st.sampled_from(["i4", "i8"])))
    inputs["q"] = inputs["q"] * inputs["q"].dtype.type(data.draw(st.sampled_from([1, 1e-6, 1e3])))
    assert rope.run(**placed(inputs, target), inplace=data.draw(st.booleans()), check="full").check.passed


drawn = settings(max_examples=40)


@pytest.mark.parametrize(("data_type", "style"), [("bf16", "half"), ("fp16", "interleaved")])
@drawn
@given(data=st.data())
def test_drawn_shapes(target, data_type, style, data):
    run_drawn_case(target, data, data_type, style, multiple=8)


@pytest.mark.parametrize(("data_type", "style"), [("bf16", "half"), ("fp16", "interleaved")])
@drawn
@given(data=st.data())
def test_drawn_odd_widths(data_type, style, data):
    run_drawn_case("emu:gfx942", data, data_type, style, multiple=1)


@pytest.mark.parametrize("data_type", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("style", ["half", "interleaved"])
@drawn
@given(data=st.data())
def test_drawn_odd_widths_on_the_gpu(gpu_target, data_type, style, data):
    run_drawn_case(gpu_target, data, data_type, style, multiple=data.draw(st.sampled_from([1, 8])))


def test_one_rounding_to_nearest_even(target):
    """With these tables every exact result is a tie, or next to one, in bf16."""
    rope = setup_dispatcher(HALF, target)
    q = np.ones((1, 3, 1, 64), DATA_TYPES["bf16"])
    q[0, 1] = 1 + 2**-7
    q[..., 32:] = 1
    q[0, 2, 0, 32:] = 1 + 2**-7
    cos, sin = np.ones((3, 32), q.dtype), np.full((3, 32), -(2**-8), q.dtype)
    output = rope.run(q, cos=cos, sin=sin).output
    assert output[0, :, 0, 0].tolist() == [1, 1 + 2**-6, 1 + 2**-7]


def test_overflow_and_nan_follow_the_reference(target):
    rope = setup_dispatcher(RopeConfig(hdim=16), target)
    q = np.full((1, 3, 1, 16), 60000, np.float16)
    q[0, 2, 0, 2] = np.nan
    output = rope.run(q).output
    assert output[0, 1, 0, 1] == np.inf
    assert np.argwhere(np.isnan(output))[:, [1, 3]].tolist() == [[2, 2], [2, 3]]


@pytest.mark.parametrize("name", ["q", "k", "positions", "cos", "sin", "q_out", "k_out"])
def test_view_one_element_into_its_buffer(target, name):
    rope = setup_dispatcher(INTERLEAVED, target)
    tensors = sample(rope, angles="tables")
    expected = rope(**tensors)
    tensors |= {"q_out": np.zeros_like(tensors["q"]), "k_out": np.zeros_like(tensors["k"])}
    tensors = placed(tensors | {name: shifted(tensors[name])}, target)
    out = tensors.pop("q_out"), tensors.pop("k_out")
    rope.run(**tensors, out=out)
    assert_same(out, expected)


VIEWS = {
    "transposed": lambda x: np.asfortranarray(x),
    "heads outermost": lambda x: np.ascontiguousarray(x.swapaxes(1, -2)).swapaxes(1, -2) if x.ndim > 1 else x,
    "every other": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "reversed": np.flip,
    "reversed rows": lambda x: x[::-1],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("angles", ["tables", "inv_freq"])
def test_views(target, view, angles):
    rope = setup_dispatcher(INTERLEAVED, target)
    views = {name: VIEWS[view](array) for name, array in sample(rope, angles=angles).items()}
    expected = rope(**{name: np.ascontiguousarray(array) for name, array in views.items()})
    assert_same(rope.run(**placed(views, target)).output, expected)


def test_in_place_in_a_fused_qkv(target):
    rope = setup_dispatcher(HALF.model_copy(update={"rotary_dim": 32}), target)
    before = sample(rope, nhead_q=10)["q"]
    qkv = on_target(before.copy(), target)
    q, k = qkv[:, :, :6], qkv[:, :, 6:8]
    expected = rope.run(q, k).output
    assert_same([qkv], [before])
    output = rope.run(q, k, inplace=True).output
    assert output[0] is q
    assert output[1] is k
    assert_same([q, k, qkv[:, :, 8:]], [*expected, before[:, :, 8:]])


def test_guards_around_the_outputs(target):
    rope = setup_dispatcher(HALF.model_copy(update={"hdim": 72, "rotary_dim": 48}), target)
    q = sample(rope, batch=1, seqlen=3, nhead_q=3)["q"]
    guarded = on_target(np.full((1, 5, 5, 88), 7, q.dtype), target)
    rope.run(on_target(q, target), out=guarded[:, 1:4, 1:4, 8:80])
    rest = to_host(guarded).copy()
    rest[:, 1:4, 1:4, 8:80] = 7
    assert (rest == 7).all()


@pytest.mark.parametrize("size", ["batch", "nhead_q", "seqlen"])
def test_sizes_above_65535(target, size):
    rope = setup_dispatcher(RopeConfig(data_type="fp32", hdim=4), target)
    inputs = sample(rope, **{"batch": 1, "seqlen": 1, "nhead_q": 1, "nhead_k": 1, size: 66000})
    assert rope.run(**inputs, check="full").check.coverage == 1


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_beyond_2_to_the_31(target, axis):
    rope = setup_dispatcher(HALF, target)
    shape = (*np.roll([3, 1, 1], axis).tolist(), 64)
    rows = np.random.default_rng(0).standard_normal(shape).astype(DATA_TYPES["bf16"])
    positions = np.full(shape[1], 5)
    expected = rope(rows, positions=positions)
    memory = np.frombuffer(mmap.mmap(-1, 2**32 + 128), rows.dtype)  # Only touched pages exist.
    q = np.ndarray(shape, rows.dtype, memory, strides=(2**31, 2**31, 2**31, 2))
    q[...] = rows
    q = on_target(q, target)
    rope.run(q, positions=on_target(positions, target), inplace=True)
    assert_same([q], [expected])


@pytest.mark.parametrize("max_items", [250, 2000])
@pytest.mark.parametrize("max_position", [0, 999])
def test_call_split_into_launches(target, max_items, max_position):
    rope = setup_dispatcher(HALF, target, variant=PortableRope(max_items=max_items))
    inputs = sample(rope, batch=5, max_position=max_position)
    assert len(rope.explain(**inputs).launches) > 1
    assert rope.run(**inputs, check="full").check.passed


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"seqlen": 0}, {"nhead_q": 0}])
def test_empty(target, sizes):
    rope = setup_dispatcher(HALF, target)
    inputs = sample(rope, **sizes)
    q, k = rope.run(**inputs).output
    assert (q.shape, k.shape) == (inputs["q"].shape, inputs["k"].shape)
    assert bool(rope.explain(**inputs).launches) == bool(k.size)  # With no heads in Q, K still turns.


def test_hot_path_gives_nan_outside_the_tables(target, monkeypatch):
    rope = setup_dispatcher(INTERLEAVED, target)
    # Host arrays are checked even on the hot path.
    monkeypatch.setattr(type(rope.op), "check_values", lambda *_: None)
    inputs = sample(rope, batch=1, seqlen=5, nhead_k=0, angles="tables")
    inputs["positions"] = np.int64([-1, 256, 255, 2**32, -(2**63)])
    output = to_host(rope(**placed(inputs, target)))
    assert np.isnan(output[0, [0, 1, 3, 4]]).all()
    assert np.isfinite(output[0, 2]).all()


@pytest.mark.parametrize("angles", ["base", "inv_freq"])
def test_and_for_a_position_or_frequency_out_of_range(target, monkeypatch, angles):
    rope = setup_dispatcher(INTERLEAVED, target)
    monkeypatch.setattr(type(rope.op), "check_values", lambda *_: None)
    inputs = sample(rope, batch=1, seqlen=5, nhead_k=0, angles=angles)
    inputs["positions"] = np.int64([2**31, 2**31 - 1, -(2**31), -(2**31) - 1, 2**62])
    wrong = np.zeros(inputs["q"].shape, bool)
    wrong[0, [0, 3, 4]] = True
    if angles == "inv_freq":
        inputs["inv_freq"][:4] = 65537, -1e30, np.inf, -65536
        wrong[..., :6] = True
    assert np.array_equal(np.isnan(to_host(rope(**placed(inputs, target)))), wrong)


def test_sizes_base_and_positions_share_their_kernels():
    keys = set()
    for base, hdim, seqlen, max_position in [(1e4, 64, 1, 0), (5e5, 128, 300, 9)]:
        rope = setup_dispatcher(HALF.model_copy(update={"base": base, "hdim": hdim}), "emu:gfx942")
        inputs = sample(rope, seqlen=seqlen, max_position=max_position)
        keys |= {kernel.key for kernel in rope.kernels("sm_90", **inputs)}
    assert len(keys) == 2  # For aligned rows, and for any other view.
