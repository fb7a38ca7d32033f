"""A code object in memory, and the state in which a GPU starts its kernel, as in LLVM's AMDGPUUsage."""

from __future__ import annotations

import io
import math
import struct
from typing import Any, TypeAlias

import numpy as np
from dispatcher_hip import kernel_metadata, metadata

from dispatcher.errors import LaunchError, UnsupportedError
from dispatcher.plugin import Array, get_architecture
from dispatcher_isa.abi import INDEX_MODE, POISON, VECTOR

Triple: TypeAlias = tuple[int, int, int]

# Sizes of LDS and scratch memory, the entry's distance, COMPUTE_PGM_RSRC1 and 2, properties, preloads.
_DESCRIPTOR = struct.Struct("<II8xq24xIIHH4x")
_PACKET = struct.Struct("<HH3H2x3III32x")
_DEFAULT_FLOAT_MODE = 0xF0  # Round to nearest even, and keep subnormals.
_SWIZZLED = 1 << 63


class CodeObject:
    def __init__(self, binary: bytes, entry: str) -> None:
        # Imported late: it is slow to import, and every process that lists the plugins imports this module.
        from elftools.elf.elffile import ELFFile

        self.entry, self.kernel = entry, kernel_metadata(binary, entry)
        self.arch = get_architecture(metadata(binary)["amdhsa.target"].split("--")[1].split(":")[0])
        elf: Any = ELFFile(io.BytesIO(binary))
        segments = list(elf.iter_segments("PT_LOAD"))
        self.image = aligned(max(segment["p_vaddr"] + segment["p_memsz"] for segment in segments))
        for segment in segments:
            self.image[segment["p_vaddr"] :][: segment["p_filesz"]] = np.frombuffer(segment.data(), np.uint8)
        start = self.image.ctypes.data
        self.segments = [
            (
                start + segment["p_vaddr"],
                start + segment["p_vaddr"] + segment["p_memsz"],
                segment["p_flags"] & 2,
            )
            for segment in segments
        ]
        text = elf.get_section_by_name(".text")
        self.code: bytes = text.data()
        self.code_address = start + text["sh_addr"]

        at = elf.get_section_by_name(".dynsym").get_symbol_by_name(self.kernel[".symbol"])[0]["st_value"]
        fields = _DESCRIPTOR.unpack_from(self.image.data, at)
        self.lds_bytes, self.scratch_bytes, distance, rsrc1, self._rsrc2, self._properties, preloads = fields
        self.entry_offset = at + distance - text["sh_addr"]
        unknown = {
            "a float mode that flushes subnormals or rounds otherwise": rsrc1 >> 12 & 255
            != _DEFAULT_FLOAT_MODE,
            "another wave size": self.kernel[".wavefront_size"] != self.arch.wave_size,
            "a stack of unknown size": self.kernel.get(".uses_dynamic_stack"),
            "preloaded arguments": preloads,
            "relocations": any(elf.iter_sections("SHT_RELA")),
        }
        for what in filter(unknown.get, unknown):
            raise UnsupportedError(f"kernel {entry} has {what}, which the isa backend does not model")

    @property
    def block_id_at(self) -> tuple[int, ...]:
        """The scalar register of the block's index on each axis, or -1. RDNA4 has them in ttmp instead."""
        enabled = 0 if (self.arch.family, self.arch.generation) == ("rdna", 4) else self._rsrc2 >> 7 & 7
        first = self._rsrc2 >> 1 & 31
        return tuple(
            first + (enabled % 2**axis).bit_count() if enabled >> axis & 1 else -1 for axis in range(3)
        )

    @property
    def thread_id_registers(self) -> int:
        """How many axes of the thread's index get a register each. From CDNA2 and RDNA3 on they share one."""
        packed = self.arch.generation >= (2 if self.arch.family == "cdna" else 3)
        return 0 if packed else 1 + (self._rsrc2 >> 11 & 3)

    def scalars(self, packet: int, arguments: int) -> Array:
        """A wave's first scalar registers, given the addresses of the dispatch packet and the arguments."""
        # Scratch resource, packet, queue, arguments, dispatch number, base and size of scratch memory.
        offered = (
            (_SWIZZLED, 4),
            (packet, 2),
            (0, 2),
            (arguments, 2),
            (0, 2),
            (0, 2),
            (self.scratch_bytes, 1),
        )
        enabled = (part for bit, part in enumerate(offered) if self._properties >> bit & 1)
        user = np.frombuffer(
            b"".join(value.to_bytes(4 * words, "little") for value, words in enabled), np.uint32
        )
        registers = np.full(VECTOR, POISON, np.uint32)
        registers[: len(user)], registers[INDEX_MODE] = user, 0
        # Before gfx942 and RDNA3, the wave's offset in scratch memory comes last.
        if self._rsrc2 & self._properties & 1:
            registers[(self._rsrc2 >> 1 & 31) + (self._rsrc2 >> 7 & 15).bit_count()] = 0
        return registers

    def packet(self, grid: Triple, block: Triple, lds_bytes: int) -> Array:
        """HSA's dispatch packet, whose grid counts threads."""
        threads = map(math.prod, zip(grid, block, strict=True))
        return _in_memory(_PACKET.pack(0, 3, *block, *threads, self.scratch_bytes, lds_bytes))

    def arguments(self, params: bytes, grid: Triple, block: Triple, shared_bytes: int) -> Array:
        """The caller's bytes, and the hidden arguments that the runtime adds. The rest is poison."""
        hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": shared_bytes}
        for axis, blocks, threads in zip("xyz", grid, block, strict=True):
            values = {"block_count": blocks, "group_size": threads, "remainder": 0, "global_offset": 0}
            hidden |= {f"hidden_{name}_{axis}": value for name, value in values.items()}
        # Compilers merge loads of arguments into wider ones, which may pass the end.
        data = bytearray(POISON.to_bytes(4, "little") * (self.kernel[".kernarg_segment_size"] // 4 + 16))
        for argument in self.kernel.get(".args", ()):
            kind, first, end = (
                argument[".value_kind"],
                argument[".offset"],
                argument[".offset"] + argument[".size"],
            )
            if kind in hidden:
                data[first:end] = hidden[kind].to_bytes(end - first, "little")
            elif not kind.startswith("hidden_"):
                if end > len(params):
                    raise LaunchError(
                        f"kernel {self.entry} takes {end} bytes of arguments or more; got {len(params)}"
                    )
                data[first:end] = params[first:end]
        return _in_memory(data)


def aligned(nbytes: int) -> Array:
    """Zeroed bytes that start a page."""
    memory = np.zeros(nbytes + 4096, np.uint8)
    return memory[-memory.ctypes.data % 4096 :][:nbytes]


def _in_memory(data: bytes | bytearray) -> Array:
    memory = aligned(len(data))
    memory[:] = np.frombuffer(data, np.uint8)
    return memory
