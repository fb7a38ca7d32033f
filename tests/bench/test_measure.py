from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
import torch

from dispatcher import GemvConfig, Packed, setup_dispatcher
from dispatcher.bench.calls import InputSets
from dispatcher.bench.measure import LONG_ROUNDS, MIN_ROUNDS, Measurement
from dispatcher.bench.row import DropIn, Ours, Peer
from dispatcher.ops.rope.variants import PortableRope
from tests.bench.fakes import CONFIG, MACHINE, SETS, FakeGpu, peer, row


def measure(row, gpu=None):
    return Measurement(row, gpu or FakeGpu(), MACHINE, lambda *_: None).run(1e-6, {})


def test_contenders_alternate_over_rotating_inputs_and_the_median_counts():
    log = []

    def logged(name):
        def call(q):
            log.append((name, q.data_ptr()))
            FakeGpu.elapsed += 1.0 if len(log) == 40 else 4e-6
            return q

        return Peer(name, call)

    result = measure(row("g", "r", logged("a"), logged("b")))
    assert [timing.microseconds for timing in result.timings] == pytest.approx([1, 4, 4])
    assert result.ratio == pytest.approx(4)
    assert result.rate(result.timings[0]) == pytest.approx(2.048)
    assert len(list(groupby(name for name, _ in log))) > MIN_ROUNDS
    addresses = [address for name, address in log if name == "a"][1:]
    assert len(set(addresses)) == SETS
    assert not set(addresses) & {address for name, address in log if name == "b"}
    assert addresses == addresses[:SETS] * (len(addresses) // SETS)


@pytest.mark.parametrize(
    ("factor", "problem"), [(1.05, None), (1.5, "differs from a by 50%"), (np.nan, "nan")]
)
def test_a_drop_in_is_held_against_its_peer(factor, problem):
    gpu = FakeGpu()
    gpu.capture = None
    ours = DropIn("ours", lambda q: q * factor)
    timing, _ = measure(row("g", "r", peer("a", 1), ours=ours, captured=False), gpu).timings
    assert (timing.failed, timing.microseconds is None) == (bool(problem),) * 2
    assert (problem or "None") in str(timing.problem)


def test_a_row_that_the_matrix_units_bound_has_long_turns():
    turns = []

    class Recording(FakeGpu):
        def time(self, replays):
            turns[:] = [len(list(same)) for _, same in groupby(replays)]
            return [1e-3 for _ in super().time(replays)]

    matrix_row = row("g", "r", peer("a", 1), flops=1e9, bytes=0)
    result = Measurement(matrix_row, Recording(), MACHINE, lambda *_: None).run(0.0035, {})
    assert set(turns) <= {4, 8}
    assert sum(turns) == 2 * LONG_ROUNDS * 4
    assert [timing.microseconds for timing in result.timings] == pytest.approx([1000, 1000])


class Spoiling(FakeGpu):
    """Keeps our outputs, as a graph does, and lets a test decide what the timed replays do to them."""

    def __init__(self, spoil):
        self._spoil = spoil

    def time(self, replays):
        self._spoil(replays[0])
        return [1e-6] * len(replays)


def test_a_timed_replay_that_writes_nothing_fails_the_check():
    ours = measure(row("g", "r"), Spoiling(lambda replay: None)).timings[0]
    assert ours.failed and ours.microseconds is None
    assert "is nan" in ours.problem


def test_a_wrong_output_of_the_last_input_set_fails_the_check():
    seen = []

    def prepare(q):
        seen.append(q)
        return {"q": q}

    def spoil(replay):
        seen[-1].add_(1)
        replay()

    result = measure(row("g", "r", ours=Ours(CONFIG, prepare=prepare)), Spoiling(spoil))
    assert result.timings[0].failed and result.ratio is None


def test_a_peer_of_our_own_is_checked_too():
    result = measure(row("g", "r", Ours(CONFIG, name="twin")))
    assert all(0 < timing.error_over_bound <= 1 for timing in result.timings)


def test_bad_inputs_fail_ours_and_leave_the_peers():
    wrong = Ours(CONFIG, prepare=lambda q: {"q": q.to(torch.float32)})
    ours, other = measure(row("g", "r", peer("other", 2), ours=wrong)).timings
    assert ours.failed and "float32" in ours.problem
    assert other.microseconds == pytest.approx(2)


def test_each_input_set_gets_a_packed_weight_of_its_own():
    config = GemvConfig(weight_format="q4_0", data_type="fp16")
    sample = setup_dispatcher(config, "emu").op.sample_inputs(config, np.random.default_rng(0))
    ours = Ours(config, pack="weight")
    gemv = replace(row("g", "r", ours=ours), inputs=lambda: {k: torch.tensor(v) for k, v in sample.items()})
    inputs = InputSets(gemv, FakeGpu())
    first, second = (inputs.packed(ours, inputs.arguments(ours, index))["weight"] for index in range(2))
    assert isinstance(first, Packed) and first.data.data_ptr() != second.data.data_ptr()
    timing = measure(gemv).timings[0]
    assert timing.problem is None and timing.error_over_bound <= 1


@pytest.mark.parametrize("clock", ["host", "compile"])
def test_the_other_clocks_read_the_wall(clock):
    ours = measure(replace(row("g", "r"), clock=clock)).timings[0]
    assert ours.problem is None and ours.microseconds > 2
    assert ours.error_over_bound <= 1


def test_a_row_of_new_sizes_plans_every_call_and_checks_that_of_its_inputs(monkeypatch):
    monkeypatch.setattr("dispatcher.bench.measure._NEW_SHAPES", 3)
    monkeypatch.setattr("dispatcher.core.call.dispatcher._REMEMBERED_SIGNATURES", 2)
    tokens, plan = [], PortableRope.plan
    monkeypatch.setattr(
        PortableRope, "plan", lambda *given: tokens.append(given[1].problem.seqlen) or plan(*given)
    )
    ours = measure(row("g", "r", clock="host", resized=lambda n, q: {"q": q[:, n:]})).timings[0]
    assert ours.problem is None and ours.error_over_bound <= 1
    assert tokens[-3 * MIN_ROUNDS :] == [3, 2, 4] * MIN_ROUNDS
