"""Machine code to text, by the LLVM in AMD's `rocm-llvm-python` package. That needs no ROCm."""

from __future__ import annotations

import ctypes
import importlib.metadata
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path

from dispatcher.errors import UnsupportedError, how_to_install

FIX = how_to_install("isa")

_PACKAGE, _LIBRARY = "rocm-llvm-python", "rocm/llvm/librocmllvm.so"


def library_path() -> Path:
    try:
        return Path(str(importlib.metadata.distribution(_PACKAGE).locate_file(_LIBRARY)))
    except importlib.metadata.PackageNotFoundError:
        raise UnsupportedError(f"LLVM's disassembler, in {_PACKAGE}, is not installed: {FIX}") from None


def disassemble(code: bytes, arch: str) -> Iterator[tuple[int, str]]:
    """The offset and the text of each instruction."""
    llvm = _llvm()
    # Without this feature, the upper half of v1 would read as v129.
    features = b"" if arch.startswith(("gfx9", "gfx10")) else b"+real-true16"
    context = llvm.LLVMCreateDisasmCPUFeatures(
        b"amdgcn-amd-amdhsa", arch.encode(), features, None, 0, None, None
    )
    offset, line = 0, ctypes.create_string_buffer(512)
    try:
        while offset < len(code):
            window = code[offset : offset + 32]
            size = llvm.LLVMDisasmInstruction(context, window, len(window), offset, line, len(line))
            yield offset, line.value.decode().strip() if size else f".long 0x{window[3::-1].hex()}"
            offset += size or 4
    finally:
        llvm.LLVMDisasmDispose(context)


@cache
def _llvm() -> ctypes.CDLL:
    try:
        llvm = ctypes.PyDLL(str(library_path()))  # Keeps the GIL, so no two threads register the target.
    except OSError as error:
        raise UnsupportedError(f"LLVM's disassembler cannot be loaded: {error}") from error
    for part in ("TargetInfo", "TargetMC", "Disassembler"):
        llvm[f"LLVMInitializeAMDGPU{part}"]()
    llvm.LLVMCreateDisasmCPUFeatures.argtypes = (*[c_char_p] * 3, c_void_p, c_int, c_void_p, c_void_p)
    llvm.LLVMCreateDisasmCPUFeatures.restype = c_void_p
    llvm.LLVMDisasmInstruction.argtypes = (c_void_p, c_char_p, c_uint64, c_uint64, c_char_p, c_size_t)
    llvm.LLVMDisasmInstruction.restype = c_size_t
    llvm.LLVMDisasmDispose.argtypes = (c_void_p,)
    return llvm
