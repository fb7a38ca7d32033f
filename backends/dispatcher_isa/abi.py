"""The structures of native/program.h."""

from __future__ import annotations

from ctypes import Structure, c_int32, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from enum import IntEnum, IntFlag
from typing import Any

VCC, TTMP, M0, EXEC, SCC, INDEX_MODE = 106, 108, 124, 126, 128, 129
VECTOR, ACCUMULATION, CONSTANT = 256, 512, 768
POISON = 0xFFF5FFF5
INDEXED = {"SRC0": 1, "SRC1": 2, "SRC2": 4, "DST": 8}
LDS_APERTURE, SCRATCH_APERTURE = 0x1000_0000 << 32, 0x2000_0000 << 32

Conversion = IntEnum("Conversion", "WHOLE FIELD HALF LANE_MASK", start=0)
Kind = IntEnum(
    "Kind", "NOTHING ALU LOAD LOAD_TO_LDS STORE ATOMIC MATRIX WAIT BRANCH CALL BARRIER END TRAP", start=0
)
Space = IntEnum("Space", "GLOBAL LDS SCRATCH FLAT BUFFER SCALAR", start=0)
Queue = IntFlag("Queue", "VECTOR LDS SCALAR")
Flag = IntFlag(
    "Flag", "UNIFORM PAIRED ALL_LANES CLAMP PERMUTED SIGNAL AWAIT IF_ZERO BFLOAT SETS_EXEC SIGNED TWO_PIECES"
)


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Operand(Structure):
    _fields_ = _fields(
        (c_uint64, "constant"),
        (c_uint32, "mask flip keep"),
        (c_uint16, "index"),
        (c_uint8, "words conversion left right"),
    )


ABSENT = Operand(index=CONSTANT)


class Step(Structure):
    _fields_ = _fields(
        (c_uint8, "kind space queues bytes"),
        (c_uint16, "flags function"),
        (c_int32 * 4, "numbers"),
        (c_uint64, "disabled"),
        (Operand * 3, "results"),
        (Operand * 4, "sources"),
        (c_uint8 * 64, "from_lanes"),
    )


def step(kind: int, results: Any = (), sources: Any = (), **fields: Any) -> Step:
    results, sources = (*results, *[ABSENT] * 3)[:3], (*sources, *[ABSENT] * 4)[:4]
    return Step(kind, results=results, sources=sources, **fields)


class IsaJob(Structure):
    _fields_ = _fields(
        (c_void_p, "steps offsets step_at executed regions scalars"),
        (c_uint64, "code_address"),
        (c_uint32, "code_words entry region_count vector_registers"),
        (c_uint32 * 3, "grid block"),
        (c_int32 * 3, "block_id_at"),
        (c_uint32, "wave_size lds_bytes scratch_bytes rdna flushes_subnormals thread_id_registers"),
    )


class Fault(Structure):
    _fields_ = _fields(
        (c_uint32, "problem"),
        (c_uint32 * 3, "block"),
        (c_uint32, "wave lane step other_wave other_step"),
        (c_uint64, "place"),
    )
