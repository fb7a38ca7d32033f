import json
import multiprocessing
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

from dispatcher.bench import runner
from dispatcher.cli.app import app
from tests.bench.fakes import FakeRequest


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert not multiprocessing.active_children()
    return result


@pytest.fixture
def faked(monkeypatch):
    monkeypatch.setattr("dispatcher.bench.request.BenchRequest", FakeRequest)
    monkeypatch.setattr(runner, "Patience", partial(runner.Patience, awaiting_device=3))
    return lambda *arguments: invoke(*arguments, "--seconds", 1e-6)


def test_table_json_and_plot(faked, tmp_path):
    result = faked("bench", "calm", "--save", tmp_path / "r.json", "--plot", tmp_path / "r.png")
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


def test_a_stream_gets_one_document(faked, tmp_path):
    with (tmp_path / "log").open("w") as log:
        assert faked("bench", "calm", "--save", f"/dev/fd/{log.fileno()}").exit_code == 0
    assert json.loads((tmp_path / "log").read_text())["complete"]


def test_a_file_that_cannot_be_written_costs_no_row_and_an_earlier_plot_is_replaced(faked, tmp_path):
    (plot := tmp_path / "r.svg").write_text('<?xml version="1.0"?>\n<!DOCTYPE svg\n"x">\n<svg />')
    result = faked("bench", "calm", "--save", "/dev/full", "--plot", plot, "--json")
    assert (result.exit_code, len(json.loads(result.stdout)["rows"])) == (2, 3)
    assert "No space" in result.stderr and "two [bold]" in plot.read_text()


def test_filters(faked):
    result = faked("bench", "--only", "calm/plain", "--skip", "ONE", "--json")
    assert [row["name"] for row in json.loads(result.stdout)["rows"]] == ["two [bold]"]


def test_peers_that_crash_fault_or_hang_cost_only_their_own_figure(faked):
    result = faked("bench", "stormy", "--json")
    assert result.exit_code == 0, result.output
    rows = json.loads(result.stdout)["rows"]
    assert [row["ratio"] for row in rows] == pytest.approx([2, 2, 2])
    one, two, three = ({timing["name"]: timing["problem"] for timing in row["timings"]} for row in rows)
    assert one["crash"] == two["crash"] == "the process ended with status -9"
    assert "illegal memory access" in one["fault"]
    assert two["hang"].startswith("hung")
    assert three["crash"].startswith("left out after two")


def test_a_peers_lock_leaves_no_semaphore_behind(faked):
    (row,) = json.loads(faked("bench", "locking", "--json").stdout)["rows"]
    assert [timing["problem"] for timing in row["timings"]] == [None, None]


def test_a_sweep_goes_past_bad_candidates_and_prints_the_table(faked):
    result = faked("tune", "stormy")
    assert result.exit_code == 1
    assert "Crashing(): the process ended" in result.output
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
def test_mistakes(faked, arguments, message):
    result = faked(*arguments)
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_no_gpu():
    result = invoke("bench")
    assert result.exit_code == 2
    assert "needs a GPU" in result.output
