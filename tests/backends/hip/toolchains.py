"""Where scripts/install_toolchains.sh puts things."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from dispatcher_hip.compilers import Clang, Hiprtc

from tests.support import lacking

ROOT = Path(__file__).resolve().parents[3]
ROCM7 = ROOT / ".toolchains" / "rocm7"
FIVE = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")


def skip_without(what, cause):
    pytest.skip(f"no {what} ({cause}); scripts/install_toolchains.sh installs it")


both_compilers = pytest.mark.parametrize("kind", [pytest.param(Hiprtc, marks=pytest.mark.hiprtc), Clang])


def edited(kernel, arch, file, old, new):
    text = kernel.source(arch).headers[file]
    assert old in text
    return replace(kernel, headers={**kernel.headers, file: text.replace(old, new)})


def python_with_rocm7():
    if not (ROCM7 / ".installed").exists():
        lacking("rocm7", "no hiprtc 7.2; scripts/install_toolchains.sh installs it")
    return ROCM7 / "python" / "bin" / "python"


def run_pytest(*arguments, python=sys.executable, **environment):
    """In a process of its own, because a process has one ROCm. Every test must run and pass."""
    command = (python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments)
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout and "skipped" not in done.stdout, done.stdout


def pytest_with_rocm7(*arguments):
    run_pytest(*arguments, python=python_with_rocm7(), ROCM_PATH=str(ROCM7), DISPATCHER_HIP_COMPILER="hiprtc")
