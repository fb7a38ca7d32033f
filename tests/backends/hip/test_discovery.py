"""Which ROCm is used, and what is said when there is none."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from dispatcher_cuda.backend import CudaBackend
from dispatcher_emu.toolchain import find_toolchain
from dispatcher_hip import backend
from dispatcher_hip.libraries import UnavailableError

from dispatcher.plugin import Source

PLACES = ["loaded", "torch", "rocm_sdk", "rocm_path", "loader"]
ROCM_SDK = """
from pathlib import Path

def find_libraries(name):
    if found := sorted(Path(__file__).with_name("lib").glob(f"lib{name}.so*")):
        return found[:1]
    raise FileNotFoundError(name)
"""


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and not done.stderr, done.stderr
    return done.stdout


def test_an_nvidia_card_comes_before_a_processors_own_amd_graphics():
    assert CudaBackend.priority > backend.HipBackend.priority > 0


def test_importing_the_plugin_touches_nothing():
    code = "import sys, dispatcher_hip; dispatcher_hip.dispatcher_backends(); print('rocm' in sys.modules)"
    assert run_python(code) == "False\n"


@pytest.mark.parametrize(
    ("prelude", "problem", "fix"),
    [
        # As without hip-python, or with one from before 10.
        ("sys.modules['rocm.bindings'] = None", "hip-python 10 or later cannot be", "'hip-python>=10'"),
        ("sys.modules['torch'] = None", "libamdhip64.so cannot be loaded", "ROCM_PATH"),
    ],
)
def test_devices_names_what_is_missing_and_the_fix(prelude, problem, fix, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libamdhip64.so").touch()
    code = f"import sys; {prelude}; from dispatcher.cli.app import app; app(['devices'])"
    printed = " ".join(run_python(code, ROCM_PATH=str(tmp_path)).split())
    assert problem in printed and fix in printed


@pytest.fixture(scope="module")
def runtimes():
    """For each place, a library whose version is the place's number."""
    text = 'extern "C" int hipRuntimeGetVersion(int* version) {{ return *version = {}, 0; }}'
    flags = ("-shared", "-fPIC", "-nostdlib")
    return [find_toolchain().build(Source("runtime", text.format(n), {}), flags) for n in range(len(PLACES))]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("winner", PLACES)
def test_one_runtime_serves_the_process(winner, runtimes, tmp_path):
    """Each has only its versioned name, as without a development package."""
    for number, place in enumerate(PLACES):
        (tmp_path / place / "lib").mkdir(parents=True)
        if number >= PLACES.index(winner):
            (tmp_path / place / "lib" / "libamdhip64.so.7").write_bytes(runtimes[number])
    (tmp_path / "torch" / "__init__.py").write_text("raise AssertionError('torch was imported')")
    (tmp_path / "rocm_sdk" / "__init__.py").write_text(ROCM_SDK)
    code = (
        f"import ctypes; ctypes.CDLL('{tmp_path}/loaded/lib/libamdhip64.so.7')\n" * (winner == "loaded")
        + "from dispatcher_hip.libraries import loaded, runtime_library\n"
        + "print(runtime_library().api.hipRuntimeGetVersion()[1], len(loaded('amdhip64')))"
    )
    path = [tmp_path, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = {
        "ROCM_PATH": str(tmp_path / "rocm_path"),
        "LD_LIBRARY_PATH": str(tmp_path / "loader" / "lib"),
        "PYTHONPATH": os.pathsep.join(map(str, path)),
    }
    assert run_python(code, **environment) == f"{PLACES.index(winner)} 1\n"


@pytest.mark.parametrize(
    ("versions", "hidden", "present"),
    [
        ([], False, False),
        ([90010], False, True),
        ([90010], True, False),
        pytest.param([100306], False, False, id="a processor's own graphics"),
        pytest.param([90012], False, False, id="an older processor's"),
        pytest.param([100306, 110000], False, True, id="and a card"),
        pytest.param([130000], False, True, id="an unknown GPU"),
    ],
)
def test_a_gpu_without_rocm_is_no_reason_to_use_the_cpu(versions, hidden, present, tmp_path, monkeypatch):
    def missing():
        raise UnavailableError("no ROCm", "install it")

    for number, version in enumerate([0, *versions]):  # The first node is the CPU.
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / "gpu_id").write_text(f"{number}\n")
        (tmp_path / str(number) / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
    for name, value in {"_DRIVER": tmp_path, "_TOPOLOGY": tmp_path, "runtime_library": missing}.items():
        monkeypatch.setattr(backend, name, value)
    for name in backend._VISIBILITY:
        monkeypatch.setenv(name, "" if hidden else "0")
    status = backend.HipBackend().status()
    assert (status.problem, status.fix, status.hardware_present) == ("no ROCm", "install it", present)


@pytest.mark.parametrize("has_nvidia_gpu", [False, True])
def test_cupy_for_rocm_does_not_make_an_amd_card_cudas(has_nvidia_gpu, monkeypatch):
    runtime = SimpleNamespace(is_hip=True, getDeviceCount=lambda: 1)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)))
    monkeypatch.setattr("dispatcher_cuda.backend._gpu_present", lambda: has_nvidia_gpu)
    status = CudaBackend().status()
    assert not status.devices and status.hardware_present == has_nvidia_gpu
    assert ("built for ROCm" if has_nvidia_gpu else "no NVIDIA GPU") in status.problem
