"""How many of a kernel's blocks fit on a multiprocessor or compute unit at once."""

from __future__ import annotations

from dataclasses import dataclass

from dispatcher.hardware.architecture import Architecture

_SIMDS = 4


@dataclass(frozen=True)
class Occupancy:
    blocks_per_unit: int
    waves_per_simd: float
    max_waves_per_simd: int
    limited_by: str
    """`waves`, `registers` or `shared memory`."""


def occupancy(arch: Architecture, threads: int, registers: int, shared: int) -> Occupancy:
    """For blocks of `threads`, with `registers` for each thread and `shared` bytes for the block."""
    waves = -(-threads // arch.wave_size)
    registers = _round_up(max(registers, 1), arch.registers_per_simd // 64)
    limits = {
        "waves": arch.waves_per_simd * _SIMDS // waves,
        "registers": arch.registers_per_simd // registers * _SIMDS // waves,
    }
    if shared > arch.shared_per_block:
        limits["shared memory"] = 0
    elif arch.vendor == "nvidia":
        reserved = arch.shared_per_unit - arch.shared_per_block
        limits["shared memory"] = arch.shared_per_unit // _round_up(shared + reserved or 1, 128)
    elif shared:
        limits["shared memory"] = arch.shared_per_unit // _round_up(shared, arch.shared_per_block // 128)
    limit = min(limits, key=limits.__getitem__)
    return Occupancy(limits[limit], limits[limit] * waves / _SIMDS, arch.waves_per_simd, limit)


def _round_up(value: int, granule: int) -> int:
    return value + -value % granule
