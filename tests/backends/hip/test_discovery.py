"""Which ROCm is used, and what is said when there is none."""

import os
import subprocess
import sys

import pytest
from dispatcher_cuda.backend import CudaBackend
from dispatcher_emu.toolchain import find_toolchain
from dispatcher_hip import backend
from dispatcher_hip.libraries import UnavailableError

from dispatcher.plugin import Source
from tests.backends.hip.toolchains import OLDEST_HIP_PYTHON, skip_without


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and not done.stderr, done.stderr
    return done.stdout


def test_an_nvidia_card_comes_before_a_processors_own_amd_graphics():
    assert CudaBackend.priority > backend.HipBackend.priority > 0


def test_importing_the_plugin_touches_nothing():
    code = "import sys, dispatcher_hip; dispatcher_hip.dispatcher_backends(); print('hip' in sys.modules)"
    assert run_python(code) == "False\n"


@pytest.mark.parametrize(
    ("prelude", "problem", "fix"),
    [
        ("sys.modules['hip'] = None", "hip-python cannot be imported", "kernel-dispatcher[hip]"),
        ("sys.modules['torch'] = None", "libamdhip64.so cannot be loaded", "ROCM_PATH"),
    ],
)
def test_devices_names_what_is_missing_and_the_fix(prelude, problem, fix, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libamdhip64.so").touch()
    code = f"import sys; {prelude}; from dispatcher.cli.app import app; app(['devices'])"
    printed = " ".join(run_python(code, ROCM_PATH=str(tmp_path)).split())
    assert problem in printed and fix in printed


@pytest.mark.parametrize("version", ["oldest", "newest"])
@pytest.mark.parametrize("winner", ["loaded", "torch", "rocm"])
def test_one_runtime_serves_the_process(version, winner, tmp_path):
    if version == "oldest" and not OLDEST_HIP_PYTHON.is_dir():
        skip_without("old hip-python", f"{OLDEST_HIP_PYTHON} is missing")
    places = ["loaded", "torch", "rocm"]
    for number, place in enumerate(places):
        (tmp_path / place / "lib").mkdir(parents=True)
        if number >= places.index(winner):
            text = f'extern "C" int hipRuntimeGetVersion(int* version) {{ return *version = {number}, 0; }}'
            library = find_toolchain().build(Source("runtime", text, {}), ("-shared", "-fPIC", "-nostdlib"))
            (tmp_path / place / "lib" / "libamdhip64.so.6").write_bytes(library)
    (tmp_path / "torch" / "__init__.py").write_text("raise AssertionError('torch was imported')")
    code = (
        f"import ctypes; ctypes.CDLL('{tmp_path}/loaded/lib/libamdhip64.so.6')\n" * (winner == "loaded")
        + "from dispatcher_hip.libraries import loaded, runtime_library\n"
        + "print(runtime_library().api.hipRuntimeGetVersion()[1], len(loaded('amdhip64')))"
    )
    path = os.pathsep.join(map(str, [tmp_path, OLDEST_HIP_PYTHON] if version == "oldest" else [tmp_path]))
    assert (
        run_python(code, ROCM_PATH=str(tmp_path / "rocm"), PYTHONPATH=path) == f"{places.index(winner)} 1\n"
    )


@pytest.mark.parametrize(
    ("gpu_id", "hidden", "present"), [(0, False, False), (7, False, True), (7, True, False)]
)
def test_a_gpu_without_rocm_is_no_reason_to_use_the_cpu(gpu_id, hidden, present, tmp_path, monkeypatch):
    def missing():
        raise UnavailableError("no ROCm", "install it")

    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "gpu_id").write_text(f"{gpu_id}\n")
    for name, value in {"_DRIVER": tmp_path, "_TOPOLOGY": tmp_path, "runtime_library": missing}.items():
        monkeypatch.setattr(backend, name, value)
    for name in backend._VISIBILITY:
        monkeypatch.setenv(name, "" if hidden else "0")
    status = backend.HipBackend().status()
    assert (status.problem, status.fix, status.hardware_present) == ("no ROCm", "install it", present)
