import importlib.util
import itertools
import json
import re
import shlex
import shutil
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from dispatcher import InputError, register_plugin, validate
from dispatcher.validation import compare, runner
from dispatcher.validation.jobs import digest_of
from dispatcher.validation.machine import Machine, Offer
from tests.validation.helpers import MARKUP, events, is_running, scale_suite, wait_until


def statuses(report):
    return [[outcome.status for outcome in case.outcomes] for case in report.cases]


def test_targets_are_held_against_the_reference_and_each_other(log):
    targets = ["lab:good", "lab:close", "lab:wrong", "lab:picky"]
    report = validate(scale_suite(sweep={"rows": [40, 41]}), targets, workers=1)

    assert statuses(report) == [
        ["passed", "passed", "failed", "passed"],
        ["passed", "passed", "failed", "unsupported"],
    ]
    assert not report.passed
    good, close, wrong, picky = report.cases[1].outcomes
    assert (good.max_abs, good.time_ms, good.command) == (0, 0.25, None)
    assert close.max_ratio == pytest.approx(0.5, abs=0.02)
    assert (wrong.worst_output, wrong.worst_index) == ("y", (11, 5))
    assert "y[11, 5]" in wrong.message
    assert "even rows only" in picky.message
    clean, faulty, worst = "0" * 24, "00003333".ljust(24, "0"), "00003533".ljust(24, "0")
    assert wrong.heat_map.cells == [clean] * 8 + [faulty] * 3 + [worst] + [faulty] * 4 + [clean] * 25

    pairs = {(pair.first, pair.second): pair for pair in report.cases[0].comparisons}
    assert pairs["lab:good", "lab:picky"].identical
    assert pairs["lab:good", "lab:close"].passed
    assert not pairs["lab:good", "lab:close"].identical
    assert not pairs["lab:good", "lab:wrong"].passed
    assert pairs["lab:good", "lab:wrong"].worst_index == (11, 5)
    assert Counter(event for event, *_ in events(log))["reference"] == 2


def test_a_case_that_crashes_or_hangs_fails_alone(log):
    moods = ["fine", "crash", "exit", "hang", "raise"]
    suite = {"case": scale_suite(sweep={"mood": moods})["case"] + scale_suite("last")["case"]}
    report = validate(suite, ["lab:moody", "lab:card"], timeout=4, workers=1)

    expected = ["passed", "crashed", "crashed", "timeout", "error", "passed"]
    assert statuses(report) == [[status, "passed"] for status in expected]
    messages = [case.outcomes[0].message for case in report.cases]
    assert "Segmentation fault" in messages[1]
    assert "last words" in messages[1]
    assert "exited with 7" in messages[2]
    assert "4 s" in messages[3]
    assert "an illegal address" in messages[4]
    assert all(case.outcomes[0].command for case in report.cases[1:5])
    assert Counter(event for event, *_ in events(log))["reference"] == 6
    children = [event.partition(":")[2] for event, *_ in events(log) if event.startswith("hanging")]
    wait_until(lambda: not any(map(is_running, children + [pid for _, pid, _ in events(log)])), 10)


def test_a_device_runs_one_case_at_a_time_under_any_of_its_names(log):
    validate(scale_suite(sweep={"seed": list(range(30))}), ["lab", "lab:card"], workers=2)
    runs = [(event, pid) for event, pid, _ in events(log) if event != "reference"]
    assert [event for event, _ in runs] == ["start:card", "end:card"] * 60
    assert len({pid for _, pid in runs}) == 1


