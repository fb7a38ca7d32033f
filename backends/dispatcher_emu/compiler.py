"""Compiles kernels, and the runtime that they call, for the CPU."""

from __future__ import annotations

import hashlib
import platform
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from dispatcher.plugin import Compiler, Source
from dispatcher_emu.shared_variables import rewrite
from dispatcher_emu.toolchain import Toolchain, cpu_flags

_NATIVE = Path(__file__).with_name("native")

_COMMON = (
    *("-std=c++17", "-pipe", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    *("-fno-strict-aliasing", "-fno-math-errno", "-fno-stack-protector", "-fno-asynchronous-unwind-tables"),
    "-fno-plt",
    # A shadow stack would refuse the switch between fibers.
    *(("-fcf-protection=none",) if platform.machine() == "x86_64" else ()),
)
_KERNEL = ("-DKD_EMULATED=1", "-nostdinc", "-ffp-contract=off", "-fwrapv", "-fstack-clash-protection")


class HostCompiler(Compiler):
    binary_suffix = ".so"

    def __init__(
        self,
        toolchain: Toolchain,
        flags: tuple[str, ...],
        headers: Mapping[str, str],
        link_flags: tuple[str, ...] = (),
    ) -> None:
        self.name, self._toolchain = toolchain.name, toolchain
        self._flags = (*_COMMON, *cpu_flags(), *flags)
        self._headers, self._link_flags = headers, link_flags
        digest = hashlib.sha256(repr(sorted(headers.items())).encode()).hexdigest()
        system = (sys.platform, platform.machine(), *platform.libc_ver())
        self.identity = " ".join(
            (toolchain.name, *toolchain.command[1:], *system, *self._flags, *link_flags, digest)
        )

    def compile(self, source: Source) -> bytes:
        headers = {name: rewrite(text) for name, text in source.headers.items()} | dict(self._headers)
        return self._toolchain.build(replace(source, headers=headers), self._flags, self._link_flags)


@cache
def kernel_compiler(toolchain: Toolchain) -> HostCompiler:
    return HostCompiler(toolchain, (*_KERNEL, "-O1", "-g0"), _read("emu/*.h"))


@cache
def instrumenting_compiler(toolchain: Toolchain) -> HostCompiler:
    """Puts a call to native/hooks.cpp before every access. Unoptimised, so that accesses, their widths and
    their lines are those of the source."""
    hooks = [f"__asan_{kind}{size}_noabort" for kind in ("load", "store") for size in (1, 2, 4, 8, 16, "N")]
    hooks += ["__asan_handle_no_return", "__ubsan_handle_type_mismatch_v1", "__ubsan_handle_out_of_bounds"]
    hooks += ["__asan_before_dynamic_init", "__asan_after_dynamic_init", "__ubsan_handle_missing_return"]
    settings = ["asan-instrumentation-with-call-threshold=0", "asan-stack=0", "asan-globals=0"]
    if toolchain.is_clang:
        hooks += ["memcpy", "memmove", "memset"]
        checks = "kernel-address,alignment,array-bounds"
        # Hidden from the driver, which knows these checks only with its own handlers.
        inner = [f"-fsanitize={checks},return", f"-fsanitize-recover={checks}", "-fstrict-flex-arrays=3"]
        flags = ["-fno-sanitize=undefined", "-gline-tables-only"]
        flags += [word for flag in inner for word in ("-Xclang", flag)]
        flags += [word for flag in (*settings, "asan-opt-same-temp=0") for word in ("-mllvm", f"-{flag}")]
    else:
        flags = ["-fsanitize=kernel-address,alignment,bounds-strict,return", "-g1"]
        flags += [f"--param={setting}" for setting in settings]
    flags += ["-O0", "-fno-omit-frame-pointer"]
    if toolchain.is_clang or " 11." not in toolchain.name:
        flags += ["-ftrivial-auto-var-init=pattern"]  # Or a sum with no first value would often start at 0.
    wraps = tuple(f"-Wl,--wrap={hook}" for hook in hooks)
    return HostCompiler(toolchain, (*_KERNEL, *flags), _read("emu/*.h"), wraps)


def runtime_compiler(toolchain: Toolchain) -> HostCompiler:
    return HostCompiler(toolchain, ("-O2", "-g0", "-ffp-contract=fast"), {})


def runtime_source() -> Source:
    parts = _read("*.cpp")
    return Source("runtime", "".join(f'#include "{name}"\n' for name in parts), parts | _read("**/*.h"))


def _read(pattern: str) -> dict[str, str]:
    paths = sorted(_NATIVE.glob(pattern))
    return {path.relative_to(_NATIVE).as_posix(): path.read_text(encoding="utf-8") for path in paths}
