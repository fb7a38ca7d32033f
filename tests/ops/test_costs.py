"""What a call costs the host: the estimates that guard it, and how time and memory grow with the job."""

import math
import sys
import tracemalloc
from contextlib import contextmanager
from itertools import product

import numpy as np
import pytest

from dispatcher import FmhaKernelConfig, InputError, UnsupportedError, setup_dispatcher
from dispatcher.core.call import limits
from dispatcher.core.call.request import Request
from dispatcher.core.call.routing import Router
from dispatcher.core.call.samples import sample_inputs
from dispatcher.core.check.diagnosis import diagnose
from dispatcher.ops.common.attention.sequences import key_range, visible_pairs
from dispatcher.plugin import Work, get_architecture

FMHA, ROPE, INT8 = {"op": "fmha"}, {"op": "rope"}, {"op": "gemv", "weight_format": "int8"}
Q4_0, SOFTMAX = {"op": "gemv", "weight_format": "q4_0"}, {"op": "reduce", "function": "softmax"}
ONE_HEAD = {"batch": 1, "nhead_q": 1}


def estimate(dispatcher, sizes):
    return dispatcher.op.sample_work(dispatcher.config, np.random.default_rng(0), **sizes)


@contextmanager
def tracing():
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("mask", ["no", "top_left", "bottom_right"])
def test_the_visible_pairs_are_those_of_each_querys_range(mask):
    seqlen_q, seqlen_k = np.divmod(np.arange(81), 9)
    windows = [(None, None)] if mask == "no" else product([None, 0, 3, 2**31 - 1], repeat=2)
    for left, right in windows:
        config = FmhaKernelConfig(mask=mask, window_left=left, window_right=right)
        ranges = (key_range(config, np.arange(q), q, k) for q, k in zip(seqlen_q, seqlen_k, strict=True))
        assert visible_pairs(config, seqlen_q, seqlen_k).tolist() == [
            sum(end - first) for first, end in ranges
        ]


def test_an_op_that_only_counts_gets_every_refusal_and_its_own_costs_are_kept(monkeypatch):
    monkeypatch.setattr(limits, "host_bytes", lambda: 2**30)
    for work in (Work(1e14, 0), Work(0, 1e13), Work(0, 0, values=1e13), Work(0, 0, 0, 7200)):
        with pytest.raises(UnsupportedError, match="hours"):
            limits.refuse_hours(work, "emu")
    with pytest.raises(UnsupportedError, match="the reference of this call needs"):
        limits.refuse_reference_excess(Work(0, 0, held=2**27))
    limits.refuse_hours(Work(1e14, 0, emulator_seconds=60), "emu")
    assert Work(1e14, 0, reference_seconds=0.5).reference_seconds == 0.5


def test_the_emulator_judges_a_cache_by_its_lengths_on_every_call():
    fmha, q = setup_dispatcher(FMHA, "emu"), np.ones((1, 512, 1, 128), np.float16)
    cache = np.broadcast_to(q[:, :1, :1], (1, 1, 2**24, 128))
    for call in (fmha, fmha.run):
        call(q, cache, cache, seqlens_k=np.int32([5]))
        with pytest.raises(UnsupportedError, match="hours"):
            call(q, cache, cache, seqlens_k=np.int32([2**24]))


@pytest.mark.parametrize(("length", "mode"), [(100, "full"), (8000, "sample")])
def test_auto_samples_an_attention_only_if_it_is_large(length, mode):
    x = np.zeros((1, 1, length, 8), np.float16)
    check = setup_dispatcher(FMHA | {"hdim_q": 8}, "emu").verify(x, x, x, x)
    assert (check.passed, check.mode) == (True, mode)


