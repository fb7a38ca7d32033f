"""A failure says where and likely why. The wrong outputs are made here, so nothing is compiled."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from dispatcher import FmhaKernelConfig, kernel, setup_dispatcher
from dispatcher.core.check.diagnosis import diagnose
from dispatcher.core.check.diagnosis.places import summary
from dispatcher.plugin import Mistake
from tests.ops.fmha.inputs import sample

WINDOW = {"mask": "bottom_right", "window_left": 20}
SMALL = {"batch": 1, "seqlen_q": 24, "seqlen_k": 43}


def attention(fields=(), **sizes):
    fmha = setup_dispatcher(FmhaKernelConfig(hdim_q=32, **dict(fields)))
    return fmha, sample(fmha.config, **sizes)


def rounded(reference):
    return reference.astype(np.float16)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (np.s_[:], "every query"),
        (5, "only query 5"),
        (np.s_[-36:], "only the last 36 queries, from 101"),
        (np.s_[:16], "only the first 16 queries"),
        (np.s_[64:128], "only queries 64 to 127"),
        (np.s_[1:], "every query but 0"),
        (np.s_[3::8], "only every eighth query, from 3"),
        (np.arange(137) % 16 >= 12, "only queries 12 to 15 of every 16"),
        ([1, 5, 6, 90], "only queries 1, 5 to 6 and 90"),
        (np.arange(12) ** 2 + 2, "only 12 scattered queries, from 2 to 123"),
    ],
)
def test_an_axis_is_summed_up(wrong, words):
    marked = np.zeros(137, bool)
    marked[wrong] = True
    assert summary(marked, np.ones(137, bool), ("query", "queries")) == words


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_heads_and_queries_are_told_and_drawn_apart(layout):
    fmha, inputs = attention({"layout": layout}, nhead_q=8, nhead_k=2, seqlen_q=60, seqlen_k=20)
    out = rounded(fmha.reference(**inputs))
    (out if layout == "bhsd" else out.swapaxes(1, 2))[:, 5, -36:, 3::8] += 1
    check = fmha.verify(out, **inputs)

    _, where, *picture = str(check).splitlines()
    assert set(where.removeprefix("where: out is wrong in ").split("; ")) == {
        "only head 5",
        "only the last 36 queries, from 24",
        "only every eighth column, from 3",
        "every batch",
    }
    assert picture == [
        "  head  query from 0 to 59, # where wrong",
        "   0-4  " + "." * 60,
        "     5  " + "." * 24 + "#" * 36,
        "   6-7  " + "." * 60,
    ]
    assert json.loads(json.dumps(check.to_json()))["diagnosis"]["causes"] == []


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (np.uint16(0xFFFF).view(np.float16), "is unwritten, or made from unwritten memory,"),
        (np.nan, "is NaN"),
        (0, "is wrongly 0"),
    ],
)
def test_what_many_faults_give_is_told_and_has_no_cause(value, words):
    """One key too few would make the first row 0 as well."""
    fmha, inputs = attention({"mask": "causal", "lse": True}, batch=1, nhead_q=1, seqlen_q=1)
    out, lse = fmha.reference(**inputs)
    found = fmha.verify((np.full(out.shape, value, np.float16), lse), **inputs).diagnosis
    assert (found.causes, found.places) == ((), (f"out {words} in every column", "lse is right"))


def rolled(tensor):
    return np.roll(tensor, -1, axis=1)


def padded(tensor, keys):
    return np.pad(tensor, [(0, 0), (0, 0), (0, keys), (0, 0)])


def without(name):
    return lambda inputs: {name: None}


def of_k_and_v(change):
    return lambda inputs: {name: change(inputs[name]) for name in "kv"}


def same(inputs):
    return {}


def zeroed_offsets(inputs):
    blocks = inputs["weight"].reshape(-1, 20).copy()
    blocks[:, 2:4] = 0
    return {"weight": blocks.reshape(inputs["weight"].shape)}


FMHA, ROPE = {"op": "fmha", "hdim_q": 32}, {"op": "rope", "hdim": 32}
HEADS = SMALL | {"nhead_q": 6, "nhead_k": 3}
# The config and its sizes; the fields and the inputs that the wrong output is made with; words of the cause.
MISTAKES = [
    (FMHA | WINDOW, SMALL, {"window_right": 1}, same, "one key too many, past the diagonal"),
    (FMHA | WINDOW, SMALL, {"window_left": 19}, same, "one key too few, at window_left"),
    (FMHA | WINDOW, SMALL, {"mask": "top_left"}, same, "that of top_left"),
    (FMHA | {"mask": "top_left"}, SMALL | {"packed": True}, {"mask": "bottom_right"}, same, "bottom_right"),
    (FMHA | {"mask": "top_left"}, SMALL, {"mask": "no"}, same, "mask is ignored"),
    (FMHA | {"softcap": 5}, SMALL | {"page_size": 16}, {"softcap": None}, same, "softcap is ignored"),
    (FMHA, SMALL | {"scale": 0.3}, {}, without("scale"), "scale is ignored, and its default"),
    (FMHA, SMALL, {}, lambda x: {"q": 0 * x["q"]}, "Q and K are ignored"),
    (FMHA, SMALL | {"bias": True}, {}, without("bias"), "bias is ignored"),
    (FMHA, SMALL | {"sinks": True}, {}, of_k_and_v(lambda x: padded(x, 21)), "multiple of 32, as zeros"),
    (FMHA, SMALL, {}, of_k_and_v(lambda x: x[:, :, :32]), "after the last whole tile of 16"),
    (FMHA, HEADS, {}, of_k_and_v(rolled), "wrong KV head: the next one"),
    (FMHA, HEADS, {}, of_k_and_v(lambda x: np.tile(x, (1, 2, 1, 1))), "wrong KV head: h % nhead_k"),
    (FMHA, SMALL, {"vlayout": "c"}, lambda x: {"v": x["v"].reshape(1, 2, 32, 43)}, 'vlayout were "c"'),
    (FMHA | {"dropout": True}, SMALL, {}, lambda x: {"dropout_p": 0}, "dropout is ignored"),
    (FMHA | {"dropout": True}, SMALL, {}, lambda x: {"dropout_seed": x["dropout_seed"] % 2**32}, "32 bits"),
    (
        FMHA | {"dropout": True},
        SMALL | {"dropout_p": 0.5},
        {},
        lambda x: {"v": x["v"] / 2},
        "dropout's factor",
    ),
    (ROPE, {}, {"style": "half"}, same, "the other pairing, that of style half"),
    (ROPE | {"base": 5e5}, {}, {"base": 1e4}, same, "base is ignored"),
    (ROPE, {"angles": "tables"}, {}, lambda x: {"sin": -x["sin"]}, "turn backwards"),
    (ROPE, {}, {}, without("positions"), "positions is ignored"),
    ({"op": "gemv"}, {"m": 2}, {}, without("weight_zero_point"), "weight_zero_point is ignored"),
    ({"op": "gemv", "weight_format": "q4_1"}, {}, {}, zeroed_offsets, "offsets of q4_1 are dropped"),
    ({"op": "reduce", "function": "layernorm"}, {}, {}, lambda x: {"bias": 0 * x["bias"]}, "bias is ignored"),
    # Near a listed mistake, and yet none.
    (FMHA | WINDOW, SMALL, {"window_right": 2}, same, None),
    (FMHA | WINDOW, SMALL, {"window_right": 1, "window_left": 21}, same, None),
    (FMHA, SMALL, {}, lambda x: {"scale": 0.18}, None),
    (FMHA, SMALL, {}, of_k_and_v(lambda x: padded(x, 20)), None),
    (FMHA, HEADS, {}, lambda x: {"k": rolled(x["k"])}, None),
    (ROPE, {}, {}, lambda x: {"positions": x["positions"] + 2}, None),
    ({"op": "gemv"}, {}, {}, lambda x: {"input_zero_point": 1}, None),
]


@pytest.mark.parametrize(("config", "sizes", "fields", "change", "cause"), MISTAKES)
def test_a_mistake_is_named_only_where_it_was_made(config, sizes, fields, change, cause):
    right, wrong = setup_dispatcher(config), setup_dispatcher(config | fields)
    inputs = right.op.sample_inputs(right.config, np.random.default_rng(0), **sizes)
    made = wrong.reference(**inputs | change(inputs))
    check = right.verify(tuple(map(rounded, made)) if isinstance(made, tuple) else rounded(made), **inputs)
    assert check.diagnosis.notes == ()
    assert [cause in found for found in check.diagnosis.causes] == ([True] if cause else [])
    assert (f"\nlikely cause: {''.join(check.diagnosis.causes)}\n" in str(check)) == bool(cause)


def test_an_off_by_one_is_named_on_a_real_layer(layer12):
    config, inputs = FmhaKernelConfig(data_type="bf16", hdim_q=64, mask="causal"), [layer12[x] for x in "qkv"]
    out = setup_dispatcher(config.model_copy(update={"window_right": 1})).reference(*inputs)
    found = setup_dispatcher(config).verify(out.astype(config.dtype), *inputs).diagnosis
    assert found.causes == ("each query sees one key too many, past the diagonal",)


def test_mistakes_that_are_alike_on_these_inputs_are_all_named():
    fmha, inputs = attention({"mask": "top_left"}, seqlen_q=30, seqlen_k=31)
    out = attention({"mask": "bottom_right"})[0].reference(**inputs)
    text = str(fmha.verify(rounded(out), **inputs))
    assert "cause: each query sees one key too many, past the diagonal\nor: the mask has the other" in text


def test_a_mistake_must_show_in_most_rows_that_it_would_change():
    fmha, inputs = attention(WINDOW, **SMALL)
    right = rounded(fmha.reference(**inputs))
    out = rounded(attention(WINDOW | {"window_left": 21})[0].reference(**inputs))
    out[:, :, 16] = right[:, :, 16]
    assert re.search(r"past window_left \(in 9\d% of the rows", str(fmha.verify(out, **inputs)))
    out[:, 1:] = right[:, 1:]
    found = fmha.verify(out, **inputs).diagnosis
    assert (found.causes, "only head 0" in found.places[0]) == ((), True)


def test_a_sample_is_followed_to_the_edges_of_the_fault():
    fmha, inputs = attention(batch=1, nhead_q=8, nhead_k=8, seqlen_q=3000, seqlen_k=16)
    out = rounded(fmha.reference(**inputs))
    out[:, 5, 2222:] += 1
    check = fmha.verify(out, **inputs, check="sample", seed=1)
    assert check.coverage < 0.03
    assert "only head 5; only the last 778 queries, from 2222 (" in str(check)
    out = rounded(fmha.reference(**inputs, scale=1))
    assert "likely cause: scale is ignored" in str(fmha.verify(out, **inputs, check="sample", seed=1))


def test_the_axes_of_a_kernel_are_those_of_its_signature():
    @kernel("__global__ void outer() {}", signature="(m),(n)->(m,n,2)", threads=1, grid=1)
    def outer(x, y):
        return np.multiply.outer(x, y)[..., None] * [1, 2]

    x, y = np.arange(1, 6, dtype=np.float32), np.arange(1, 41, dtype=np.float32)
    out = outer.reference(x, y)
    out[3, 32:] += 1
    assert outer.verify(out, x, y).diagnosis.places == (
        "out is wrong in only index 3 along m; only the last 8 indices along n, from 32; "
        "every index along axis 2",
    )


def broken(*arguments):
    raise KeyError("lost")


@pytest.mark.parametrize(
    ("hook", "replacement", "note"),
    [
        ("axes", broken, "naming the axes raised KeyError('lost')"),
        ("axes", lambda call: {"out": ("too few",)}, "naming the axes raised ValueError"),
        ("mistakes", broken, "trying the usual mistakes raised KeyError('lost')"),
        ("mistakes", lambda *_: [Mistake("it is odd", expected=broken)], "whether it is odd raised KeyError"),
    ],
)
def test_a_fault_of_the_op_s_own_leaves_the_verdict(monkeypatch, hook, replacement, note):
    fmha, inputs = attention(**SMALL)
    out = rounded(fmha.reference(**inputs))
    out[0, 2] += 1
    sound = fmha.verify(out, **inputs)
    monkeypatch.setattr(type(fmha.op), hook, staticmethod(replacement))
    check = fmha.verify(out, **inputs)
    assert replace(check, diagnosis=None) == replace(sound, diagnosis=None)
    assert note in str(check)
    assert ("only index 2 along axis 1" if hook == "axes" else "only head 2") in str(check)


def test_no_mistake_is_blamed_if_the_true_reference_raises_on_the_larger_sample(monkeypatch):
    fmha, inputs = attention(**SMALL)
    out, expected = rounded(fmha.reference(**inputs, scale=1)), fmha.op.expected

    def fragile(call, inputs, sample):
        return expected(call, inputs, sample) if sample is None or sample.only_suspects else broken()

    monkeypatch.setattr(type(fmha.op), "expected", staticmethod(fragile))
    notes = fmha.verify(out, **inputs, check="full").diagnosis.notes
    assert notes == ("trying the usual mistakes raised KeyError('lost')",)


def test_mistakes_are_tried_for_a_limited_time(monkeypatch):
    clock = [time.monotonic()]

    def mistakes(call, inputs):
        while True:
            clock[0] += 1
            yield Mistake("scale is 7", inputs={"scale": 7.0})

    fmha, inputs = attention(**SMALL)
    monkeypatch.setattr(diagnose, "monotonic", lambda: clock[0])
    monkeypatch.setattr(type(fmha.op), "mistakes", staticmethod(mistakes))
    found = fmha.verify(rounded(fmha.reference(**inputs) + 1), **inputs).diagnosis
    assert found.notes == ("time ran out while trying the usual mistakes",)
    assert found.places


def test_threads_that_share_the_further_rows_find_the_same(monkeypatch):
    fmha, inputs = attention(batch=2, nhead_q=24, nhead_k=24, seqlen_q=200, seqlen_k=40)
    wrong, texts, threads = rounded(fmha.reference(**inputs)), [], []
    wrong[1, 5, 64:128] = 0
    monkeypatch.setattr(diagnose, "ThreadPoolExecutor", lambda n: threads.append(n) or ThreadPoolExecutor(n))
    for cores in (1, 16):
        monkeypatch.setattr(diagnose, "usable_cores", lambda cores=cores: cores)
        texts.append(str(fmha.verify(wrong, check="sample", seed=0, **inputs)))
    assert threads[0] == 1 < threads[1]
    assert texts[0] == texts[1] and "only head 5; only queries 64 to 127" in texts[1]
