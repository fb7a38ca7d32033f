"""Loads the native runtime and kernels, and runs launches on it."""

from __future__ import annotations

import ctypes
import os
import tempfile
import threading
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_void_p

from dispatcher.errors import LaunchError
from dispatcher.plugin import compile_cached
from dispatcher_emu.compiler import runtime_compiler, runtime_source
from dispatcher_emu.toolchain import find_toolchain

MAX_THREADS = 1024
MAX_PARAMS_BYTES = 32 * 1024

_FINISHED, _PAUSED, _FAILED = range(3)


class Job(ctypes.Structure):
    """Mirrors `Job` in native/machine.h."""

    _fields_ = (
        ("kernel", c_void_p),
        ("grid", c_int32 * 3),
        ("threads", c_int32),
        ("shared_bytes", c_int32),
        ("wave_size", c_int32),
        ("flushes_subnormals", c_int32),
    )


class Runtime:
    """Each launch borrows a machine of its own, so threads share nothing and a fork finds no lock held."""

    def __init__(self, binary: bytes) -> None:
        self._library = library = load_library(binary, ctypes.RTLD_GLOBAL)
        library.kd_emu_create.restype = c_void_p
        library.kd_emu_launch.argtypes = (c_void_p, POINTER(Job), c_char_p, c_size_t)
        library.kd_emu_resume.argtypes = library.kd_emu_message.argtypes = (c_void_p,)
        library.kd_emu_message.restype = c_char_p
        self._idle: list[int] = []

    def run(self, name: str, job: Job, params: bytes) -> None:
        machine = self._borrow()
        try:
            status = self._library.kd_emu_launch(machine, job, bytes(params), len(params))
            while status == _PAUSED:  # Python runs its signal handlers here.
                status = self._library.kd_emu_resume(machine)
            if status == _FAILED:
                raise LaunchError(f"kernel {name}, {self._library.kd_emu_message(machine).decode()}")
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


def runtime() -> Runtime:
    """The process's one runtime: kernels bind to the first that is loaded."""
    if not _loaded:
        binary = compile_cached(runtime_compiler(find_toolchain()), runtime_source())
        with _lock:
            if not _loaded:
                _loaded["runtime"] = Runtime(binary)
    return _loaded["runtime"]


def load_library(binary: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    try:
        with tempfile.NamedTemporaryFile(prefix="dispatcher-emu-", suffix=".so") as file:
            file.write(binary)
            file.flush()
            return ctypes.CDLL(file.name, mode)
    except OSError as error:
        if "undefined symbol" in str(error) or not hasattr(os, "memfd_create"):
            raise LaunchError(f"the emulator cannot load a compiled kernel: {error}") from error
    # The temporary folder is full or forbids execution. The loader knows a library by its path, so this
    # descriptor stays open, lest another take its number.
    handle = os.memfd_create("dispatcher-emu")
    with os.fdopen(handle, "wb", closefd=False) as memory:
        memory.write(binary)
    return ctypes.CDLL(f"/proc/self/fd/{handle}", mode)


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
