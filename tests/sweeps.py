"""Chooses the cases that `make test` leaves to `make test-sweeps`, and marks them `sweep`."""

from collections import defaultdict

import pytest

_IN_TURN = ("tests/ops/", "tests/pytorch/", "tests/tracing/", "tests/testing/test_builtin_backends.py")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    tests = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("gpu"):
            tests[item.nodeid.partition("[")[0]].append(item)
    for name, cases in tests.items():
        kept = _targets_in_turn(cases) if name.startswith(_IN_TURN) else cases
        if "op_options" in cases[0].fixturenames:  # Of the conformance suite: each costs a kernel or two.
            kept = []
        if marker := cases[0].get_closest_marker("one_in"):
            kept = kept[marker.kwargs.get("start", 0) :: marker.args[0]]
        for item in set(cases) - set(kept):
            item.add_marker("sweep")


def _targets_in_turn(cases):
    """Each case on one of its targets. A test with no other parameter keeps them all."""
    alike = defaultdict(list)
    for item in cases:
        others = [value for name, value in item.callspec.params.items() if name not in ("target", "engine")]
        alike[repr(others)].append(item)
    if len(alike) == 1:
        return cases
    # Counting bits, so that a parameter with two values does not decide the target.
    return [same[turn.bit_count() % len(same)] for turn, same in enumerate(alike.values())]
