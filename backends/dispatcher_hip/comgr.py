"""ROCm's code object manager, the compiler behind hiprtc: its list of architectures and its disassembler."""

from __future__ import annotations

import ctypes
from ctypes import CFUNCTYPE, byref, c_char_p, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path

from dispatcher.errors import CompileError
from dispatcher_hip.code_object import machine_code
from dispatcher_hip.libraries import UnavailableError, find, hiprtc_library, loaded

_TRIPLE = "amdgcn-amd-amdhsa--"
_PADDING = ("s_code_end", "s_nop 0")


class Comgr:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self.path = path
        count, name = c_size_t(), c_char_p()
        self._call("get_isa_count", byref(count))
        self.architectures: set[str] = set()
        for index in range(count.value):
            self._call("get_isa_name", c_size_t(index), byref(name))
            self.architectures.add((name.value or b"").decode().removeprefix(_TRIPLE))

    def disassemble(self, binary: bytes, arch: str) -> str:
        """One instruction a line, with labels for the targets of branches."""
        start, code = machine_code(binary)
        lines: dict[int, str] = {}
        address, size, info = start, c_uint64(), c_uint64()

        def read(source: int, target: int, count: int, _: object) -> int:
            chunk = code[source - start : source - start + count]
            ctypes.memmove(target, chunk, len(chunk))
            return len(chunk)

        def keep(text: bytes, _: object) -> None:
            lines[address] = text.decode().split("//")[0].strip()

        callbacks = (
            CFUNCTYPE(c_uint64, c_uint64, c_void_p, c_uint64, c_void_p)(read),
            CFUNCTYPE(None, c_char_p, c_void_p)(keep),
            CFUNCTYPE(None, c_uint64, c_void_p)(lambda *_: None),
        )
        self._call("create_disassembly_info", (_TRIPLE + arch).encode(), *callbacks, byref(info))
        try:
            while address < start + len(code):
                if self._library.amd_comgr_disassemble_instruction(
                    info, c_uint64(address), None, byref(size)
                ):
                    word = int.from_bytes(code[address - start :][:4], "little")
                    lines[address], size.value = f".long {word:#010x}", 4
                address += size.value
        finally:
            self._call("destroy_disassembly_info", info)
        while lines and lines[next(reversed(lines))] in _PADDING:
            lines.popitem()
        return _labelled(lines)

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, f"amd_comgr_{name}")(*arguments)
        if status:
            raise CompileError(f"amd_comgr_{name} failed with status {status}")


@cache
def comgr() -> Comgr:
    """The one that hiprtc uses: it is linked to it, or else loads it from its own folder."""
    folder = hiprtc_library().path.parent
    path = next(iter(loaded("amd_comgr")), None) or find("amd_comgr", [folder], oldest=2)
    try:
        return Comgr(path or Path("libamd_comgr.so"))
    except OSError as error:
        problem = f"hiprtc's compiler, libamd_comgr.so, cannot be loaded ({error})"
        raise UnavailableError(problem, "install ROCm's comgr package") from error


def _labelled(lines: dict[int, str]) -> str:
    targets = set()
    for address, line in lines.items():
        name, _, operand = line.partition(" ")
        if name.startswith(("s_branch", "s_cbranch")) and operand.isdigit():
            target = address + 4 + 4 * ctypes.c_int16(int(operand)).value
            lines[address] = f"{name} .L{target:x}"
            targets.add(target)
    return "".join(f".L{at:x}:\n" * (at in targets) + f"\t{line}\n" for at, line in lines.items())
