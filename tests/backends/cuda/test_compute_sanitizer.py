"""NVIDIA's compute-sanitizer on every op."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dispatcher.core.plugins.targets import get_device
from tests.backends.cuda.sanitized_calls import GROUPS

pytestmark = pytest.mark.gpu


def sanitized(target, tool, group, *fault):
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if not target.startswith("cuda") or not program:
        pytest.skip("needs compute-sanitizer and an NVIDIA GPU")
    if "wgmma" in group and "wgmma" not in get_device(target).arch.features:
        pytest.skip("needs a Hopper GPU")
    command = [program, "--tool", tool, "--error-exitcode", "9", "--print-limit", "6"]
    # cuda-bindings asks the driver for functions that it may not have. A failing call of ours raises anyway.
    command += ["--show-backtrace", "device", *(["--report-api-errors", "no"] if tool == "memcheck" else [])]
    command += [sys.executable, "-m", "tests.backends.cuda.sanitized_calls", group, *fault]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_no_report(gpu_target, tool, group):
    status, log = sanitized(gpu_target, tool, group)
    assert status == 0, log
    assert "all calls passed" in log


@pytest.mark.parametrize(
    ("tool", "file", "old", "new", "report"),
    [
        (
            "memcheck",
            "tile/copy.h",
            "row < source.rows ?",
            "true ?",
            "Invalid __global__ read",
        ),
        ("racecheck", "tile/alternating.h", ", sync_block();", ";", "Race reported"),
    ],
    ids=["memcheck", "racecheck"],
)
def test_a_planted_fault_is_reported(gpu_target, tool, file, old, new, report):
    status, log = sanitized(gpu_target, tool, "mma", "fmha/mma", file, old, new)
    assert status != 0
    assert report in log
