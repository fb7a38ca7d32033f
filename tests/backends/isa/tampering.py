"""Plants faults in assembly."""

import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from dispatcher.plugin import Compiler, compile_cached


class _Assembly(Compiler):
    name = "assembly"

    def __init__(self, clang):
        self._clang = clang

    @property
    def identity(self):
        return f"{self._clang.identity} as text"

    def compile(self, source):
        return self._clang.inspect(source)[1].assembly.encode()


class Tampering(Compiler):
    """Clang, with `edit` between its assembly and the assembler."""

    name = "tampering"

    def __init__(self, clang, arch, edit):
        self._assembly, self._arch, self._edit = _Assembly(clang), arch, edit

    @property
    def identity(self):
        return uuid.uuid4().hex

    def compile(self, source):
        assembly = compile_cached(self._assembly, source).decode()
        edited = self._edit(assembly)
        assert edited != assembly, "there is no such place in the assembly"
        target = ("--target=amdgcn-amd-amdhsa", f"-mcpu={self._arch}", "-mcode-object-version=5")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.s").write_text(edited)
            for step in (("clang", *target, "-c", "kernel.s"), ("ld.lld", "-shared", "kernel.o")):
                subprocess.run([sys.executable, "-m", "ziglang", *step], cwd=folder, check=True)
            return Path(folder, "a.out").read_bytes()
