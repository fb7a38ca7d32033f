"""Nothing that is built on the check takes an inconclusive one for a pass."""

from dataclasses import replace

import numpy as np
import pytest

from dispatcher import InconclusiveError, fmha_utils, setup_dispatcher
from dispatcher.bench.measure import Measurement
from dispatcher.bench.results import BenchReport
from dispatcher.core.plugins.registry import registry
from dispatcher.testing import BackendConformance
from tests.bench.fakes import CONFIG, MACHINE, FakeGpu, row


@pytest.fixture
def remove_bounds(monkeypatch):
    def remove(name):
        op = registry().op(name)
        bounded = op.expected

        def expected(*arguments):
            return [replace(part, bound=np.array(np.inf)) for part in bounded(*arguments)]

        monkeypatch.setattr(op, "expected", expected)

    return remove


def test_bench_gives_no_time(remove_bounds):
    remove_bounds("rope")
    result = Measurement(row("g", "r"), FakeGpu(), MACHINE, lambda *_: None).run(1e-6, {})
    assert result.timings[0].microseconds is None and "is inconclusive" in result.timings[0].problem
    assert not BenchReport(MACHINE, ["g"], [result]).passed


def test_a_benchmark_that_stopped_midway_has_not_passed():
    result = Measurement(row("g", "r"), FakeGpu(), MACHINE, lambda *_: None).run(1e-6, {})
    reports = [BenchReport(MACHINE, ["g"] * rows, [result]) for rows in (1, 2)]
    assert [report.to_json()["passed"] for report in reports] == [True, False]


def test_fmha_utils_reports_no_success(remove_bounds, monkeypatch):
    remove_bounds("fmha")
    monkeypatch.setenv("DISPATCHER_TARGET", "emu:gfx942")
    setup = fmha_utils.setup_fmha_dispatcher(fmha_utils.FmhaKernelConfig(hdim_q=64, hdim_v=64, lse=True))
    problem = fmha_utils.FmhaProblem(1, 1, 1, 4, 4, 64, 64)
    result = setup.runner.run(*np.ones((3, *problem.q_shape())), problem)
    assert not result.success and result.check.inconclusive and "inconclusive" in result.error


def test_the_conformance_suite_fails(remove_bounds):
    remove_bounds("rope")
    suite, served = BackendConformance(), setup_dispatcher(CONFIG, "emu:sm_80")
    with pytest.raises(InconclusiveError):
        suite.test_run_agrees_with_the_reference(served, "emu:sm_80")
    for test in (suite.test_views_are_read_like_copies, suite.test_each_thread_gets_its_own_answer):
        with pytest.raises(AssertionError):
            test(served)
