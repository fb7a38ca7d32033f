"""Builds the native executor, once for all kernels and architectures, and runs a job on it."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_bool, c_int64, c_uint64, c_void_p
from functools import cache
from importlib.resources import files
from pathlib import Path

from dispatcher_emu import host_library

from dispatcher.plugin import Source
from dispatcher_isa.abi import Fault, IsaJob
from dispatcher_isa.code_object import aligned
from dispatcher_isa.instruction_set import functions_cpp

_FLAGS = ("-O2", "-g0", "-ftree-vectorize", "-fwrapv", "-ffp-contract=off", "-fno-trapping-math")
_INSTRUCTIONS_BETWEEN_SIGNALS = 200_000


def run(job: IsaJob) -> Fault | None:
    """Each call has a machine of its own, so threads share nothing."""
    native, fault = library(), Fault()
    machine = aligned(native.kd_isa_machine_bytes(job))
    native.kd_isa_start(machine.ctypes.data, job)
    while native.kd_isa_resume(machine.ctypes.data, _INSTRUCTIONS_BETWEEN_SIGNALS, fault):
        pass  # Python runs its signal handlers here.
    return fault if fault.problem else None


@cache
def library() -> ctypes.CDLL:
    paths = (*sorted(Path(__file__).with_name("native").iterdir()), files("dispatcher_emu") / "native/wmma.h")
    headers = {path.name: path.read_text(encoding="utf-8") for path in paths}
    native = host_library(Source("isa", f'#include "scheduler.cpp"\n{functions_cpp()}', headers), _FLAGS)
    native.kd_isa_machine_bytes.argtypes, native.kd_isa_machine_bytes.restype = (POINTER(IsaJob),), c_uint64
    native.kd_isa_start.argtypes = (c_void_p, POINTER(IsaJob))
    native.kd_isa_resume.argtypes, native.kd_isa_resume.restype = (c_void_p, c_int64, POINTER(Fault)), c_bool
    return native
