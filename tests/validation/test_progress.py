"""What `dispatcher validate` shows while it runs."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.validation.helpers import lab_environment, scale_suite


def suite(cases):
    return json.dumps(scale_suite(sweep={"seed": list(range(cases))}))


def test_a_log_gets_ten_lines(cli):
    result = cli("validate", suite(20), "-t", "lab:good", "--workers", 1)
    assert result.stderr.splitlines() == [f"{done} of 20 cases" for done in range(2, 21, 2)]


@pytest.mark.sweep
def test_a_terminal_gets_a_bar_that_is_erased_and_stdout_only_the_report(tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "dispatcher", "validate", suite(3), "-t", "lab:slow", "--json"]
    environment = lab_environment(tmp_path) | {"TERM": "xterm", "TTY_COMPATIBLE": "", "TTY_INTERACTIVE": ""}
    drawn = b""
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        with suppress(OSError):  # How Linux says that the other end has closed.
            while piece := os.read(screen, 4096):
                drawn += piece
        report = json.load(process.stdout)
    os.close(screen)
    assert (process.returncode, report["counts"]) == (0, {"passed": 3})
    counts = re.findall(rb"validating.*?(\d)/3", drawn)
    assert counts == sorted(counts) and counts[0] < counts[-1] == b"3" and b"cases" not in drawn
    shows_the_cursor, erases_the_line = b"\x1b[?25h", b"\x1b[2K"
    assert shows_the_cursor in drawn and drawn.endswith(erases_the_line)
