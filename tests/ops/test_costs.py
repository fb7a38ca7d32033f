"""What a call costs the host: the estimates that guard it, and how time and memory grow with the job."""

import math
import sys
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

from dispatcher import InputError, UnsupportedError, setup_dispatcher
from dispatcher.core.call import limits
from dispatcher.core.call.request import Request
from dispatcher.core.call.samples import sample_inputs
from dispatcher.plugin import get_architecture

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


@pytest.mark.parametrize(
    ("config", "sizes", "repeated", "seconds"),
    [
        (FMHA, ONE_HEAD | {"seqlen_q": 768}, "batch", 0.34),
        (FMHA, ONE_HEAD | {"seqlen_q": 1, "seqlen_k": 16384}, "batch", 0.13),
        (ROPE, {"batch": 2, "seqlen": 1000}, "batch", 0.03),
        (SOFTMAX, {"rows": 256, "length": 4096}, "rows", 0.12),
        (SOFTMAX, {"rows": 1, "length": 2**20}, "rows", 0.22),
        (Q4_0, {"n": 1024, "k": 4096}, "n", 0.1),
        (INT8, {"n": 512, "k": 4096, "m": 16}, "m", 0.5),
    ],
)
def test_the_emulator_refuses_two_hours_and_takes_half_an_hour(config, sizes, repeated, seconds):
    """`seconds` is the CPU time that was measured for `sizes`."""
    dispatcher = setup_dispatcher(config, "emu")

    def lasting(total):
        return estimate(dispatcher, sizes | {repeated: int(sizes[repeated] * total / seconds)})

    limits.refuse_hours(lasting(1800), "emu")
    with pytest.raises(UnsupportedError, match="would take emu about"):
        limits.refuse_hours(lasting(7200), "emu")


def test_the_emulator_judges_a_cache_by_its_lengths_on_every_call():
    fmha, q = setup_dispatcher(FMHA, "emu"), np.ones((1, 512, 1, 128), np.float16)
    cache = np.broadcast_to(q[:, :1, :1], (1, 1, 2**24, 128))
    for call in (fmha, fmha.run):
        call(q, cache, cache, seqlens_k=np.int32([5]))
        with pytest.raises(UnsupportedError, match="hours"):
            call(q, cache, cache, seqlens_k=np.int32([2**24]))


def test_auto_samples_an_attention_whose_reference_takes_seconds():
    fmha, x = setup_dispatcher(FMHA, "emu"), np.zeros((10, 1, 1000, 128), np.float16)
    assert 1.5 < fmha.op.work(Request(fmha.op, fmha.config, (x, x, x), {}, None).call).reference_seconds < 3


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
        (Q4_0, {"n": 2, "k": 4096, "m": 2048}),
        (ROPE, {"batch": 1, "seqlen": 1, "nhead_q": 2048}),
        (ROPE, {"angles": "tables", "max_position": 9999}),
    ],
)
def test_the_memory_guard_covers_drawing_and_checking_and_not_much_more(config, sizes, monkeypatch):
    dispatcher = setup_dispatcher(config, "emu")
    dispatcher.reference(**sample_inputs(dispatcher.config, {}, 0))  # So that no import is measured.
    with tracing():
        inputs = sample_inputs(dispatcher.config, sizes, 0)
        call = Request(dispatcher.op, dispatcher.config, (), inputs, None).call
        outputs = [np.zeros(spec.shape, spec.dtype) for spec in call.outputs.values()]
        dispatcher.verify(outputs, **inputs, check="full")
        peak = tracemalloc.get_traced_memory()[1]
    monkeypatch.setattr(limits, "host_bytes", lambda: 2 * peak)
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
    with pytest.raises(InputError, match="batch is int 2147483647"):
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
    launches = dispatcher._route(call, arch).winner.plan(call, arch).launches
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
