"""The structs and constants of native/machine.h and native/sanitizer.h, field for field."""

from __future__ import annotations

from ctypes import POINTER, Structure, c_char_p, c_int32, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from enum import IntEnum

MAX_THREADS = 1024
MAX_CLUSTER = 16
MAX_PARAMS_BYTES = 32 * 1024

FAULTS = ("", "out-of-bounds", "misaligned", "unwritten", "race", "divergence", "deadlock", "wave-size")


class Status(IntEnum):
    FINISHED = 0
    PAUSED = 1
    FAILED = 2


class Job(Structure):
    _fields_ = (
        ("kernel", c_void_p),
        ("grid", c_int32 * 3),
        ("threads", c_int32),
        ("shared_bytes", c_int32),
        ("wave_size", c_int32),
        ("flushes_subnormals", c_int32),
        ("cluster", c_int32),
        ("min_blocks", c_int32),
        ("shared_limit", c_int32),
    )


class Region(Structure):
    _fields_ = (("first", c_size_t), ("end", c_size_t), ("name", c_char_p), ("poison", c_int32))


class BankRule(Structure):
    _fields_ = (("banks", c_int32), ("phase_of_lane", c_uint8 * 64))


class Site(Structure):
    _fields_ = (
        ("frames", c_uint32 * 16),
        ("width", c_int32),
        ("writes", c_int32),
        ("instructions", c_uint64),
        ("cycles", c_uint64),
        ("conflicts", c_uint64),
        ("ways", c_int32),
    )


class Inspection(Structure):
    _fields_ = (
        ("image", Region),
        ("regions", POINTER(Region)),
        ("region_count", c_int32),
        ("rules", BankRule * 5 * 2),
        ("fault", c_int32),
        ("thread", c_int32),
        ("site", c_int32),
        ("other_site", c_int32),
        ("block", c_int32 * 3),
        ("site_count", c_int32),
        ("sites", POINTER(Site)),
    )
