"""The emulator's C++ compiler, for other plugins that do a GPU's work on the CPU."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from dispatcher.plugin import Source, compile_cached
from dispatcher_emu.compiler import HostCompiler
from dispatcher_emu.runtime import load_library
from dispatcher_emu.toolchain import find_toolchain


def host_compiler_name() -> str:
    """For people. `UnsupportedError`, with the fix, where there is no compiler."""
    return find_toolchain().name


def host_library(source: Source, flags: Sequence[str]) -> ctypes.CDLL:
    """Compiles C++17 through the cache, and loads it. It may use the C library, but not the C++ one."""
    return load_library(compile_cached(HostCompiler(find_toolchain(), tuple(flags), {}), source))
