"""A real `dispatcher validate`, stopped by a signal in the middle of a case."""

import json
import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from dispatcher.validation import compare
from tests.validation.helpers import events, is_running, lab_environment, scale_suite, wait_until


def interrupt(folder, sent, cases_before):
    cases = [scale_suite(f"fine {number}")["case"][0] for number in range(cases_before)]
    suite = json.dumps({"case": cases + scale_suite(sizes={"mood": "hang"})["case"]})
    files = [f"--{name}={folder / 'out' / name}" for name in ("save", "html", "junit")]
    command = [
        sys.executable,
        "-m",
        "dispatcher",
        "validate",
        suite,
        "-t",
        "lab:moody",
        "--workers=1",
        *files,
    ]
    with subprocess.Popen(
        command,
        env=lab_environment(folder),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            (child,) = wait_until(
                lambda: [event[8:] for event, *_ in events(folder / "log") if "hanging" in event]
            )
            # Another case may have been in flight, so wait for its record.
            wait_until(lambda: not cases_before or len(saved_cases(folder)) == cases_before)
            os.killpg(process.pid, sent)  # As a terminal does.
            stderr = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_running, [child] + [pid for _, pid, _ in events(folder / "log")])), 10)
    assert not list((folder / "scratch").iterdir())
    assert "Traceback" not in stderr
    return process.returncode


def saved_cases(folder):
    saved = folder / "out" / "save"
    return compare(saved, saved).cases if saved.exists() else []


@pytest.mark.one_in(2)
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda sent: sent.name)
def test_finished_cases_are_kept_and_nothing_is_left_behind(tmp_path, sent):
    out = tmp_path / "out"
    out.mkdir()
    status = interrupt(tmp_path, sent, cases_before=1)

    report = compare(out / "save", out / "save")
    assert [case.name for case in report.cases] == ["fine 0"]
    assert "interrupted after 1 of 2 cases" in report.gaps[0]
    if sent != signal.SIGKILL:
        assert status == 130
        assert sorted(path.name for path in out.iterdir()) == ["html", "junit", "save"]
        assert (out / "html").read_text().rstrip().endswith("</html>")
        assert "interrupted" in ElementTree.parse(out / "junit").find(".//error").text


def test_earlier_files_stay_until_there_is_something_to_put_in_their_place(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    earlier = {"save": "dispatcher-validation 1", "html": "<html></html>", "junit": "<testsuites/>"}
    for name, text in earlier.items():
        (out / name).write_text(text)
    assert interrupt(tmp_path, signal.SIGINT, cases_before=0) == 130
    assert {path.name: path.read_text() for path in out.iterdir()} == earlier
