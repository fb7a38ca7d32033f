"""Each op's screen clears a right output, and singles out one wrong row for the reference to judge."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import dispatcher.core.call.dispatcher as calls
from dispatcher import LaunchError, MismatchError, OutOfMemoryError, fn, setup_dispatcher
from dispatcher.core.call.request import HostInputs, Request, Tensors
from dispatcher.core.call.screening import screen_distances
from dispatcher.core.check.diagnosis.error_map import WRONG, ErrorMap
from dispatcher.core.plugins.targets import get_device
from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.plugin import get_architecture
from dispatcher.validation import jobs
from dispatcher.validation.suite import Suite
from tests.conftest import GPU
from tests.ops.fmha.features import blocks_and_stripes, relative_tanh
from tests.support import compile_cleanly, compiler_or_skip, on_target, planted


def log_sum_exp_gap(x, weight, shift=0.5):
    both = fn.reduce(x * weight, lambda a, b: fn.log(fn.exp(a) + fn.exp(b)), identity=-np.inf)
    return both - fn.min(x) / fn.size(x) + shift


HEADS = {"batch": 3, "nhead_q": 4, "nhead_k": 2, "seqlen_q": 5, "seqlen_k": 11}
FMHA, WINDOW = {"op": "fmha", "hdim_q": 20, "hdim_v": 12, "lse": True}, {"window_left": 4, "window_right": 1}
MODS = {"softcap": 8.0, "score_mod": relative_tanh, "mask_mod": blocks_and_stripes}
CASES = {
    "attention": (FMHA, HEADS),
    "wide loads": (FMHA | {"hdim_q": 72, "hdim_v": 64}, HEADS),
    "packed": (FMHA | {"mask": "bottom_right"} | WINDOW, HEADS | {"packed": True, "scale": -0.3}),
    "paged": (FMHA | {"mask": "top_left"}, HEADS | {"packed": True, "page_size": 3, "sinks": True}),
    "modified": (
        FMHA | MODS | {"data_type": "bf16", "layout": "bshd", "vlayout": "c"},
        HEADS | {"bias": "float32", "alibi_slopes": True, "seqlens_k": True},
    ),
    "fp8 cache": (FMHA | {"kv_data_type": "fp8"}, HEADS | {"page_size": 3}),
    "boolean bias": (FMHA | {"lse": False}, HEADS | {"bias": "bool"}),
    "float32 with dropout": (FMHA | {"data_type": "fp32", "dropout": True}, HEADS | {"packed": True}),
    "gradients": (FMHA | {"op": "fmha_bwd", "mask": "top_left"}, HEADS | {"seqlens_k": True}),
    "modified gradients": (
        FMHA | MODS | WINDOW | {"op": "fmha_bwd", "mask": "bottom_right", "dropout": True},
        HEADS | {"packed": True, "dlse": True, "bias": "float32"},
    ),
    **{name: ({"op": "gemv", "weight_format": name}, {"n": 9, "k": 512, "m": 2}) for name in FORMATS},
    "one vector": ({"op": "gemv", "data_type": "fp32"}, {"n": 9, "weight_type": "uint8", "x_type": "float"}),
    "rope": ({"op": "rope", "data_type": "fp32", "hdim": 40, "rotary_dim": 36}, {"seqlen": 5}),
    "rope tables": ({"op": "rope", "style": "half", "layout": "bhsd"}, {"seqlen": 5, "angles": "tables"}),
    "frequencies": ({"op": "rope"}, {"seqlen": 5, "angles": "inv_freq", "max_position": 0, "nhead_k": 0}),
    "append": ({"op": "kv_append", "hdim": 40, "rotary_dim": 36, "layout": "bhsd"}, {"placed_by": "both"}),
    "paged append": ({"op": "kv_append", "hdim": 16, "hdim_v": 24}, {"packed": True, "page_size": 3}),
    "layernorm": ({"op": "reduce", "function": "layernorm"}, {"rows": 7, "length": 77}),
    "row value": (
        {"op": "reduce", "function": log_sum_exp_gap, "data_type": "fp32"},
        {"rows": 7, "length": 21},
    ),
}
ONE_WRONG_TOKEN = ("rope/angles.h", "f64(position)", "f64(position + (position == 777))")
ONE_OF_EACH = ("modified", "q4_k", "rope", "row value")
ON_AMD = [(name, f"isa:{arch}") for name, arch in zip(ONE_OF_EACH, ("gfx942", "gfx1100") * 2, strict=True)]


def prepared(name):
    config, sizes = CASES[name]
    op = setup_dispatcher(config, "emu")
    inputs = op.op.sample_inputs(op.config, np.random.default_rng(0), **sizes)
    if name in ("packed", "paged"):  # With spare tokens.
        inputs["q"] = np.concatenate([inputs["q"], inputs["q"][:2]])
    return op, inputs, Request(op.op, op.config, (), inputs, None)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("name", "where"),
    [
        *((name, "emu:gfx942") for name in CASES),
        *ON_AMD,
        *(pytest.param(name, *GPU.values, marks=GPU.marks) for name in CASES),
    ],
)
def test_only_a_wrong_row_stands_out(name, where):
    if where.startswith("isa"):
        compiler_or_skip(get_architecture(where.removeprefix("isa:")))
    op, inputs, request = prepared(name)
    exact, specs = op.reference(**inputs), request.call.outputs
    exact = exact if isinstance(exact, tuple) else (exact,)
    outputs = [array.astype(spec.dtype) for array, spec in zip(exact, specs.values(), strict=True)]
    wrong = [np.argmax(np.where(np.isfinite(array), np.abs(array), 0)) for array in exact]
    for output, at in zip(outputs, wrong, strict=True):
        output.flat[at] *= 1.1
    given = Tensors(list(specs), outputs)
    found = screen_distances(op.op, request, HostInputs(request), given, get_device(where))
    for output, at, name in zip(outputs, wrong, specs, strict=True):
        distances = found[name].ravel()
        row = at * distances.size // output.size
        assert (distances >= 0).all()
        assert distances[row] > 0 and (np.delete(distances, row) < distances[row] / 20).all(), name


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_screen_compiles_for_nvidia(name):
    op, _, request = prepared(name)
    arch = get_architecture("sm_90")
    compile_cleanly(op.op.screen(request.call, arch).plan.launches[0].kernel, arch)


@pytest.fixture(params=["emu:gfx942", GPU])
def screened(request, monkeypatch):
    """A target that screens. The emulator does so only here."""
    if request.param.startswith("emu"):
        monkeypatch.setattr(calls, "screening_gpu", lambda *_: get_device(request.param))
    return request.param


@pytest.mark.parametrize("placed", [False, True])
def test_verify_finds_a_row_outside_its_sample(screened, placed):
    gemv = setup_dispatcher({"op": "gemv", "weight_format": "q4_0"}, screened)
    inputs = gemv.op.sample_inputs(gemv.config, np.random.default_rng(0), n=1500, k=32)
    y = gemv.reference(**inputs).astype(np.float16)
    if placed:
        inputs = {"weight": gemv.pack(inputs["weight"]), "x": on_target(inputs["x"], screened)}
    check = gemv.verify(y, **inputs, check="sample", seed=0)
    assert check.passed and check.screened == 1 and check.coverage < 0.05
    y[777] *= 1.01
    check = gemv.verify(y, **inputs, check="sample", seed=0)
    assert (check.failures, check.worst_index) == (1, (777,))


def test_the_diagnosis_takes_the_screens_word_for_rows_that_look_right(screened):
    gemv = setup_dispatcher({"op": "gemv", "weight_format": "q4_0"}, screened)
    inputs = gemv.op.sample_inputs(gemv.config, np.random.default_rng(0), n=1500, k=32)
    y = gemv.reference(**inputs).astype(np.float16)
    y[700:730] *= 2
    (place,) = gemv.verify(y, **inputs, check="sample", seed=0).diagnosis.places
    assert place.endswith("only rows 700 to 729")


@pytest.mark.parametrize(("wrong_by", "cleared"), [(9, [0, 2]), (7, []), (np.nan, [])])
def test_but_only_if_it_tells_the_wrong_ones_apart(wrong_by, cleared):
    errors = ErrorMap({"y": np.zeros((5, 3))})
    errors.levels["y"][:2] = [[1, 2, 1], [1, WRONG, 1]]
    errors.distances = {"y": np.float32([2, wrong_by, 1, 3, np.nan])}
    assert np.flatnonzero(errors.cleared_by_screen("y")[:, 0]).tolist() == cleared


def test_sums_that_cancel_do_not_crowd_out_a_wrong_row(screened):
    total = setup_dispatcher({"op": "reduce", "function": lambda x: fn.sum(x), "data_type": "fp32"}, screened)
    x = np.random.default_rng(0).standard_normal((400, 64), np.float32)
    x[::4] -= x[::4].mean(axis=1, keepdims=True) * np.float32(0.9999)
    out = total.reference(x).astype(np.float32)
    out[201] *= 1.001
    assert total.verify(out, x, check="sample", seed=0).worst_index == (201,)


def test_run_screens_against_the_values_that_it_overwrote(screened):
    config = {"op": "rope", "data_type": "fp32", "hdim": 40, "rotary_dim": 36}
    q = np.random.default_rng(0).standard_normal((1, 900, 1, 40), np.float32)

    def run(variant):
        call = {"positions": on_target(np.arange(900, dtype=np.int32), screened), "inplace": True}
        rope = setup_dispatcher(config, screened, variant)
        return rope.run(on_target(q.copy(), screened), **call, check="sample", seed=0).check

    assert run(None).screened == 1
    with pytest.raises(MismatchError) as caught:
        run(planted("rope/portable", *ONE_WRONG_TOKEN))
    assert caught.value.result.check.worst_index[1] == 777


def test_a_gpu_with_no_room_says_that_it_screened_nothing(screened, monkeypatch):
    def fail(*_):
        raise error

    softmax, x = setup_dispatcher({"op": "reduce", "function": "softmax"}, screened), np.zeros((999, 4), "f2")
    monkeypatch.setattr(type(get_device(screened)), "allocate", fail)
    error = LaunchError("the device is lost")
    with pytest.raises(LaunchError, match="is lost"):
        softmax.verify(x + 0.25, np.ascontiguousarray(x), check="sample")
    error = OutOfMemoryError("out of memory")
    check = softmax.verify(x + 0.25, np.ascontiguousarray(x), check="sample")
    assert check.passed and check.screened == check.coverage < 0.1


def test_validation_screens_a_sampled_case(screened, tmp_path):
    config = {"op": "rope", "data_type": "fp32", "hdim": 40, "rotary_dim": 36}
    (case,) = Suite([{"config": config, "sizes": {"batch": 1, "seqlen": 900, "max_position": 0}}])
    packed = pickle.dumps(replace(case, variant=planted("rope/portable", *ONE_WRONG_TOKEN)))
    reference = jobs.prepare(packed, tmp_path / "reference", "sample", [])
    card = replace(jobs.describe(get_device(screened)), emulated=False)
    outcome, _ = jobs.execute(packed, screened, card, reference, 60)
    assert outcome.status == "failed" and outcome.worst_index[1] == 777
