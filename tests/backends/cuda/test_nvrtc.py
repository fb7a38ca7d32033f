"""The compiler, which needs no GPU."""

import pytest
from dispatcher_cuda.backend import CudaBackend

from dispatcher import CompileError, UnsupportedError
from dispatcher.plugin import Source, architecture_of_device, get_architecture

SOURCE = Source(
    "mark",
    '#include "deep/value.h"\nextern "C" __global__ void mark(int* out) { *out = kValue; }',
    {"deep/value.h": "constexpr int kValue = 7;"},
)


def nvrtc(name):
    return CudaBackend().compiler(architecture_of_device(name))


@pytest.mark.parametrize(("arch", "target"), [("sm_80", "sm_80"), ("sm_90", "sm_90a")])
def test_a_cubin_and_its_report(arch, target):
    binary, resources = nvrtc(arch).inspect(SOURCE)
    assert binary.startswith(b"\x7fELF") and b"mark" in binary
    assert 0 < resources.registers < 32 and (resources.spill_bytes, resources.scratch_bytes) == (0, 0)
    assert f".target {target}\n" in resources.assembly and target in nvrtc(arch).identity


def test_an_error_names_the_file_and_line():
    with pytest.raises(CompileError, match=r"(?s)refused mark.*deep/value\.h\(2\): error"):
        nvrtc("sm_80").compile(Source("mark", SOURCE.main, {"deep/value.h": "\nint kValue = unknown;"}))


def test_other_architectures():
    assert CudaBackend().compiler(get_architecture("gfx942")) is None
    with pytest.raises(UnsupportedError, match=r"cannot compile for sm_990\. pip install"):
        nvrtc("sm_990")
