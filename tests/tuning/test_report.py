"""`dispatcher report`."""

import json
from functools import partial
from pathlib import Path

import pytest

from dispatcher.cli import card_report
from dispatcher.errors import LaunchError
from dispatcher.support.privacy import scrubber
from dispatcher.validation import validate
from dispatcher.validation.suite import Suite
from tests.bench.fakes import FakeRequest
from tests.tuning.fakes import TARGET


@pytest.fixture
def someone(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "gpu-7.lab.example")
    monkeypatch.setattr("platform.node", lambda: "gpu-7.lab.example")
    monkeypatch.setenv("HOME", "/home/Ada King")
    monkeypatch.setenv("LOGNAME", "ada")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cannot read /home/Ada King/x.cpp: gone", "cannot read <path>: gone"),
        ('File "/srv/our secret/a.py", line 3', "File <path>, line 3"),
        ("-I=/opt/x (~/y, ../z) C:\\Users\\q", "-I=<path> (<path>, <path>) <path>"),
        ("g++ -I/opt/acme -isystem/home/Ada King/x -O3", "g++ -I<path> -isystem<path> -O3"),
        ("no /data/Jane Doe/My Big Plan/x.so was found", "no <path> was found"),
        ("no /mnt/Our Plans (Acme)/o'neil/a,b/x.so here", "no <path> here"),
        ("/run/smb:server=nas,share=me/x.cpp:12:3: error", "<path>:12:3: error"),
        ("ada@gpu-7, GPU-7.lab.example at 10.0.0.12", "<name>@<name>, <name> at <address>"),
        ("3,000 GB/s in arch/matrix.h, H32/8, adapter 13.0.1", None),
    ],
)
def test_what_a_message_loses(text, expected, someone):
    assert scrubber()(text) == (expected or text)


@pytest.fixture
def report(invoke, faked, no_workers, someone, monkeypatch, tmp_path):
    monkeypatch.setattr(card_report, "_expect_gpu", lambda _: None)
    monkeypatch.setattr(card_report, "BenchRequest", partial(FakeRequest, "calm"))
    monkeypatch.setattr(card_report, "validate", partial(validate, cases=["rope"]))
    monkeypatch.setattr(card_report, "TUNED", [("rope_fp16", {"seqlen": 24})])
    monkeypatch.setattr("dispatcher.bench.child.tell", lambda news: None)

    def report():
        result = invoke("report", tmp_path / "card.json", "--suite", "quick", "--target", TARGET)
        return result, (tmp_path / "card.json").read_text()

    return report


def test_it_has_all_three_parts_and_nothing_of_the_machine(report, file, tmp_path):
    result, text = report()
    document = json.loads(text)
    assert result.exit_code == 0 and document["complete"] and document["dispatcher-report"] == 1
    assert document["gpu"]["arch"] == "sm_80"
    assert {case["status"] for case in document["validation"]["cases"]} == {"passed"}
    assert document["benchmark"]["rows"][0]["ratio"] and document["tuning"]["cases"][0]["winner"]["picks"]
    assert not any(word in text for word in ("gpu-7", "Ada", str(tmp_path), str(Path.cwd()), '"/'))
    assert not file.exists()


@pytest.mark.sweep
def test_a_part_that_fails_says_why_and_the_rest_go_on(report, monkeypatch):
    def fail(*_):
        raise LaunchError("no /home/Ada King/lib.so on gpu-7")

    monkeypatch.setattr(card_report, "run", fail)
    result, text = report()
    assert result.exit_code == 1 and json.loads(text)["tuning"]["passed"]
    assert json.loads(text)["benchmark"] == {"passed": False, "problem": "no <path> on <name>"}


def test_a_stream_gets_one_document(report, invoke, monkeypatch, capfd):
    def fail(*_):
        raise LaunchError("no")

    for part in ("_validate", "_bench", "_tune"):
        monkeypatch.setattr(card_report, part, fail)
    assert not invoke("report", "/dev/stdout", "--target", TARGET).stdout
    assert json.loads(capfd.readouterr().out)["complete"]


def test_the_calls_that_it_tunes_are_valid_and_exceed_a_launch():
    for case in Suite([{"config": name, "sizes": sizes} for name, sizes in card_report.TUNED]):
        assert case.work().bytes > 2**24


def test_it_needs_a_gpu_and_replaces_no_other_file(invoke, tmp_path):
    assert "is no GPU" in invoke("report", tmp_path / "card.json", "--target", TARGET).output
    (tmp_path / "mine.json").write_text("{}")
    assert "would be lost" in invoke("report", tmp_path / "mine.json").output
