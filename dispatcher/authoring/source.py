"""A user's C++, under the file name and line numbers that its author sees."""

from __future__ import annotations

import linecache
import os
import re
from dataclasses import dataclass
from pathlib import Path

from dispatcher.errors import InputError

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_WAVE_OPERATION = re.compile(r"\b__(shfl|ballot|any|all|activemask|syncwarp)")
_THIRTY_TWO = re.compile(
    r"[/%]\s*32u?\b|&\s*(31|0x1f)u?\b|>>\s*5\b|\bfor\s*\([^;]*=\s*16\s*;|warp_?size\s*=?\s*32\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class KernelSource:
    file: str
    """The name that compilers and the sanitizer give it."""
    folder: Path | None = None
    """Where the file and its headers are."""
    text: str | None = None
    """Where there is no file."""

    @classmethod
    def of(cls, source: str | os.PathLike[str], name: str, python_file: str) -> KernelSource:
        """Text that stands in `python_file` keeps its lines there."""
        if isinstance(source, os.PathLike):
            path = Path(source).resolve()
            if not path.is_file():
                raise InputError(f"the source {path} is no file")
            return cls(path.name, path.parent)
        if not isinstance(source, str):
            raise InputError(f"source is {type(source).__name__}; expected text or a pathlib.Path")
        path = Path(python_file).resolve()
        folder = path.parent if path.is_file() else None
        linecache.checkcache(python_file)
        # A literal with escapes differs from its text, so the longest line without one is looked for.
        lines = source.split("\n")
        at = max(
            range(len(lines)), key=lambda i: len(lines[i]) * ("__global__" in lines[i] and name in lines[i])
        )
        found = [i for i, line in enumerate(linecache.getlines(python_file)) if lines[at] in line]
        if folder and len(found) == 1 and found[0] >= at and re.fullmatch(r"[\w.-]+", path.name):
            return cls(path.name, folder, "\n" * (found[0] - at) + source)
        return cls(f"{name}.cu", folder, source)

    def code(self) -> str:
        """The present text, with no comments, and each line in its place."""
        text = self.text
        if text is None:
            assert self.folder is not None
            text = (self.folder / self.file).read_text(encoding="utf-8-sig", errors="replace")
        return _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)

    def lines_that_assume_32_lanes(self) -> list[str]:
        """Suspects, for a kernel that exchanges values between lanes and is wrong in a wave of 64."""
        code = self.code()
        lines = enumerate(code.split("\n"), 1) if _WAVE_OPERATION.search(code) else ()
        return [f"{self.file}:{number}: {line.strip()}" for number, line in lines if _THIRTY_TWO.search(line)]
