import gc
import os
import pickle
from pathlib import Path

# Before NumPy and PyTorch load. A pool of BLAS threads in each worker makes the tests many times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Else each planted fault would be compiled again, for the sanitizer.
os.environ.setdefault("DISPATCHER_EMU_SANITIZE", "0")
# What a developer has tuned is no part of the tests.
os.environ["DISPATCHER_TUNING"] = "off"

import ml_dtypes  # noqa: F401  (safetensors needs NumPy to know bfloat16)
import pytest
from hypothesis import HealthCheck, settings
from safetensors.numpy import load_file

from dispatcher import setup_dispatcher
from dispatcher.core.plugins.registry import registry
from dispatcher.support.workers import Worker
from tests.core import lab
from tests.support import LAYER12, gpu_problem
from tests.sweeps import pytest_collection_modifyitems  # noqa: F401

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Before any test runs, since hip-python looks for a library once. A machine's own ROCm comes first.
ROCM = Path(__file__).resolve().parents[1] / ".toolchains" / "rocm"
if ROCM.is_dir() and not Path("/opt/rocm").exists():
    os.environ.setdefault("ROCM_PATH", str(ROCM))

# An owner of an AMD card runs the GPU tests with DISPATCHER_TEST_GPU=hip.
GPU = pytest.param(os.environ.get("DISPATCHER_TEST_GPU", "cuda"), marks=pytest.mark.gpu)
BOTH_VENDORS = ["emu:gfx942", "emu:sm_80"]
OTHER_AMD = ["emu:gfx90a", "emu:gfx950", "emu:gfx1100", "emu:gfx1201"]
# `make test-amd` runs every test of the ops on the other architectures too.
USUAL = [*BOTH_VENDORS, *(OTHER_AMD if os.environ.get("DISPATCHER_TEST_ALL_AMD") else ())]
# `make test-hopper` runs them on the emulated Hopper.
HOPPER = ["emu:sm_90"] if os.environ.get("DISPATCHER_TEST_HOPPER") else []


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and the cases stay to the end. Each search of them for garbage would take half a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := gpu_problem(GPU.values[0])):
        pytest.skip(problem)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.get_closest_marker("hiprtc") and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI must have a real hiprtc: {report.longrepr}"
    return report


@pytest.fixture(params=[*USUAL, *HOPPER, GPU])
def target(request):
    return request.param


@pytest.fixture(params=[*BOTH_VENDORS, *OTHER_AMD, GPU])
def any_target(request):
    return request.param


@pytest.fixture(params=[GPU])
def gpu_target(request):
    return request.param


@pytest.fixture
def axpy(monkeypatch):
    """Sets up dispatchers of the lab's op, which is registered for this test alone."""
    monkeypatch.delenv("DISPATCHER_TARGET", raising=False)
    monkeypatch.setitem(registry().ops, "axpy", lab.Axpy())
    for variant in lab.dispatcher_variants():
        monkeypatch.setitem(registry()._variants, f"variant axpy/{variant.name}", variant)
    return lambda target=None, variant=None, **fields: setup_dispatcher(
        lab.AxpyConfig(**fields), target, variant
    )


@pytest.fixture
def no_workers(monkeypatch):
    """Makes a worker's calls in this process, for tests that do not bear on the workers."""

    def call(worker, timeout, function, *arguments, listen=None):
        return pickle.loads(pickle.dumps(function(*arguments)))

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(Worker, "start", lambda worker: None)


@pytest.fixture(scope="session")
def layer12():
    return load_file(LAYER12)


@pytest.fixture
def gpu_torch(gpu_target):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU support")
    return torch


@pytest.fixture
def cupy(gpu_target):
    if not gpu_target.startswith("cuda"):
        pytest.skip("CuPy serves NVIDIA GPUs")
    return pytest.importorskip("cupy")
