"""Finds a C++ compiler for this machine, and builds shared libraries with it."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dispatcher.errors import CompileError, UnsupportedError, how_to_install
from dispatcher.plugin import Source

FIX = f"install g++ or clang++, or run: {how_to_install('emu')}"

_VARIABLE = "DISPATCHER_EMU_CXX"
_MAX_LOG = 8000
_VERSIONS = "g++ from 11, or clang++ from 16"
_PROBE = "#if __GNUC__ < 11 && __clang_major__ < 16\n#error too old\n#endif\n"


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    name: str
    is_clang: bool

    def build(self, source: Source, flags: Sequence[str], link_flags: Sequence[str] = ()) -> bytes:
        """The shared library of `source`, whose folder is the include path.

        It takes the C library from the process. Linking against one would cost zig ten seconds at first.
        """
        if sys.platform == "darwin":
            libraries = ["-undefined", "dynamic_lookup"]
        else:
            libraries = ["-nostdlib", *(() if self.is_clang else ("-lgcc",))]
        with _workspace() as folder:
            main = source.write(Path(folder))
            for step in (
                ["-c", main.name, "-I.", *flags, "-o", "library.o"],
                ["-shared", "library.o", *link_flags, *libraries, "-o", "library.so"],
            ):
                status, log = _run([*self.command, *step], folder)
                if status:
                    raise CompileError(f"{self.name} could not compile {source.entry}:\n{log[:_MAX_LOG]}")
            return (Path(folder) / "library.so").read_bytes()


def find_toolchain() -> Toolchain:
    """The compiler that `DISPATCHER_EMU_CXX` names, else the host's, else that of the `emu` extra."""
    return _find(os.environ.get(_VARIABLE, "").strip())


@cache
def cpu_flags() -> tuple[str, ...]:
    """Named one by one, because `-march=native` would mean another thing wherever the cache is shared."""
    wanted = ("avx2", "fma", "f16c")
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        flags = next((line.split() for line in lines if line.startswith("flags")), [])
        if platform.machine() == "x86_64" and set(wanted) <= set(flags):
            return tuple(f"-m{name}" for name in wanted)
    return ()


@cache
def _find(chosen: str) -> Toolchain:
    if sys.platform == "win32":
        raise UnsupportedError("the emulator needs Linux or macOS; on Windows, use WSL")
    for label, command in _candidates(chosen):
        with _workspace() as folder, suppress(OSError):
            status, text = _run([*command, "-std=c++17", "-dM", "-E", "-x", "c++", "-"], folder, _PROBE)
            macros = dict(re.findall(r'^#define (\w+) "?(.*?)"?$', text, re.MULTILINE))
            if not status and "__VERSION__" in macros:
                name = f"{label} {macros['__VERSION__']}"
                return Toolchain(command, name, "__clang__" in macros)
    if chosen:
        raise UnsupportedError(f"{_VARIABLE} is {chosen!r}, which is no working compiler ({_VERSIONS})")
    raise UnsupportedError(f"the emulator found no C++ compiler ({_VERSIONS}): {FIX}")


def _candidates(chosen: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    if chosen not in ("", "zig"):
        with suppress(ValueError):
            command = shlex.split(chosen)
            yield Path(command[0]).name, tuple(command)
        return
    for name in () if chosen else ("g++", "clang++", "c++"):
        if path := shutil.which(name):
            yield name, (path,)
    package = importlib.util.find_spec("ziglang")
    if package and package.origin:
        # `zig c++` would first build a standard library, for over a minute.
        yield "zig", (str(Path(package.origin).with_name("zig")), "cc")


def _workspace() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="dispatcher-emu-")


def _run(command: Sequence[str], folder: str, stdin: str = "") -> tuple[int, str]:
    """Runs in a process group of its own, so that an interrupt leaves none of the compiler's children."""
    with subprocess.Popen(
        command,
        cwd=folder,
        # Left to itself, zig would keep every object in the user's home.
        env=os.environ | dict.fromkeys(("TMPDIR", "ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), folder),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,
    ) as process:
        try:
            log = process.communicate(stdin)[0]
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    return process.returncode, log
