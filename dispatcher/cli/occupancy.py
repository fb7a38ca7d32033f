"""How many of a kernel's blocks fit on a multiprocessor or compute unit at once."""

from __future__ import annotations

from dataclasses import dataclass

from dispatcher.core.architecture import Architecture
from dispatcher.core.backend import Resources
from dispatcher.core.kernel import Kernel

_SIMDS = 4


@dataclass(frozen=True)
class Occupancy:
    blocks_per_unit: int
    waves_per_simd: float
    max_waves_per_simd: int
    limited_by: str
    """`waves`, `registers` or `shared memory`."""


def occupancy(arch: Architecture, kernel: Kernel, resources: Resources) -> Occupancy:
    waves = -(-kernel.threads // arch.wave_size)
    registers = _round_up(max(resources.registers, 1), arch.registers_per_simd // 64)
    limits = {
        "waves": arch.waves_per_simd * _SIMDS // waves,
        "registers": arch.registers_per_simd // registers * _SIMDS // waves,
    }
    shared = kernel.shared_bytes + resources.static_shared_bytes
    if shared > arch.shared_per_block:
        limits["shared memory"] = 0
    elif arch.vendor == "nvidia":
        reserved = arch.shared_per_unit - arch.shared_per_block
        limits["shared memory"] = arch.shared_per_unit // _round_up(shared + reserved, 128)
    elif shared:
        limits["shared memory"] = arch.shared_per_unit // _round_up(shared, arch.shared_per_block // 128)
    limit = min(limits, key=limits.__getitem__)
    return Occupancy(limits[limit], limits[limit] * waves / _SIMDS, arch.waves_per_simd, limit)


def _round_up(value: int, granule: int) -> int:
    return value + -value % granule
