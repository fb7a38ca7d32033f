"""No output of any command costs the user a file."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from dispatcher import InputError, validate
from dispatcher.validation import compare

SAVED = Path(__file__).parents[1] / "validation" / "data" / "h100-v1.validation"
CONFIG = b'op = "rope"\n'
RUN = "run rope_fp16 -t emu:gfx942 --size seqlen=2"
FILES = {
    **dict.fromkeys(["mine.toml", "mine.html", "mine.svg", "mine.png", "mine.npz", "mine"], CONFIG),
    **dict.fromkeys(["a.validation", "b.validation", "c.validation"], SAVED.read_bytes()),
    "mine.json": b'{"op": "rope"}',
    "pom.xml": b'<?xml version="1.0"?>\n<project><testsuite/></project>',
    "page.html": b"<!DOCTYPE html>\n<html></html>",
    "model.safetensors": save({"weight": np.ones(3), "q_out": np.ones(3)}),
    "empty": b"",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        Path(name).write_bytes(content)
    Path("link.html").symlink_to("mine.toml")
    Path("dangling").symlink_to("new")
    Path("loop").symlink_to("loop")
    Path("hard").hardlink_to("empty")
    Path("to-input").symlink_to("a.validation")
    Path("new.png").symlink_to("new")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("validate --html mine.toml", "mine.toml: it is not an HTML page"),
        ("validate --junit mine.toml", "not a JUnit report"),
        ("validate --save mine.toml", "not a saved validation"),
        ("validate --html mine.html", "not an HTML page"),
        ("validate --html link.html", "not an HTML page"),
        ("validate --html loop", "form a loop"),
        ("validate --junit pom.xml", "not a JUnit report"),
        ("validate --save page.html", "not a saved validation"),
        ("validate mine.toml --html link.html", "the input mine.toml"),
        ("validate --html new --junit dangling", "the output new"),
        ("validate --html empty --save hard", "the output hard"),
        ("compare --html a.validation b.validation c.validation", "not an HTML page"),
        ("compare --html a.validation b.validation", "not an HTML page"),
        ("compare a.validation b.validation --junit to-input", "the input a.validation"),
        (f"{RUN} --output model.safetensors", "not an earlier output"),
        (f"{RUN} --output mine.npz", "not an earlier output"),
        ("layout gfx942 --svg mine", "not an SVG"),
        ("layout gfx942 --svg mine.svg", "not an SVG"),
        ("bench --save mine.json", "not the JSON of bench"),
        ("bench --plot mine.png", "not a PNG"),
        ("bench --save new --plot new.png", "the output new"),
        ("tune rope --save mine.toml", "not the JSON of bench or tune"),
    ],
)
def test_a_slip_is_refused_before_the_work(cli, folder, command, cause):
    before = contents(folder)
    result = cli(*command.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert contents(folder) == before


def test_a_script_gets_the_same_refusal(folder):
    with pytest.raises(InputError, match="would be lost"):
        validate(save="mine.toml")
    with pytest.raises(InputError, match="would be lost"):
        compare("a.validation", "b.validation", junit="c.validation")


def test_a_file_that_appears_during_the_run_is_kept(folder):
    with pytest.raises(InputError, match="would be lost") as caught:
        validate("rope_fp16", "emu", workers=1, html="new", progress=lambda _: shutil.copy("mine", "new"))
    assert caught.value.report.passed and Path("new").read_bytes() == CONFIG


@pytest.mark.parametrize(
    "command",
    [
        "validate rope_fp16 -t emu --workers 1 --save a.validation --html page.html --junit empty",
        "layout gfx942 --svg empty",
        f"{RUN} --output new.npz",
        f"{RUN} --output new.safetensors",
    ],
)
def test_a_command_replaces_its_own_earlier_output(cli, folder, command):
    for _ in range(2):
        result = cli(*command.split())
        assert result.exit_code == 0, result.output


def test_run_replaces_tensors_of_the_same_names_and_another_ops_output(cli, folder):
    Path("o.safetensors").write_bytes(save({"q_out": np.ones(3), "k_out": np.ones(3)}))
    assert cli(*RUN.split(), "--output", "o.safetensors").exit_code == 0
    assert cli("run", "reduce_softmax", "-t", "emu:gfx942", "--output", "o.safetensors").exit_code == 0
    assert list(load_file("o.safetensors")) == ["out"]


def test_compile_keeps_an_edited_source(cli, folder):
    command = ["compile", "mine.toml", "--arch", "sm_80", "--out", "build", "--json"]
    for _ in range(2):
        source = Path(json.loads(cli(*command).stdout)["kernels"][-1]["files"]["source"])
    source.write_text(edited := source.read_text() + "// An experiment.\n")
    result = cli(*command)
    assert (result.exit_code, source.read_text()) == (2, edited)
    assert f"{source}: it is not the source as it was written" in result.stderr


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "script",
    [
        "echo before > log; {} /dev/stdout >> log; echo after >> log",
        "(echo before; {} /dev/stdout; echo after) > log",
        "(echo before >&3; {} /dev/fd/3; echo after >&3) 3> log",
        "echo before > log; ({} log; echo after) >> log",
    ],
)
def test_a_stream_is_written_to_in_its_turn(folder, script):
    command = f'"$0" -m dispatcher compare a.validation "{SAVED}" --junit'
    subprocess.run(["sh", "-c", script.format(command), sys.executable], capture_output=True)
    first, *lines, last = Path("log").read_text().splitlines()
    assert (first, last) == ("before", "after")
    assert len(ElementTree.fromstringlist(lines[: lines.index("</testsuites>") + 1])) >= 3


def test_a_file_on_standard_input_is_no_output(folder):
    with Path("empty").open() as file, pytest.raises(InputError, match="Bad file descriptor"):
        validate(html=f"/dev/fd/{file.fileno()}")
