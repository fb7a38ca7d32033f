"""Loads the native runtime and kernels, and runs launches on it."""

from __future__ import annotations

import ctypes
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from ctypes import POINTER, c_bool, c_char_p, c_size_t, c_void_p
from pathlib import Path

from dispatcher.errors import CompileError, LaunchError
from dispatcher.plugin import Kernel, compile_cached
from dispatcher_emu.abi import Inspection, Job, Status
from dispatcher_emu.compiler import runtime_compiler, runtime_source
from dispatcher_emu.toolchain import find_toolchain


class Runtime:
    """Each launch borrows a machine of its own, so threads share nothing and a fork finds no lock held."""

    def __init__(self, binary: bytes) -> None:
        self._library = library = load_library(binary, ctypes.RTLD_GLOBAL)
        library.kd_emu_create.restype = c_void_p
        library.kd_emu_launch.argtypes = (c_void_p, POINTER(Job), c_char_p, c_size_t, POINTER(Inspection))
        library.kd_emu_resume.argtypes = (c_void_p, c_bool)
        library.kd_emu_message.argtypes = (c_void_p,)
        library.kd_emu_message.restype = c_char_p
        self._idle: list[int] = []

    def run(
        self,
        name: str,
        job: Job,
        params: bytes,
        inspection: Inspection | None = None,
        review: Callable[[str], None] | None = None,
    ) -> None:
        """`review` is called with the last message, while the inspection's results can still be read."""
        library, machine = self._library, self._borrow()
        is_main_thread = threading.current_thread() is threading.main_thread()
        try:
            status = library.kd_emu_launch(machine, job, bytes(params), len(params), inspection)
            while status == Status.PAUSED:  # Python runs its signal handlers here.
                status = library.kd_emu_resume(machine, is_main_thread)
            failed = status == Status.FAILED
            message = library.kd_emu_message(machine).decode(errors="replace") if failed else ""
            if review:
                review(message)
            if message:
                raise LaunchError(f"kernel {name}, {message}")
        finally:
            self._idle.append(machine)

    def _borrow(self) -> int:
        try:
            return self._idle.pop()
        except IndexError:
            machine: int | None = self._library.kd_emu_create()
        if not machine:
            raise LaunchError("out of memory for the emulator's stacks")
        return machine


_loaded: dict[str, Runtime] = {}
_lock = threading.Lock()  # No child finds it held: a fork waits while the core loads kernels.


def runtime() -> Runtime:
    """The process's one runtime: kernels bind to the first that is loaded."""
    if not _loaded:
        binary = compile_cached(runtime_compiler(find_toolchain()), runtime_source())
        with _lock:
            if not _loaded:
                _loaded["runtime"] = Runtime(binary)
    return _loaded["runtime"]


def load_kernel(kernel: Kernel, binary: bytes) -> int:
    """The address of the kernel's entry. It stays loaded for as long as the process lives."""
    runtime()
    try:
        return ctypes.cast(load_library(binary)[kernel.entry], c_void_p).value or 0
    except AttributeError as error:
        raise CompileError(f"{kernel.file} has no KD_KERNEL({kernel.entry})") from error


def load_library(binary: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    with suppress(OSError):  # The binary links against nothing. Where this fails, the C library holds it.
        ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    try:
        try:
            with tempfile.NamedTemporaryFile(prefix="dispatcher-emu-", suffix=".so") as file:
                file.write(binary)
                file.flush()
                return ctypes.CDLL(file.name, mode)
        except OSError as error:
            if "undefined symbol" in str(error) or not hasattr(os, "memfd_create"):
                raise
        # The temporary folder is full or forbids execution. The loader knows a library by its path, so this
        # descriptor stays open, lest another take its number.
        memory = Path(f"/proc/self/fd/{os.memfd_create('dispatcher-emu')}")
        memory.write_bytes(binary)
        return ctypes.CDLL(str(memory), mode)
    except OSError as error:
        raise LaunchError(f"the emulator cannot load a compiled kernel: {error}") from error
