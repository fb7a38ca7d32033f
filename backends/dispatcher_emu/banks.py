"""How each architecture's shared memory serves a wave.

Banks are 4 bytes wide. An instruction is served in phases, and only lanes of one phase can conflict. A
phase is a run of consecutive lanes that can fill the banks once, except in AMD's 16-byte reads. AMD's reads
follow the measurements in docs/empirical-lds of github.com/nod-ai/amd-shark-ai.
"""

from __future__ import annotations

from dispatcher.plugin import Architecture

WIDTHS = (1, 2, 4, 8, 16)

# The phase of each four lanes of a half-wave in ds_read_b128, by the number of banks.
_AMD_WIDE_READ = {32: (0, 1, 2, 3, 1, 0, 3, 2), 64: (0, 1, 1, 0, 1, 0, 0, 1)}


def bank_rule(arch: Architecture, writes: bool, width: int) -> tuple[int, tuple[int, ...]]:
    """The number of banks, and the phase of each lane."""
    banks = 64 if arch.family == "cdna" and arch.generation >= 4 and not writes else 32
    lanes = range(arch.wave_size)
    if arch.vendor == "amd" and width == 16 and not writes and (arch.family, arch.generation) != ("rdna", 4):
        phases = _AMD_WIDE_READ[banks]
        return banks, tuple(phases[lane % 32 // 4] + lane // 32 * 4 for lane in lanes)
    return banks, tuple(lane * max(width, 4) // (4 * banks) for lane in lanes)
