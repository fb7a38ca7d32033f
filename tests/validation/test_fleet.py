"""Ray tries a public address to learn its own, so it only ever starts in a network namespace."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from collections import Counter
from types import SimpleNamespace

import pytest

from dispatcher import UnsupportedError, validate
from dispatcher.validation import compare
from dispatcher.validation.fleet import Fleet
from dispatcher.validation.machine import Offer
from tests.support import lacking
from tests.validation.helpers import lab_environment, scale_suite, without_network


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    if importlib.util.find_spec("ray") is None:
        lacking("ray", "Ray is not installed")
    folder = tmp_path_factory.mktemp("fleet")
    # One cluster serves all, and suffers only the losses whose tests are selected.
    selected = [item for item in request.session.items if item.path == request.path]
    losses = [item.callspec.params["loss"] for item in selected if "loss" in item.fixturenames]
    command = without_network([sys.executable, "-m", "tests.validation.ray_scenario", folder, *losses])
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need short paths.
        environment = lab_environment(folder) | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.sweep
def test_the_command_sends_cases_to_the_nodes_that_have_the_target(runs):
    assert runs["placed"]["report"]["counts"] == {"passed": 48}
    assert all(len(case["comparisons"]) == 3 for case in runs["placed"]["report"]["cases"])
    counts = Counter((event, node) for event, _, node in runs["placed"]["events"])
    for node in ("west", "east"):
        assert counts[f"start:{node}", node] == counts["reference", node] == 16


@pytest.mark.sweep
@pytest.mark.parametrize("loss", ["worker killed", "node removed"])
def test_a_loss_midway_loses_no_case_and_the_results_equal_a_local_runs(runs, loss):
    assert any("was lost" in note for note in runs[loss]["report"]["notes"])
    assert runs[loss]["report"]["counts"] == {"passed": 16, "failed": 16}
    assert runs[loss]["report"]["cases"] == runs["local"]["report"]["cases"]


@pytest.mark.sweep
def test_the_saved_outputs_equal_a_local_runs(folder):
    report = compare(folder / "local", folder / "fleet")
    pairs = [pair for case in report.cases for pair in case.comparisons]
    assert [pair.identical for pair in pairs if pair.first[5:] == pair.second[5:]] == [True] * 32


@pytest.mark.sweep
def test_a_device_has_one_case_at_a_time(runs):
    events = [
        event for event, _, node in runs["worker killed"]["events"] if node == "west" and "slow" in event
    ]
    assert len(events) >= 4
    assert events == ["start:slow", "end:slow"] * (len(events) // 2)


@pytest.mark.sweep
def test_mistakes_are_named(runs):
    assert "cannot connect to Ray at 127.0.0.1:9" in runs["dead address"]["report"]["error"]
    assert "expected HOST:PORT" in runs["no address"]["report"]["error"]
    assert "give 'auto' to run there" in runs["another cluster"]["report"]["error"]
    assert "no node of the cluster has lab:none" in runs["no node"]["report"]["error"]


def test_a_node_that_is_left_out_counts_where_every_gpu_is_meant(monkeypatch):
    fleet = object.__new__(Fleet)
    hosts = {
        "good": Offer(["cuda"], {}, 1, []),
        "dusty": Offer(["cuda"], {}, 1, [], ["hip: why"]),
        "lost": None,
    }
    fleet._ray = SimpleNamespace(nodes=lambda: [{"Alive": True, "NodeManagerHostname": h} for h in hosts])
    monkeypatch.setattr(Fleet, "_start", lambda *_: None)
    monkeypatch.setattr(Fleet, "_offer", lambda _, node, *__: hosts[node.info["NodeManagerHostname"]])
    assert fleet.open([]).left_out == ["on dusty, hip: why", "on lost, any that the node has"]
    assert fleet.open(["cuda"]).left_out == []


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UnsupportedError, match=r"kernel-dispatcher\[ray\]"):
        validate(scale_suite(), "lab:good", ray="auto")