def test_a_sample_still_finds_a_nan_in_a_row_that_it_did_not_draw(no_workers):
    report = validate(scale_suite(sizes={"rows": 5000}), ["lab:good", "lab:hole"], check="sample")
    good, hole = report.cases[0].outcomes
    assert good.status == "passed"
    assert good.coverage < 0.01
    assert (hole.status, hole.worst_index) == ("failed", (777, 3))
    assert hole.heat_map.cells[777 // hole.heat_map.rows_per_cell] == "0005".ljust(24, "0")


@pytest.mark.parametrize("rows", [41, 0])
def test_a_run_that_checked_nothing_fails(cli, rows, tmp_path, no_workers):
    suite = json.dumps(scale_suite(sizes={"rows": rows}))
    result = cli("validate", suite, "--target", "lab:picky", "--junit", tmp_path / "junit")
    assert result.exit_code == 1
    assert "1 unsupported, nothing was checked" in result.stdout
    assert 'errors="1"' in (tmp_path / "junit").read_text()


def test_the_printed_command_reproduces_the_one_failure(cli, tmp_path, no_workers):
    suite = tmp_path / "it's a suite.json"
    suite.write_text(json.dumps(scale_suite("-" + MARKUP, sweep={"rows": [20, 30]})))
    first = cli(
        "validate", suite, "-t", "lab:good", "-t", "lab:wrong", "--seed", 5, "--save", tmp_path / "first"
    )
    assert first.exit_code == 1
    assert "\x1b" not in first.output
    assert first.stdout.count(MARKUP.replace("\x1b", "\\x1b")) == 4

    command = [line for line in first.stdout.splitlines() if line.startswith("  dispatcher validate")][1]
    again = cli(*shlex.split(command)[1:], "--json", "--save", tmp_path / "again")
    (case,) = json.loads(again.stdout)["cases"]
    assert (again.exit_code, case["name"], case["seed"]) == (1, f"-{MARKUP} (rows=30)", 5)
    assert [outcome["worst_index"] for outcome in case["outcomes"]] == [[11, 5]]
    assert "2 pairs of targets agree" in cli("compare", tmp_path / "first", tmp_path / "again").stdout


def test_run_exits_1_for_a_wrong_target_and_still_tries_the_others(cli, tmp_path):
    (tmp_path / "scale.toml").write_text('op = "scale"')
    result = cli("run", tmp_path / "scale.toml", "-t", "lab:wrong", "-t", "lab:good")
    wrong, *_, good = result.stdout.splitlines()[1:]
    assert result.exit_code == 1
    assert "y[11, 5]" in wrong
    assert "0.25 ms" in good
    assert "passed" in good


@pytest.mark.sweep
def test_ten_times_the_cases_keep_no_tensors():
    held = []
    suite = scale_suite(sizes={"rows": 128, "columns": 128}, sweep={"seed": list(range(200))})
    tracemalloc.start()
    try:
        report = validate(
            suite,
            ["lab:good", "lab:close"],
            workers=1,
            progress=lambda _: held.append(tracemalloc.get_traced_memory()[0]),
        )
    finally:
        tracemalloc.stop()
    assert report.passed
    # One case's outputs and bounds are 196 kB, and its report is about 3.
    # The largest step is left out: the interpreter's table of interned names may grow, once, by megabytes.
    floors = [min(held[start : start + 5]) for start in range(15, 200, 20)]
    steps = sorted(after - before for before, after in itertools.pairwise(floors))
    assert sum(steps[:-1]) < 160 * 6000


def test_a_plugin_that_no_import_would_find_reaches_the_workers(tmp_path, monkeypatch):
    source = tmp_path / "loose.py"
    source.write_text(
        "from dispatcher.plugin import hookimpl\n"
        "from tests.validation.lab import Lab\n"
        "class Loose(Lab):\n"
        "    name = 'loose'\n"
        "    def device(self, spec):\n"
        "        device = super().device(spec)\n"
        "        device.target = 'loose:' + device.kind\n"
        "        return device\n"
        "@hookimpl\n"
        "def dispatcher_backends():\n"
        "    return [Loose()]\n"
    )
    spec = importlib.util.spec_from_file_location("loose_plugin", source)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "loose_plugin", module)
    spec.loader.exec_module(module)
    register_plugin(module)
    assert statuses(validate(scale_suite(), ["loose:good", "loose:wrong"])) == [["passed", "failed"]]


def test_the_digest_goes_by_values_and_not_by_their_place_in_memory():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    same = [x, np.asfortranarray(x), x.astype(">f4")]
    other = [x.reshape(3, 2), x.view(np.int32), x + 1]
    assert len({digest_of({"x": array}) for array in same}) == 1
    assert len({digest_of({"x": array}) for array in [x, *other]} | {digest_of({"x": x, "eps": 1e-6})}) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["lab:none"]}, "lab has no device"),
        ({"targets": 3}, "targets is 3"),
        ({"check": "off"}, "check is 'off'"),
        ({"timeout": 0}, "timeout is 0"),
        ({"timeout": float("nan")}, "timeout is float nan"),
        ({"workers": 0}, "workers is int 0"),
        ({"seed": -1}, "seed is int -1"),
        ({"cases": "scael"}, "did you mean 'scale'"),
        ({"save": "."}, "it is a folder"),
        ({"html": "no/such/page.html"}, "there is no folder"),
        ({"html": "same", "junit": "./same"}, "named twice"),
    ],
)
def test_a_mistake_is_refused_before_any_case(options, message, log):
    with pytest.raises(InputError, match=message):
        validate(scale_suite(), **{"targets": "lab:good", **options})
    assert not events(log)


def test_the_environments_target_as_people_type_it_and_the_notes_on_default_ones(monkeypatch, no_workers):
    monkeypatch.setenv("DISPATCHER_TARGET", " LAB:good ")
    assert validate(scale_suite(), workers=1).targets == ["lab:good"]
    monkeypatch.setenv("DISPATCHER_TARGET", " ")
    monkeypatch.setattr(
        Machine, "open", lambda machine, targets: Offer(["lab:good"], {}, 1, [f"for {targets}"])
    )
    monkeypatch.setattr(runner, "_as_finished", lambda *_: ())
    assert validate(scale_suite()).notes == ["for []"]


