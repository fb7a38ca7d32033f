"""Elements with no finite bound count neither as checked nor as agreeing."""

import numpy as np

from dispatcher import ReduceConfig, fn, validate
from dispatcher.validation import compare
from dispatcher.validation.elements import PackedVector, Positions, Side, compare_sides


def test_targets_may_differ_where_there_is_no_bound_and_are_then_not_identical():
    positions = {"y": Positions((2,), None, PackedVector.of(np.float32([np.inf, 1])))}
    sides = [Side("", positions, {"y": PackedVector.of(np.float32([first, 2]))}) for first in (np.nan, 1)]
    for pair in (compare_sides(*sides), compare_sides(*sides[::-1])):
        assert (pair.passed, pair.identical, pair.elements) == (True, False, 1)


def test_reports_and_saved_files_tell_what_had_no_bound(tmp_path, no_workers):
    def overflows_everywhere(x):
        return (fn.abs(x) + 1) * 1e30 * 1e30 * 1e-30 * 1e-30

    def overflows_at_peaks(x):
        return x * 3e37 * 1e-37

    suite = [
        {"name": function.__name__, "config": ReduceConfig(data_type="fp32", function=function)}
        for function in (overflows_everywhere, overflows_at_peaks)
    ]
    files, page = [tmp_path / "a.validation", tmp_path / "b.validation"], tmp_path / "page.html"
    for file, target in zip(files, ["emu:gfx942", "emu:sm_80"], strict=True):
        validate(suite, [target], workers=1, save=file)
    nothing, most = compare(*files, html=page).cases
    for outcome in nothing.outcomes:
        assert outcome.status == "inconclusive" and "have no finite bound" in outcome.message
    for outcome in most.outcomes:
        assert outcome.status == "passed" and outcome.unbounded > 0
        assert outcome.coverage == (19_000 - outcome.unbounded) / 19_000
    assert not nothing.comparisons and most.comparisons[0].passed
    assert f"{outcome.unbounded} with no bound" in page.read_text()