def many_terms(x):
    terms = [x * factor for factor in range(2, 14)]
    return sum(terms)


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (SOFTMAX, {"rows": 1, "length": 2**17}),
        (SOFTMAX | {"function": "rmsnorm"}, {"rows": 1, "length": 2**17}),
        (SOFTMAX | {"function": many_terms}, {"rows": 1, "length": 2**17}),
        (FMHA, ONE_HEAD | {"seqlen_q": 1, "seqlen_k": 2**12}),
        (FMHA | {"hdim_q": 1}, ONE_HEAD | {"seqlen_q": 33, "seqlen_k": 2**13}),
        (Q4_0, {"n": 2, "k": 2**19}),
        (INT8, {"n": 2, "k": 2**18, "m": 9, "x_type": "float"}),
        (Q4_0, {"n": 2, "k": 4096, "m": 4096}),
        (ROPE, {"batch": 1, "seqlen": 1, "nhead_q": 2048}),
        (ROPE, {"angles": "tables", "max_position": 9999}),
    ],
)
def test_the_memory_guard_covers_drawing_and_checking_and_not_much_more(config, sizes, monkeypatch):
    monkeypatch.setattr(diagnose, "usable_cores", lambda: 16)
    dispatcher = setup_dispatcher(config, "emu")
    dispatcher.reference(**sample_inputs(dispatcher.config, {}, 0))  # So that no import is measured.
    with tracing():
        inputs = sample_inputs(dispatcher.config, sizes, 0)
        call = Request(dispatcher.op, dispatcher.config, (), inputs, None).call
        outputs = [np.zeros(spec.shape, spec.dtype) for spec in call.outputs.values()]
        dispatcher.verify(outputs, **inputs, check="full")
        peak = tracemalloc.get_traced_memory()[1]
    monkeypatch.setattr(limits, "host_bytes", lambda: 4 * peak)
    sample_inputs(dispatcher.config, sizes, 0)
    monkeypatch.setattr(limits, "host_bytes", lambda: peak)
    with pytest.raises(InputError, match="do not fit"):
        sample_inputs(dispatcher.config, sizes, 0)


def test_a_reference_beyond_the_free_memory_is_refused_before_the_launch(monkeypatch):
    monkeypatch.setattr(limits, "host_bytes", lambda: 2**26)
    softmax, x = setup_dispatcher(SOFTMAX, "emu"), np.zeros(2**19, np.float16)
    out = np.zeros_like(x)
    for call in (lambda: softmax.run(x, out=out), lambda: softmax.verify(x, x), lambda: softmax.reference(x)):
        with pytest.raises(UnsupportedError, match="the reference of this call needs about"):
            call()
    assert not out.any()
    assert softmax.run(x, check="off").output.all()


def test_a_vast_batch_is_refused_before_its_lengths_are_drawn():
    with pytest.raises(InputError, match="batch: Input should be less than"):
        estimate(setup_dispatcher(FMHA, "emu"), {"batch": 2**31 - 1})


def counted_costs(dispatcher, sizes):
    """Counts that stand for the time and the memory of a checked call, and that no load can change."""
    costs = {"calls": 0, "bytes allocated": 0, "most bytes": 0}
    held = 0

    def count(*_):
        nonlocal held
        now, peak = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        costs["calls"] += 1
        costs["bytes allocated"] += peak - held
        costs["most bytes"] = max(costs["most bytes"], peak)
        held = now

    inputs = sample_inputs(dispatcher.config, sizes, 0)
    dispatcher.run(**inputs, check="off")  # So that no compile is counted.
    with tracing():
        sys.setprofile(count)
        try:
            dispatcher.run(**sample_inputs(dispatcher.config, sizes, 0), check="full")
        finally:
            sys.setprofile(None)
    call, arch = Request(dispatcher.op, dispatcher.config, (), inputs, None).call, get_architecture("gfx942")
    launches = Router(dispatcher.op.name).choose(call, arch, "emu").plan(call, arch).launches
    return costs | {"threads": sum(math.prod(launch.grid) * launch.kernel.threads for launch in launches)}


@pytest.mark.parametrize(
    ("config", "sizes", "grown"),
    [
        (FMHA, {"batch": 1, "nhead_q": 1, "seqlen_q": 128}, "batch"),
        (FMHA, ONE_HEAD | {"seqlen_q": 1, "seqlen_k": 512}, "seqlen_k"),
        (ROPE, {"seqlen": 64}, "seqlen"),
        (SOFTMAX, {"rows": 32}, "rows"),
        (SOFTMAX, {"rows": 1, "length": 2**15}, "length"),
        (INT8, {"n": 256}, "n"),
        (Q4_0, {"n": 32, "k": 4096}, "k"),
    ],
)
def test_ten_times_the_job_costs_at_most_ten_times_as_much(config, sizes, grown):
    dispatcher = setup_dispatcher(config, "emu")
    dispatcher.reference(**sample_inputs(dispatcher.config, {}, 0))
    usual, tenfold = (counted_costs(dispatcher, sizes | {grown: sizes[grown] * times}) for times in (1, 10))
    assert tenfold["bytes allocated"] > 3 * usual["bytes allocated"]  # The job dominates what is counted.
    if grown in ("seqlen_k", "length", "k"):  # A long row is split among more threads that each do less.
        del usual["threads"]
    for name, cost in usual.items():
        assert tenfold[name] <= 11 * cost, name
