"""Runs the tests in standin/, with the oldest supported hip-python and ROCm, and with the newest."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
from dispatcher_emu.toolchain import find_toolchain
from dispatcher_hip.libraries import hiprtc_library

from dispatcher.plugin import Source
from tests.backends.hip.toolchains import (
    OLDEST_HIP_PYTHON,
    ROCM7,
    python_with_rocm7,
    run_pytest,
    skip_without,
)

STANDIN = Path(__file__).with_name("standin")


@pytest.fixture(scope="module")
def standin_library():
    source = Source("standin", (STANDIN / "exports.cpp").read_text(), {})
    return find_toolchain().build(source, ("-std=c++17", "-shared", "-fPIC", "-nostdlib", "-fno-exceptions"))


@pytest.mark.parametrize(
    ("version", "file"),
    [
        pytest.param("oldest", "cases.py", marks=pytest.mark.hiprtc),
        ("newest", "cases.py"),
        ("newest", "conformance.py"),
    ],
)
def test_the_backend_over_a_stand_in_runtime(version, file, standin_library, tmp_path, monkeypatch):
    torch = importlib.util.find_spec("torch")
    if importlib.util.find_spec("rocm_sdk") or (
        torch and any(Path(torch.origin).parent.glob("lib/libamdhip64.so*"))
    ):
        pytest.skip("PyTorch's own HIP runtime would be chosen over the stand-in")
    for name in ("DISPATCHER_TARGET", "DISPATCHER_HIP_COMPILER", "HIP_SKIP_ABORT_ON_GPU_ERROR"):
        monkeypatch.delenv(name, raising=False)
    if version == "oldest":
        if not OLDEST_HIP_PYTHON.is_dir():
            skip_without("old hip-python", f"{OLDEST_HIP_PYTHON} is missing")
        monkeypatch.setenv("PYTHONPATH", str(OLDEST_HIP_PYTHON), prepend=os.pathsep)
        python, hiprtc = sys.executable, hiprtc_library().path
    else:
        python, hiprtc = python_with_rocm7(), ROCM7 / "lib" / "libhiprtc.so.7"
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libamdhip64.so").write_bytes(standin_library)
    (tmp_path / "lib" / "libhiprtc.so").symlink_to(hiprtc)
    options = (f"--confcutdir={STANDIN}", f"--basetemp={tmp_path / 'inner'}")
    run_pytest(*options, STANDIN / file, python=python, ROCM_PATH=str(tmp_path), STANDIN_VERSIONS=version)
