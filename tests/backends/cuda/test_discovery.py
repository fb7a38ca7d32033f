"""What is said on machines that lack some piece, with CuPy mocked."""

import importlib
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import dispatcher_cuda
import pytest
from dispatcher_cuda import backend, nvrtc

from dispatcher import InputError, UnsupportedError


class RuntimeFailure(RuntimeError):
    def __init__(self, status):
        super().__init__(f"error {status}")
        self.status = status


@pytest.fixture
def gpu_file(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(backend, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(backend, "_WSL_DRIVER", tmp_path / "libcuda.so.1")
    (tmp_path / "nvidia0").touch()
    return tmp_path / "nvidia0"


@pytest.fixture
def runtime(gpu_file, monkeypatch):
    """Of a machine with a Turing card and then a Hopper."""
    cupy = MagicMock(__version__="14")
    cupy.cuda.runtime.getDeviceCount.return_value = 2
    cupy.cuda.runtime.getDeviceProperties = lambda index: {
        "name": [b"V100", b"H100"][index],
        "major": [7, 9][index],
        "minor": [0, 0][index],
        "multiProcessorCount": 114,
        "totalGlobalMem": 2**36,
    }
    for name, module in {"cupy": cupy, "cupy.cuda": cupy.cuda, "dispatcher_cuda.device": None}.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(dispatcher_cuda, "device", None, raising=False)
    del sys.modules["dispatcher_cuda.device"]
    importlib.import_module("dispatcher_cuda.device")
    return cupy.cuda.runtime


def unusable(problem, fix):
    status = backend.CudaBackend().status()
    assert status.hardware_present and not status.devices
    assert problem in status.problem and fix in f"{status.problem} {status.fix}"
    with pytest.raises(UnsupportedError) as caught:
        backend.CudaBackend().device(None)
    assert problem in str(caught.value) and fix in str(caught.value)


def test_a_gpu_without_cupy_is_unusable_unless_hidden_or_absent(gpu_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    unusable("CuPy cannot be imported", "kernel-dispatcher[cuda13]")
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert not backend.CudaBackend().status().hardware_present
    gpu_file.unlink()
    status = backend.CudaBackend().status()
    assert not status.hardware_present and "no NVIDIA GPU" in status.problem


def test_the_cause_of_a_broken_cupy_is_told(gpu_file, monkeypatch):
    (gpu_file.parent / "cupy.py").write_text("raise ImportError('\\n=====\\n') from OSError('no libcudart')")
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.syspath_prepend(gpu_file.parent)
    unusable("(no libcudart)", "pip install")


@pytest.mark.parametrize(("status", "fix"), [(35, "NVIDIA's driver"), (100, "CUDA_VISIBLE"), (3, "'spawn'")])
def test_a_runtime_that_cannot_start(runtime, status, fix):
    runtime.getDeviceCount.side_effect = RuntimeFailure(status)
    unusable(f"error {status}", fix)


def test_a_gpu_that_cannot_be_opened(runtime):
    runtime.getDeviceProperties = MagicMock(side_effect=RuntimeFailure(46))
    unusable("error 46", "NVIDIA's driver")


def test_a_gpu_without_nvrtc(runtime, monkeypatch):
    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace())
    unusable("NVRTC cannot be loaded", "kernel-dispatcher[cuda13]")


def test_a_gpu_that_is_too_old_is_passed_over(runtime):
    cuda = backend.CudaBackend()
    (device,) = cuda.status().devices
    assert (device.target, device.arch.name, device.arch.units) == ("cuda:1", "sm_90", 114)
    assert cuda.device("1") is device and "cuda:0, V100, is sm_70" in cuda.status().left_out[0]
    with pytest.raises(UnsupportedError, match="V100, is sm_70; sm_75 or later is needed"):
        cuda.device("0")


@pytest.mark.parametrize(("name", "message"), [("2", "has 2 NVIDIA GPUs"), ("-1", "expected an index")])
def test_a_wrong_device_name(runtime, name, message):
    with pytest.raises(InputError, match=message):
        backend.CudaBackend().device(name)
