"""Reads an AMD code object: an ELF file whose note describes its kernels in msgpack."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import msgpack

from dispatcher.errors import CompileError
from dispatcher.plugin import Resources

_METADATA_NOTE = 32


def metadata(binary: bytes) -> Mapping[str, Any]:
    """The note, with `amdhsa.target` and `amdhsa.kernels`."""
    for section in _elf(binary).iter_sections("SHT_NOTE"):
        for note in section.iter_notes():
            if note["n_type"] == _METADATA_NOTE:
                table: Mapping[str, Any] = msgpack.unpackb(note["n_descdata"])
                return table
    raise CompileError("the code object has no metadata note")


def kernel_metadata(binary: bytes, entry: str) -> Mapping[str, Any]:
    """One kernel's part of the note: its arguments, registers, LDS and scratch memory."""
    kernels = {kernel[".name"]: kernel for kernel in metadata(binary)["amdhsa.kernels"]}
    if entry not in kernels:
        raise CompileError(f"the code object has no kernel {entry!r}; it has: {', '.join(kernels) or 'none'}")
    kernel: Mapping[str, Any] = kernels[entry]
    return kernel


def machine_code(binary: bytes) -> tuple[int, bytes]:
    """The address and the bytes of the instructions."""
    text = _elf(binary).get_section_by_name(".text")
    return text["sh_addr"], text.data()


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


def _elf(binary: bytes) -> Any:
    # Imported late: it is slow to import, and every process that lists the plugins imports this module.
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        return ELFFile(io.BytesIO(binary))
    except ELFError as error:
        raise CompileError(
            f"expected a code object in ELF, got one that starts with {binary[:24]!r}"
        ) from error
