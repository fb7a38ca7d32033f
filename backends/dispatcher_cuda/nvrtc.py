"""NVRTC, called directly: CuPy would add flags of its own, and cannot ask for sm_90a."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

from dispatcher.errors import CompileError, UnsupportedError, how_to_install
from dispatcher.plugin import Architecture, Compiler, Resources, Source

INSTALL_HINT = f"{how_to_install('cuda13')} (or [cuda12] for a CUDA 12 driver)."


@cache
def _library() -> tuple[Any, str]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # A missing shared library comes as one of several types.
        raise UnsupportedError(f"NVRTC cannot be loaded ({error}). {INSTALL_HINT}") from error
    return nvrtc, f"{major}.{minor}"


@cache
def _build() -> str:
    """NVRTC does not tell its patch level; its wheel does."""
    for name in ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"):
        with suppress(metadata.PackageNotFoundError):
            if (version := metadata.version(name)).startswith(f"{_library()[1]}."):
                return version
    return _library()[1]


class Nvrtc(Compiler):
    binary_suffix = ".cubin"

    def __init__(self, arch: Architecture) -> None:
        self.name, self._nvrtc = self.installed_name(), _library()[0]
        if arch.generation not in self._nvrtc.nvrtcGetSupportedArchs()[1]:
            raise UnsupportedError(f"{self.name} cannot compile for {arch.name}. {INSTALL_HINT}")
        target = arch.name + ("a" if "wgmma" in arch.features else "")
        self._options = [f"--gpu-architecture={target}", "--std=c++17", "--device-as-default-execution-space"]
        self.identity = " ".join(["NVRTC", _build(), *self._options])

    @staticmethod
    def installed_name() -> str:
        return f"NVRTC {_library()[1]}"

    def compile(self, source: Source) -> bytes:
        return self._run(source, [])[0]

    def inspect(self, source: Source) -> tuple[bytes, Resources]:
        binary, ptx, log = self._run(source, ["--ptxas-options=-v"])

        def number(pattern: str) -> int:
            return max(map(int, re.findall(pattern, log)), default=0)

        registers = number(r"Used (\d+) registers")
        if not registers:
            raise CompileError(f"{self.name} gave no report for {source.entry}:\n{log}")
        warnings = tuple(
            line for line in log.splitlines() if re.search(r"warning|Performance Loss|C75\d\d", line)
        )
        spills, stack = number(r"(\d+) bytes spill stores"), number(r"(\d+) bytes stack frame")
        return binary, Resources(registers, spills, stack, number(r"(\d+) bytes smem"), ptx, ".ptx", warnings)

    def _run(self, source: Source, extra: list[str]) -> tuple[bytes, str, str]:
        nvrtc = self._nvrtc
        names = [name.encode() for name in source.headers]
        texts = [text.encode() for text in source.headers.values()]
        main = f"{source.entry}.main.cpp".encode()
        program = self._checked(
            nvrtc.nvrtcCreateProgram(source.main.encode(), main, len(names), texts, names)
        )

        def read(what: str) -> bytes:
            buffer = bytearray(self._checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
            self._checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
            return bytes(buffer)

        try:
            # With a driver, NVRTC 12.9 and later has a cache of its own, whose hits come with no report.
            uncached = ["--no-cache"] if tuple(map(int, _library()[1].split("."))) >= (12, 9) else []
            options = [option.encode() for option in (*self._options, *uncached, *extra)]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                raise CompileError(f"{self.name} refused {source.entry} ({status.name}):\n{log}")
            return read("CUBIN"), read("PTX").rstrip(b"\0").decode() if extra else "", log
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def _checked(self, answer: tuple[Any, ...]) -> Any:
        if answer[0] != self._nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"{self.name} failed: {answer[0].name}")
        return answer[-1]