def test_a_mistake_that_shows_only_in_a_whole_call_exits_2_and_loses_no_result(cli, tmp_path, no_workers):
    mistakes = {
        "causal": ({"mask": "causal"}, {"seqlen_q": 3, "seqlen_k": 5}, "bottom_right"),
        "hint": ({}, {"max_seqlen_q": 3}, "max_seqlen_q"),
        "paged": ({"vlayout": "c"}, {"page_size": 4}, "vlayout"),
        "vast": ({}, {"seqlen_k": 2**30, "nhead_k": 1000}, "memory"),
    }
    cases = [
        {"name": name, "config": {"op": "fmha", **config}, "sizes": sizes}
        for name, (config, sizes, _) in mistakes.items()
    ]
    suite = json.dumps({"case": cases + scale_suite()["case"]})
    files = ["--save", tmp_path / "saved", "--html", tmp_path / "page", "--junit", tmp_path / "junit"]
    result = cli("validate", suite, "-t", "lab:good", "--workers", 1, *files)
    assert result.exit_code == 2
    assert "1 passed, 4 invalid" in result.stdout
    for name, (*_, cause) in mistakes.items():
        assert re.search(f"error: case '{name}': .*{cause}", result.stderr)
    assert 'errors="4"' in (tmp_path / "junit").read_text()
    assert compare(tmp_path / "saved", tmp_path / "saved").counts == {"passed": 2, "invalid": 8}


def test_neither_a_mistake_nor_a_full_disk_hides_a_failed_check(cli, no_workers):
    suite = {"case": [{"config": {"op": "fmha"}, "sizes": {"max_seqlen_q": 3}}, *scale_suite()["case"]]}
    result = cli("validate", json.dumps(suite), "-t", "lab:wrong", "--workers", 1, "--junit", "/dev/full")
    assert result.exit_code == 1
    assert "1 failed, 1 invalid" in result.stdout


def test_a_report_that_cannot_be_written_costs_only_that_file(cli, tmp_path, no_workers):
    files = ["--html", "/dev/full", "--junit", tmp_path / "junit"]
    result = cli("validate", json.dumps(scale_suite()), "-t", "lab:good", "--save", tmp_path / "a", *files)
    assert result.exit_code == 2
    assert "PASSED: 1 passed" in result.stdout
    assert "cannot write /dev/full: No space" in result.stderr
    assert 'tests="1"' in (tmp_path / "junit").read_text()

    validate(scale_suite(), "lab:close", workers=1, save=tmp_path / "b")
    result = cli("compare", tmp_path / "a", tmp_path / "b", "--json", *files)
    document = json.loads(result.stdout)
    assert (result.exit_code, document["passed"]) == (2, True)
    assert "/dev/full" in document["error"]
    assert 'tests="3"' in (tmp_path / "junit").read_text()


def test_a_save_that_fails_stops_no_case(tmp_path, no_workers):
    (tmp_path / "gone").mkdir()
    with pytest.raises(InputError, match="there is no folder") as caught:
        validate(
            scale_suite(sweep={"seed": [1, 2, 3]}),
            "lab:good",
            workers=1,
            save=tmp_path / "gone" / "saved",
            junit=tmp_path / "junit",
            progress=lambda _: shutil.rmtree(tmp_path / "gone", ignore_errors=True),
        )
    assert caught.value.report.passed
    assert 'tests="3"' in (tmp_path / "junit").read_text()


@pytest.mark.parametrize(("target", "status"), [("lab:good", 2), ("lab:wrong", 1)])
def test_run_keeps_its_verdict_when_the_output_cannot_be_written(cli, tmp_path, target, status):
    (tmp_path / "scale.toml").write_text('op = "scale"')
    (tmp_path / "o.npz").symlink_to("/dev/full")
    result = cli("run", tmp_path / "scale.toml", "-t", target, "--output", tmp_path / "o.npz", "--json")
    document = json.loads(result.stdout)
    assert (result.exit_code, document["passed"], document["output"]) == (status, status == 2, None)
    assert "No space" in document["error"]


def test_a_case_runs_where_its_config_says(no_workers):
    suite = {
        "targets": ["lab:picky"],
        "case": [
            {"config": {"op": "scale"}},
            {"config": {"op": "scale", "target": "lab:close"}},
            {"config": {"op": "scale"}, "sweep": {"target": ["lab:good", "LAB:close"]}},
        ],
    }

    def places(report):
        assert report.passed
        return [[each.target for each in case.outcomes if each.status != "absent"] for case in report.cases]

    good, close, picky = ["lab:good"], ["lab:close"], ["lab:picky"]
    assert places(validate(suite, workers=1)) == [picky, close, good, close]
    assert places(validate(suite, good + picky, workers=1)) == [good + picky, good + picky, good, []]


def test_a_device_is_not_compared_with_itself(no_workers):
    report = validate(scale_suite(), ["lab", "lab:card", "lab:good"], workers=1)
    pairs = [(pair.first, pair.second) for pair in report.cases[0].comparisons]
    assert pairs == [("lab", "lab:good"), ("lab:card", "lab:good")]
    assert report.notes == ["lab and lab:card are one device, which is not compared with itself."]
