import re
import sys
from dataclasses import replace

import pytest
from dispatcher_hip import compilers
from dispatcher_hip.backend import HipBackend
from dispatcher_hip.code_object import kernel_metadata, metadata
from dispatcher_hip.comgr import comgr
from dispatcher_hip.compilers import Clang, Hiprtc, compiler_for
from dispatcher_hip.libraries import UnavailableError

from dispatcher import CompileError, InputError, UnsupportedError
from dispatcher.hardware.occupancy import occupancy
from dispatcher.plugin import ARCHITECTURES, Kernel, copy_kernel, get_architecture
from tests.backends.hip.toolchains import both_compilers

GFX942 = get_architecture("gfx942")
AMD = [name for name, arch in ARCHITECTURES.items() if arch.vendor == "amd"]


def kernel_of(body, threads=64, **options):
    text = f"KD_KERNEL(probe) {{\n{body}\n}}\n"
    return Kernel(
        "probe.cpp", "probe", threads, {"x": "float*", "n": "i32"}, headers={"probe.cpp": text}, **options
    )


def holding(count):
    """A body that keeps this many values alive at once."""
    each = f"KD_UNROLL for (int i = 0; i < {count}; ++i)"
    at = "static_cast<volatile float*>(p.x)[kd::thread_id()]"
    return f"float v[{count}];\n{each} v[i] = {at};\n{each} {at} = v[i];"


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", AMD)
def test_every_listed_architecture_builds(name):
    arch, kernel = get_architecture(name), copy_kernel(2, fill=True)
    binary = HipBackend().compiler(arch).compile(kernel.source(arch))
    note = kernel_metadata(binary, kernel.entry)
    assert metadata(binary)["amdhsa.target"] == f"amdgcn-amd-amdhsa--{name}"
    assert (note[".wavefront_size"], note[".args"][0][".size"]) == (arch.wave_size, kernel.layout.size)


def test_other_bytes_are_no_code_object():
    with pytest.raises(
        CompileError, match="expected a code object in ELF, got one that starts with b'__CLANG"
    ):
        metadata(b"__CLANG_OFFLOAD_BUNDLE__" + bytes(64))


def test_nvidia_is_another_backends_business():
    assert HipBackend().compiler(get_architecture("sm_90")) is None


@pytest.mark.hiprtc
def test_hiprtc_never_sees_an_architecture_that_it_does_not_know(monkeypatch):
    monkeypatch.delenv("DISPATCHER_HIP_COMPILER", raising=False)
    assert isinstance(compiler_for(GFX942), Hiprtc)
    monkeypatch.setattr(comgr(), "architectures", comgr().architectures - {"gfx950"})
    assert isinstance(compiler_for(get_architecture("gfx950")), Clang)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(UnsupportedError, match=r"does not know gfx950.*kernel-dispatcher\[emu\]"):
        compiler_for(get_architecture("gfx950"))


def test_a_made_up_architecture_is_an_error():
    with pytest.raises(ValueError, match="unknown architecture 'gfx9999'"):
        compiler_for(replace(GFX942, name="gfx9999"))


def test_without_rocm_clang_builds(monkeypatch):
    def missing():
        raise UnavailableError("no ROCm", "install it")

    monkeypatch.setattr(compilers, "comgr", missing)
    monkeypatch.delenv("DISPATCHER_HIP_COMPILER", raising=False)
    assert isinstance(compiler_for(GFX942), Clang)
    monkeypatch.setenv("DISPATCHER_HIP_COMPILER", "hiprtc")
    with pytest.raises(UnsupportedError, match="no ROCm"):
        compiler_for(GFX942)


@both_compilers
def test_a_compiler_can_be_chosen(kind, monkeypatch):
    monkeypatch.setenv("DISPATCHER_HIP_COMPILER", kind.__name__.lower())
    assert isinstance(compiler_for(GFX942), kind)
    monkeypatch.setenv("DISPATCHER_HIP_COMPILER", "hipcc")
    with pytest.raises(InputError, match="is 'hipcc'; expected hiprtc or clang"):
        compiler_for(GFX942)


@both_compilers
def test_a_compile_error_names_the_line(kind):
    with pytest.raises(
        CompileError, match=r"(?s)probe for gfx942: \w+ failed.*probe.cpp:2:\d+: error.*nothing"
    ):
        kind(GFX942).compile(kernel_of("nothing();").source(GFX942))


@both_compilers
def test_a_missing_entry_is_a_compile_error(kind):
    with pytest.raises(CompileError, match="no kernel 'other'; it has: probe"):
        kind(GFX942).compile(replace(kernel_of(""), entry="other").source(GFX942))


@both_compilers
def test_the_report_shows_spills_scratch_and_shared_memory(kind):
    def report(body, **options):
        return kind(GFX942).inspect(kernel_of(body, **options).source(GFX942))[1]

    roomy, cramped = report(holding(100)), report(holding(100), threads=1024, min_blocks=2)
    assert roomy.registers >= 100 and (roomy.spill_bytes, roomy.scratch_bytes) == (0, 0)
    assert cramped.registers <= 64 and 4 * 36 <= cramped.spill_bytes <= cramped.scratch_bytes
    shared = report("__attribute__((shared)) float s[100]; s[kd::thread_id()] = 1; p.x[0] = s[p.n]; 1 == 2;")
    assert shared.static_shared_bytes == 400 and "ds_write_b32" in shared.assembly
    assert len(shared.warnings) == 1 and "unused" in shared.warnings[0]


@both_compilers
def test_the_identity_follows_the_architecture(kind):
    assert kind(GFX942).identity != kind(get_architecture("gfx90a")).identity


@pytest.mark.parametrize("name", ["gfx942", "gfx1100", "gfx1102", "gfx1201"])
@pytest.mark.parametrize("values", [60, 98, 170])
def test_occupancy_agrees_with_the_compilers_own(name, values):
    arch = get_architecture(name)
    kernel = kernel_of(holding(values), threads=4 * arch.wave_size)
    _, resources = Clang(arch).inspect(kernel.source(arch))
    stated = int(re.search(r"; Occupancy: (\d+)", resources.assembly)[1])
    assert (
        occupancy(
            arch, kernel.threads, resources.registers, kernel.shared_bytes + resources.static_shared_bytes
        ).waves_per_simd
        == stated
    )


@both_compilers
def test_an_empty_header(kind):
    kernel = kernel_of('#include "empty.h"')
    kernel = replace(kernel, headers={**kernel.headers, "empty.h": ""})
    assert kernel_metadata(kind(GFX942).compile(kernel.source(GFX942)), "probe")
