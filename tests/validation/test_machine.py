"""What a machine's workers do, and when."""

import pickle
from contextlib import closing

from dispatcher.core.check.diagnosis import diagnose
from dispatcher.validation import jobs
from dispatcher.validation.machine import Machine, Settings
from dispatcher.validation.suite import Suite
from tests.validation.helpers import scale_suite


def test_a_worker_starts_for_each_case_before_any_runs():
    with closing(Machine(Settings(pickle.dumps([]), "auto", 60, 3), cases=2)) as machine:
        machine.open(["emu"])
        assert [worker._process is not None for worker in machine._workers.members] == [False, True, True]


def test_a_diagnosis_keeps_to_the_timeout(tmp_path, monkeypatch):
    limits = []
    monkeypatch.setattr(diagnose, "diagnosed", lambda check, *rest: limits.append(rest[-1]) or check)
    case = pickle.dumps(next(iter(Suite(scale_suite()))))
    device = jobs.probe(["lab:wrong"], False).devices["lab:wrong"][0]
    reference = jobs.prepare(case, tmp_path / "parts", "full", [])
    assert jobs.execute(case, "lab:wrong", device, reference, 4)[0].status == "failed"
    assert len(limits) == 1 and limits[0] <= 2
