"""Runs the tests in standin/, in a process for each hip-python, because a process has one HIP runtime."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from dispatcher_emu.toolchain import find_toolchain
from dispatcher_hip.libraries import hiprtc_library

from dispatcher.plugin import Source
from tests.backends.hip.toolchains import OLDEST_HIP_PYTHON, ROOT, skip_without

STANDIN = Path(__file__).with_name("standin")


@pytest.fixture(scope="module")
def standin_library():
    source = Source("standin", (STANDIN / "exports.cpp").read_text(), {})
    return find_toolchain().build(source, ("-std=c++17", "-shared", "-fPIC", "-nostdlib", "-fno-exceptions"))


@pytest.mark.hiprtc
@pytest.mark.parametrize(
    ("version", "file"), [("oldest", "cases.py"), ("newest", "cases.py"), ("newest", "conformance.py")]
)
def test_the_backend_over_a_stand_in_runtime(version, file, standin_library, tmp_path):
    environment = os.environ | {"ROCM_PATH": str(tmp_path), "STANDIN_HIP_PYTHON": version}
    environment.pop("DISPATCHER_TARGET", None)
    if version == "oldest":
        if not OLDEST_HIP_PYTHON.is_dir():
            skip_without("old hip-python", f"{OLDEST_HIP_PYTHON} is missing")
        environment["PYTHONPATH"] = f"{OLDEST_HIP_PYTHON}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    torch = importlib.util.find_spec("torch")
    if torch and list(Path(torch.origin).parent.glob("lib/libamdhip64.so*")):
        pytest.skip("PyTorch's own HIP runtime would be chosen over the stand-in")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libamdhip64.so").write_bytes(standin_library)
    (tmp_path / "lib" / "libhiprtc.so").symlink_to(hiprtc_library().path)
    options = ("-q", "-p", "no:cacheprovider", f"--confcutdir={STANDIN}", f"--basetemp={tmp_path / 'inner'}")
    command = (sys.executable, "-m", "pytest", *options, STANDIN / file)
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout and "skipped" not in done.stdout
