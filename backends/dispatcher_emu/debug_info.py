"""Maps the addresses of a compiled kernel to the lines of its source."""

from __future__ import annotations

import io
import posixpath
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from elftools.elf.elffile import ELFFile

from dispatcher_emu.sanitizer import Location

_LIBRARY_FOLDERS = ("arch/", "cuda/", "emu/")


class DebugInfo:
    """Addresses count from where the library is loaded."""

    def __init__(self, binary: bytes, entry: str, files: Iterable[str]) -> None:
        elf: Any = ELFFile(io.BytesIO(binary))
        self.entry_address: int = elf.get_section_by_name(".dynsym").get_symbol_by_name(entry)[0]["st_value"]
        self.size: int = max(part["p_vaddr"] + part["p_memsz"] for part in elf.iter_segments("PT_LOAD"))
        self._files = sorted(files, key=len, reverse=True)
        self._elf = elf

    @cached_property
    def _lines(self) -> list[tuple[int, Location]]:
        """Read only when asked for, because that takes about as long as compiling."""
        dwarf = self._elf.get_dwarf_info()
        lines: dict[int, Location] = {}
        for unit in dwarf.iter_CUs():
            program = dwarf.line_program_for_CU(unit)
            names = self._file_names(program.header)
            states = (row.state for row in program.get_entries() if row.state and not row.state.end_sequence)
            lines |= {state.address: Location(names[state.file], state.line) for state in states}
        return sorted(lines.items())

    def stack(self, return_addresses: Iterable[int]) -> tuple[Location, ...]:
        """The calls, innermost first. A fault inside a primitive is its caller's, so those lines go."""
        calls = [self._line(address - 1) for address in return_addresses if address]
        return tuple(call for call in calls if not call.file.startswith(_LIBRARY_FOLDERS))

    def _line(self, address: int) -> Location:
        return self._lines[bisect_right(self._lines, address, key=lambda line: line[0]) - 1][1]

    def _file_names(self, header: Any) -> dict[int, str]:
        # DWARF 5 counts files and folders from 0, and its predecessors from 1.
        first = 0 if header.version >= 5 else 1
        folders = [b""] * first + list(header.include_directory)
        names = {}
        for index, file in enumerate(header.file_entry, first):
            path = posixpath.normpath(posixpath.join(b"/", folders[file.dir_index], file.name)).decode()
            names[index] = next((name for name in self._files if path.endswith(f"/{name}")), path.lstrip("/"))
        return names
