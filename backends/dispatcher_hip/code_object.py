"""Reads an AMD code object: an ELF file whose note describes its kernels in msgpack."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import Any

import msgpack

from dispatcher.errors import CompileError
from dispatcher.plugin import Resources

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian.
_NOTE_SECTION, _EXECUTABLE_FLAG, _METADATA_NOTE = 7, 4, 32


def metadata(binary: bytes) -> Mapping[str, Any]:
    """The note, with `amdhsa.target` and `amdhsa.kernels`."""
    for kind, _, _, data in _sections(binary):
        at = 0
        while kind == _NOTE_SECTION and at < len(data):
            name_size, size, note = struct.unpack_from("<III", data, at)
            start = at + 12 + name_size + -name_size % 4
            if note == _METADATA_NOTE:
                table: Mapping[str, Any] = msgpack.unpackb(data[start : start + size])
                return table
            at = start + size + -size % 4
    raise CompileError("the code object has no metadata note")


def kernel_metadata(binary: bytes, entry: str) -> Mapping[str, Any]:
    kernels = {kernel[".name"]: kernel for kernel in metadata(binary)["amdhsa.kernels"]}
    if entry not in kernels:
        raise CompileError(f"the code object has no kernel {entry!r}; it has: {', '.join(kernels) or 'none'}")
    kernel: Mapping[str, Any] = kernels[entry]
    return kernel


def machine_code(binary: bytes) -> tuple[int, bytes]:
    """The address and the bytes of the instructions."""
    return next((address, data) for _, flags, address, data in _sections(binary) if flags & _EXECUTABLE_FLAG)


def resources(binary: bytes, entry: str, assembly: str, log: str) -> Resources:
    kernel = kernel_metadata(binary, entry)
    warnings = [line.strip() for line in log.splitlines() if "warning:" in line]
    return Resources(
        registers=kernel[".vgpr_count"],  # On CDNA this includes the accumulation registers.
        spill_bytes=4 * kernel[".vgpr_spill_count"],
        scratch_bytes=kernel[".private_segment_fixed_size"],
        static_shared_bytes=kernel[".group_segment_fixed_size"],
        assembly=assembly,
        assembly_suffix=".s",
        warnings=tuple(warnings),
    )


def _sections(binary: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """The type, flags, address and content of each."""
    if not binary.startswith(_MAGIC):
        raise CompileError(f"expected a code object in ELF, got one that starts with {binary[:24]!r}")
    (table,) = struct.unpack_from("<Q", binary, 0x28)
    stride, count = struct.unpack_from("<HH", binary, 0x3A)
    for index in range(count):
        kind, flags, address, offset, size = struct.unpack_from("<4xIQQQQ", binary, table + index * stride)
        yield kind, flags, address, binary[offset : offset + size]
