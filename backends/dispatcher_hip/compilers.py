"""Source to an AMD code object, with no device: by hiprtc, or by the clang in the `ziglang` package."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from dispatcher.errors import CompileError, InputError, how_to_install
from dispatcher.plugin import Architecture, Compiler, Resources, Source, get_architecture
from dispatcher_hip.code_object import kernel_metadata, resources
from dispatcher_hip.comgr import comgr
from dispatcher_hip.libraries import UnavailableError, hiprtc_library


def _flags(arch: Architecture) -> tuple[str, ...]:
    # With dot products, code is so long that LLVM would neither unroll nor inline it, and so spill.
    limits = ("-mllvm", "-pragma-unroll-threshold=262144", "-mllvm", "-inline-threshold=262144")
    return ("-std=c++17", "-O3", *(limits if arch.matrix == "dot" else ()))


def compiler_for(arch: Architecture) -> Compiler:
    """hiprtc where it is installed and knows the architecture, else clang.

    `DISPATCHER_HIP_COMPILER` insists on one of them. `UnsupportedError`, with the fix, where there is none.
    """
    if chosen := os.environ.get("DISPATCHER_HIP_COMPILER", "").strip():
        kinds = {"hiprtc": Hiprtc, "clang": Clang}
        if chosen.lower() not in kinds:
            raise InputError(f"DISPATCHER_HIP_COMPILER is {chosen!r}; expected hiprtc or clang")
        return kinds[chosen.lower()](arch)
    try:
        return Hiprtc(arch)
    except UnavailableError as no_hiprtc:
        try:
            return Clang(arch)
        except UnavailableError as no_clang:
            problem = f"no compiler for {arch.name}: {no_hiprtc.problem}, and {no_clang.problem}"
            raise UnavailableError(problem, f"{no_clang.fix}; or {no_hiprtc.fix}") from no_clang


def compiler_names() -> list[str]:
    """The AMD compilers that are installed, for people."""
    names = []
    for name in (_hiprtc_name, _clang_name):
        with suppress(UnavailableError):
            names.append(name())
    return names


class Hiprtc(Compiler):
    binary_suffix = ".hsaco"

    def __init__(self, arch: Architecture) -> None:
        # hiprtc crashes the process on an architecture that it does not know, and hiprtcVersion says 9.0
        # in every release. The compiler behind it can list them.
        if arch.name not in comgr().architectures:
            raise UnavailableError(f"{_hiprtc_name()} does not know {arch.name}", "install a later ROCm")
        self.name, self._arch = _hiprtc_name(), arch.name
        # Its own header would add global names, such as min and max, that no other compiler has. Without it,
        # ROCm 7 looks for clang's HIP headers instead, unless told not to.
        self._options = (
            f"--offload-arch={arch.name}",
            *_flags(arch),
            "--hiprtc-no-builtin-header",
            "-nogpuinc",
        )
        # Not every build has its version in the file's name.
        files = (hiprtc_library().path, comgr().path)
        builds = (f"{path.name}:{path.stat().st_size if path.is_file() else 0}" for path in files)
        self.identity = " ".join((*builds, *self._options))

    def compile(self, source: Source) -> bytes:
        return self._build(source)[0]

    def inspect(self, source: Source) -> tuple[bytes, Resources]:
        binary, log = self._build(source)
        return binary, resources(binary, source.entry, comgr().disassemble(binary, self._arch), log)

    def _build(self, source: Source) -> tuple[bytes, str]:
        api = hiprtc_library().api
        names = [name.encode() for name in source.headers]
        texts = [f"{text}\n".encode() for text in source.headers.values()]  # It refuses an empty one.
        main = f"{source.entry}.main.cpp".encode()
        (program,) = self._call("hiprtcCreateProgram", source.main.encode(), main, len(names), texts, names)
        try:
            options = [option.encode() for option in self._options]
            (status,) = api.hiprtcCompileProgram(program, len(options), options)
            log = self._fetch(program, "hiprtcGetProgramLog").rstrip(b"\0").decode(errors="replace")
            log = re.sub(r"\S*/comgr-[^/\s]+/(include|input)/", "", log)
            if status:
                failure = self._failure("hiprtcCompileProgram", status)
                raise CompileError(f"{source.entry} for {self._arch}: {failure}\n{log}".rstrip())
            binary = self._fetch(program, "hiprtcGetCode")
        finally:
            api.hiprtcDestroyProgram(program.createRef())
        kernel_metadata(binary, source.entry)
        return binary, log

    def _fetch(self, program: Any, call: str) -> bytes:
        (size,) = self._call(f"{call}Size", program)
        buffer = bytearray(size + 1)  # A log is followed by a terminator.
        if size:
            self._call(call, program, buffer)
        return bytes(buffer[:size])

    def _call(self, name: str, *arguments: Any) -> list[Any]:
        status, *results = getattr(hiprtc_library().api, name)(*arguments)
        if status:
            raise CompileError(self._failure(name, status))
        return list(results)

    def _failure(self, call: str, status: Any) -> str:
        return f"{call} failed: {hiprtc_library().api.hiprtcGetErrorString(status)[-1]}"


class Clang(Compiler):
    binary_suffix = ".hsaco"

    def __init__(self, arch: Architecture) -> None:
        self._zig, self._arch = _zig(), get_architecture(arch.name).name
        # Version 5 is the latest that every supported ROCm loads.
        self._common = ("-mcode-object-version=5",)
        self._options = (
            *("-x", "hip", f"--offload-arch={arch.name}", "--cuda-device-only", "--no-gpu-bundle-output"),
            *("-nogpulib", "-nogpuinc", "-nostdinc", "-fuse-cuid=none", *self._common, *_flags(arch)),
        )
        self.name = _clang_name()
        self.identity = " ".join((self.name, *self._options))

    def compile(self, source: Source) -> bytes:
        return self.inspect(source)[0]

    def inspect(self, source: Source) -> tuple[bytes, Resources]:
        with tempfile.TemporaryDirectory(prefix="dispatcher-hip-") as name:
            folder = Path(name)
            main = source.write(folder).name
            target = ("--target=amdgcn-amd-amdhsa", f"-mcpu={self._arch}", *self._common)
            steps = (
                ("clang", *self._options, "-I.", "-S", main, "-o", "kernel.s"),
                ("clang", *target, "-c", "kernel.s", "-o", "kernel.o"),
                ("ld.lld", "-shared", "--no-undefined", "kernel.o", "-o", "kernel.hsaco"),
            )
            log = "".join(self._run(step, folder, source.entry) for step in steps)
            binary = (folder / "kernel.hsaco").read_bytes()
            return binary, resources(binary, source.entry, (folder / "kernel.s").read_text(), log)

    def _run(self, arguments: tuple[str, ...], folder: Path, entry: str) -> str:
        what = f"{entry} for {self._arch}: {arguments[0]}"
        try:
            done = subprocess.run([self._zig, *arguments], cwd=folder, capture_output=True, check=False)
        except OSError as error:
            raise CompileError(f"{what} cannot be started: {error}") from error
        log = done.stderr.decode(errors="replace")
        if done.returncode:
            raise CompileError(f"{what} failed with status {done.returncode}\n{log}".rstrip())
        return log


def _hiprtc_name() -> str:
    version = re.search(r"\.so\.(\d+(\.\d+)?)", hiprtc_library().path.name)
    return f"hiprtc {version[1]}" if version else "hiprtc"


@cache
def _clang_name() -> str:
    _zig()
    return f"clang of ziglang {importlib.metadata.version('ziglang')}"


def _zig() -> Path:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise UnavailableError("the ziglang package is not installed", how_to_install("emu"))
    return Path(spec.origin).with_name("zig")
