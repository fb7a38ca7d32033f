"""The GPU architectures that the library knows, as data."""

from __future__ import annotations

import re
from dataclasses import replace

from dispatcher.errors import InputError
from dispatcher.hardware.architecture import Architecture
from dispatcher.support.spelling import fold, lacking, match, nearest

KIB = 1024


def _nvidia(sm: int, shared_kib: int, waves: int, units: int, *features: str) -> Architecture:
    turing = sm < 80
    return Architecture(
        name=f"sm_{sm}",
        vendor="nvidia",
        family="sm",
        generation=sm,
        wave_size=32,
        matrix="mma",
        shared_per_block=(shared_kib - (not turing)) * KIB,  # Later drivers keep 1 KiB of every block.
        shared_per_unit=shared_kib * KIB,
        registers_per_simd=512,
        waves_per_simd=waves // 4,
        units=units,
        max_threads_x=(2**31 - 1) * 1024,
        features=frozenset((*features, "matrix_lacks_bf16" if turing else "async_copy")),
    )


def _cdna(name: str, generation: int, shared_kib: int, units: int, *features: str) -> Architecture:
    return Architecture(
        name=name,
        vendor="amd",
        family="cdna",
        generation=generation,
        wave_size=64,
        matrix="mfma",
        shared_per_block=shared_kib * KIB,
        shared_per_unit=shared_kib * KIB,
        # CDNA1 has as many again, but for the matrix unit's sums alone.
        registers_per_simd=512 if generation > 1 else 256,
        waves_per_simd=8 if generation > 1 else 10,
        units=units,
        max_threads_x=2**32 - 1,
        features=frozenset(features),
    )


def _rdna(name: str, generation: int, registers: int, units: int) -> Architecture:
    # A unit is a work-group processor: two compute units, four SIMDs.
    return Architecture(
        name=name,
        vendor="amd",
        family="rdna",
        generation=generation,
        wave_size=32,
        matrix="wmma" if generation > 2 else "dot",
        shared_per_block=64 * KIB,
        shared_per_unit=128 * KIB,
        registers_per_simd=registers,
        waves_per_simd=16,
        units=units,
        max_threads_x=2**32 - 1,
        features=frozenset(() if generation > 2 else ("matrix_lacks_bf16",)),
    )


ARCHITECTURES: dict[str, Architecture] = {
    arch.name: arch
    for arch in (
        _nvidia(75, 64, 32, 40),
        _nvidia(80, 164, 64, 108),
        _nvidia(86, 100, 48, 82),
        _nvidia(87, 164, 48, 16),
        _nvidia(89, 100, 48, 128),
        _nvidia(90, 228, 64, 132, "wgmma", "tma", "clusters"),
        _nvidia(100, 228, 64, 148, "tma", "clusters"),
        _nvidia(103, 228, 64, 148, "tma", "clusters"),
        _nvidia(120, 100, 48, 170),
        _nvidia(121, 100, 48, 48),
        _cdna("gfx908", 1, 64, 120),
        _cdna("gfx90a", 2, 64, 104, "matrix_flushes_subnormals"),
        _cdna("gfx942", 3, 64, 304),
        _cdna("gfx950", 4, 160, 256),
        _rdna("gfx1030", 2, 1024, 40),
        _rdna("gfx1031", 2, 1024, 20),
        _rdna("gfx1032", 2, 1024, 16),
        _rdna("gfx1033", 2, 1024, 4),
        _rdna("gfx1034", 2, 1024, 8),
        _rdna("gfx1035", 2, 1024, 6),
        _rdna("gfx1036", 2, 1024, 1),
        _rdna("gfx1100", 3, 1536, 48),
        _rdna("gfx1101", 3, 1536, 30),
        _rdna("gfx1102", 3, 1024, 16),
        _rdna("gfx1103", 3, 1024, 6),
        _rdna("gfx1150", 3, 1024, 8),
        _rdna("gfx1151", 3, 1536, 20),
        _rdna("gfx1152", 3, 1024, 4),
        _rdna("gfx1153", 3, 1024, 2),
        _rdna("gfx1200", 4, 1536, 16),
        _rdna("gfx1201", 4, 1536, 32),
    )
}


def get_architecture(name: str) -> Architecture:
    """The architecture of that name, such as `sm_90` or `gfx942`, in any letter case."""
    known = match(name, ARCHITECTURES)
    if known is None:
        unknown = f"unknown architecture {name!r}{nearest(name, ARCHITECTURES)}"
        raise InputError(lacking(name, ARCHITECTURES) or unknown)
    return ARCHITECTURES[known]


def architecture_of_device(name: str) -> Architecture:
    """Like `get_architecture`, but a real NVIDIA GPU that is not listed gets its smallest kin's limits."""
    number = re.fullmatch(r"sm_(\d+)", name)
    if name not in ARCHITECTURES and number and int(number[1]) >= 80:
        return replace(ARCHITECTURES["sm_86"], name=name, generation=int(number[1]))
    return get_architecture(name)


def target_hint(name: str) -> str | None:
    """For hardware that people name in a backend's place."""
    if arch := match(name, ARCHITECTURES):
        card = "cuda" if ARCHITECTURES[arch].vendor == "nvidia" else "hip"
        return f"that is an architecture: write 'emu:{arch}' to emulate it, or {card!r} for a GPU"
    if fold(name) in ("cpu", "host"):
        return "the CPU runs kernels in the emulator: write 'emu', or one such as 'emu:gfx942'"
    if fold(name) in ("gpu", "nvidia", "amd", "rocm"):
        return "write 'cuda' for an NVIDIA GPU, or 'hip' for an AMD one"
    return None
