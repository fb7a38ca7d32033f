import json

import psutil
import pytest
import torch
from typer.testing import CliRunner

from dispatcher.bench import runner
from dispatcher.cli.app import app
from tests.bench.fakes import FakeRequest


def invoke(*arguments):
    before = set(psutil.Process().children())
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert set(psutil.Process().children()) <= before
    return result


@pytest.fixture
def faked(monkeypatch):
    monkeypatch.setattr("dispatcher.bench.request.BenchRequest", FakeRequest)
    monkeypatch.setattr(runner, "_WAITING_SECONDS", 3)
    return lambda *arguments: invoke(*arguments, "--seconds", 1e-6)


@pytest.fixture
def in_process(faked, no_workers, monkeypatch):
    monkeypatch.setattr("dispatcher.bench.child.tell", lambda news: None)
    return faked


def test_table_json_and_plot(in_process, tmp_path):
    result = in_process("bench", "calm", "--save", tmp_path / "r.json", "--plot", tmp_path / "r.png")
    assert result.exit_code == 0, result.output
    assert "two [bold]" in result.output
    assert "absent (one): ModuleNotFoundError: No module named 'a_library_that" in result.output
    saved = json.loads((tmp_path / "r.json").read_text())
    assert saved["complete"] and saved["passed"]
    assert [row["ratio"] for row in saved["rows"]] == pytest.approx([2, 8, 0.5])
    assert saved["groups"]["plain"] == pytest.approx(
        {"geometric_mean": 4, "lowest": 2, "compared": 2, "rows": 2}
    )
    assert saved["rows"][0]["share"] == pytest.approx(2048)
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


def test_a_stream_gets_one_document(in_process, tmp_path):
    with (tmp_path / "log").open("w") as log:
        assert in_process("bench", "calm", "--save", f"/dev/fd/{log.fileno()}").exit_code == 0
    assert json.loads((tmp_path / "log").read_text())["complete"]


def test_a_file_that_cannot_be_written_costs_no_row_and_an_earlier_plot_is_replaced(in_process, tmp_path):
    (plot := tmp_path / "r.svg").write_text('<?xml version="1.0"?>\n<!DOCTYPE svg\n"x">\n<svg />')
    result = in_process("bench", "calm", "--save", "/dev/full", "--plot", plot, "--json")
    assert (result.exit_code, len(json.loads(result.stdout)["rows"])) == (2, 3)
    assert "No space" in result.stderr and "two [bold]" in plot.read_text()


def test_filters(in_process):
    result = in_process("bench", "--only", "calm/plain", "--skip", "ONE", "--json")
    assert [row["name"] for row in json.loads(result.stdout)["rows"]] == ["two [bold]"]


@pytest.mark.sweep
def test_peers_that_crash_fault_or_hang_cost_only_their_own_figure(faked):
    result = faked("bench", "stormy", "--json")
    assert result.exit_code == 0, result.output
    rows = json.loads(result.stdout)["rows"]
    assert [row["ratio"] for row in rows] == pytest.approx([2, 2, 2])
    one, two, three = ({timing["name"]: timing["problem"] for timing in row["timings"]} for row in rows)
    assert one["crash"] == two["crash"] == "the process was killed by signal 9 (Killed)"
    assert "illegal memory access" in one["fault"]
    assert two["hang"].startswith("hung")
    assert three["crash"].startswith("left out after two")
    assert three["locker"] is None  # It left no semaphore behind.


@pytest.mark.sweep
def test_a_sweep_goes_past_bad_candidates_and_prints_the_table(faked):
    result = faked("tune", "stormy")
    assert result.exit_code == 1
    assert "Crashing(): the process was killed" in result.output
    assert "Wrong(): the check failed" in result.output
    assert result.output.rstrip().endswith('("key", 1) | Good()')


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "clam"], "did you mean 'calm'"),
        (["bench", "--only", "("], "regular expression"),
        (["bench", "calm", "--only", "nothing"], "the groups: plain, other"),
        (["bench", "--plot", "chart.txt"], ".png"),
        (["bench", "--save", "no/such/folder.json"], "no folder"),
        (["tune", "calm"], "no tuning table"),
    ],
)
def test_mistakes(in_process, arguments, message):
    result = in_process(*arguments)
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_no_gpu(no_workers):
    result = invoke("bench")
    assert result.exit_code == 2
    assert "needs a GPU" in result.output
