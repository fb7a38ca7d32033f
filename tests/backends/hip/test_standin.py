"""Runs the tests in standin/, with ROCm 7's hiprtc."""

import importlib.util
from pathlib import Path

import pytest
from dispatcher_emu.toolchain import find_toolchain

from dispatcher.plugin import Source
from tests.backends.hip.toolchains import (
    ROCM7,
    python_with_rocm7,
    run_pytest,
)

STANDIN = Path(__file__).with_name("standin")


@pytest.fixture(scope="module")
def standin_library():
    source = Source("standin", (STANDIN / "exports.cpp").read_text(), {})
    return find_toolchain().build(source, ("-std=c++17", "-shared", "-fPIC", "-nostdlib", "-fno-exceptions"))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("file", ["cases.py", "conformance.py"])
def test_the_backend_over_a_stand_in_runtime(file, standin_library, tmp_path, monkeypatch):
    torch = importlib.util.find_spec("torch")
    if importlib.util.find_spec("rocm_sdk") or (
        torch and any(Path(torch.origin).parent.glob("lib/libamdhip64.so*"))
    ):
        pytest.skip("PyTorch's own HIP runtime would be chosen over the stand-in")
    for name in ("DISPATCHER_TARGET", "DISPATCHER_HIP_COMPILER", "HIP_SKIP_ABORT_ON_GPU_ERROR"):
        monkeypatch.delenv(name, raising=False)
    python, hiprtc = python_with_rocm7(), ROCM7 / "lib" / "libhiprtc.so.7"
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libamdhip64.so").write_bytes(standin_library)
    (tmp_path / "lib" / "libhiprtc.so").symlink_to(hiprtc)
    options = (f"--confcutdir={STANDIN}", f"--basetemp={tmp_path / 'inner'}")
    options += ("-k", "not an_option or rope-inplace or rope-cos or reduce-eps")  # Each costs a kernel.
    run_pytest(*options, STANDIN / file, python=python, ROCM_PATH=str(tmp_path))
