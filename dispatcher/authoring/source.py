"""A user's C++ and its headers, under the file names and line numbers that their author sees."""

from __future__ import annotations

import difflib
import linecache
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from dispatcher.authoring.device_code import DeviceCode, device_code
from dispatcher.errors import InputError
from dispatcher.plugin import KERNEL_DIR, nearest

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)', re.MULTILINE)
# Those of the toolkits and of C, which some write in quotes.
_SYSTEM_HEADER = re.compile(
    r"hip/.*|(cuda\w*|cublas\w*|device_\w+|vector_\w+|math_\w+|helper_\w+|std\w+|math|string|time|assert|float|limits)\.h"
)


@dataclass(frozen=True, eq=False)
class KernelSource:
    path: Path
    """The main file. Compilers and the sanitizer call it by its name."""
    function: str
    """The kernel, as C++ names it."""
    text: str | None = None
    """That of the main file, if it was given as such."""
    include_dirs: tuple[Path, ...] = ()
    carried: Mapping[Path, str] | None = None
    """In a copy for another process or machine: every file. It then reads none."""

    @classmethod
    def of(cls, source: object, function: str, python_file: str, include_dirs: Iterable[Any]) -> KernelSource:
        folders = tuple(Path(folder).resolve() for folder in include_dirs)
        for folder in folders:
            if not folder.is_dir():
                raise InputError(f"include_dirs has {folder}, which is no folder")
        if isinstance(source, os.PathLike):
            return cls(Path(source).resolve(), function, None, folders)
        if not isinstance(source, str):
            raise InputError(f"the source is {type(source).__name__}; expected text or a pathlib.Path")
        if re.fullmatch(r"[^\n{;]*\.(cu|cuh|hip|cpp|h|hpp)", source):
            raise InputError(f"the source is the text {source!r}; for that file, write Path({source!r})")
        home, text = Path(python_file).resolve(), _tidy(source)
        is_script = os.path.isfile(home) and "ipykernel" not in python_file  # noqa: PTH113  (It may be no name.)
        placed = _as_placed_in(text, python_file) if is_script else None
        if placed is not None:
            return cls(home, function, placed, folders)
        folder = home.parent if is_script else Path.cwd()
        return cls(folder / f"{bare_name(function)}.cu", function, text, folders)

    def read(self) -> Unit:
        """The files as they are now."""
        texts = self._texts()
        names = _include_names(texts)

        def include(found: re.Match[str], path: Path) -> str:
            header = found[1] or found[2]
            if own := self._find(found, path):
                return f'#include "{names[own]}"'
            if ".." not in header and (KERNEL_DIR / header.lstrip("/")).is_file():
                return f'#include "{header}"'
            # What kernels take from system headers is declared. The rest is an error where it is used.
            is_system = found[2] or _SYSTEM_HEADER.fullmatch(header)
            return "" if is_system else f'#error "{header}" is not beside this file, nor in include_dirs'

        files = [
            (names[path], _INCLUDE.sub(lambda found: include(found, path), text))  # noqa: B023
            for path, text in texts.items()
        ]
        on_disk = [
            path for path in texts if self.carried is None and (path != self.path or self.text is None)
        ]
        return Unit(names[self.path], _cut(tuple(files), self.function), tuple(on_disk))

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelSource, (self.path, self.function, self.text, self.include_dirs, self._texts())

    def _texts(self) -> dict[Path, str]:
        if self.carried is not None:
            return dict(self.carried)
        texts, pending = {}, [self.path]
        for path in pending:
            if path not in texts:
                texts[path] = self.text if path == self.path and self.text is not None else _read(path)
                pending += filter(None, (self._find(found, path) for found in _INCLUDE.finditer(texts[path])))
        return texts

    def _find(self, include: re.Match[str], within: Path) -> Path | None:
        folders = (within.parent, *self.include_dirs, self.path.parent) if include[1] else self.include_dirs
        for folder in folders:
            path = Path(os.path.normpath(folder / (include[1] or include[2]).replace("\\", "/")))
            if path.is_file() if self.carried is None else path in self.carried:
                return path
        return None


@dataclass(frozen=True)
class Unit:
    main: str
    code: DeviceCode
    paths: tuple[Path, ...]
    """The files that were read for it."""


def bare_name(function: str) -> str:
    """With no namespace and no template arguments."""
    return function.partition("<")[0].rpartition("::")[2].strip()


def _include_names(paths: Collection[Path]) -> dict[Path, str]:
    """Short names that mean one file from anywhere, though a compiler looks beside the includer first."""
    root = Path(os.path.commonpath([path.parent for path in paths]))
    names = [path.relative_to(root) for path in paths]
    # Nor may a user's cuda/ pass for the library's.
    while any((KERNEL_DIR / name.parts[0]).is_dir() for name in names) or not set(names).isdisjoint(
        includer.parent / name for includer in names if includer.parent.parts for name in names
    ):
        names, root = [(root.name or "root") / name for name in names], root.parent
    return {path: re.sub(r'["\\\n]', "_", name.as_posix()) for path, name in zip(paths, names, strict=True)}


@lru_cache(maxsize=32)
def _cut(files: tuple[tuple[str, str], ...], function: str) -> DeviceCode:
    code, name = device_code(dict(files), function), bare_name(function)
    if code.is_understood and name not in code.kernels:
        hint = f"{nearest(name, code.kernels)}; function= names another" if code.kernels else ""
        raise InputError(f"{files[0][0]} has no __global__ function {name!r}{hint}")
    for piece in code.pieces:
        if re.fullmatch(r"[^=]*\b__constant__\b[^={]*", piece.outline):
            raise InputError(
                f"{piece.place}: this __constant__ has no value, and no host code runs to give it one; "
                "initialise it, or make it a parameter of the kernel"
            )
        declared = re.fullmatch(r"[^=]*\b__device__\b[^=]*?(\w+)\s*\(\)\s*;", piece.outline)
        if (
            declared
            and not any(declared[1] in it.names for it in code.pieces if "{" in it.code)
            and code.is_understood
        ):
            raise InputError(
                f"{piece.place}: {declared[1]} is declared here and defined nowhere. Nothing is linked, "
                "so #include the file that defines it"
            )
    return code


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the source {path}: {error.strerror}") from None
    # Other encodings agree with UTF-8 outside comments and strings.
    text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8", "replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file; expected CUDA C++, best in UTF-8")
    return _tidy(text)


def _tidy(text: str) -> str:
    """Web pages indent their code with spaces that do not break."""
    return re.sub(r"\r\n?", "\n", text).replace("\ufeff", "").replace("\xa0", " ")


def _as_placed_in(text: str, python_file: str) -> str | None:
    """With each line at its number in that file, or None if the text does not stand there."""
    linecache.checkcache(python_file)
    lines, placed, done, matched = text.split("\n"), list[str](), 0, 0
    ours, theirs = ([line.strip() for line in side] for side in (lines, linecache.getlines(python_file)))
    for at, there, count in difflib.SequenceMatcher(None, ours, theirs, False).get_matching_blocks()[:-1]:
        # What has escapes or an f-string's fields differs from its line, and goes by its neighbours.
        gap = there - at - (len(placed) - done)
        words = len(re.findall(r"\w+", " ".join(ours[at : at + count])))
        if words and gap >= 0 and not (done and ours[at - 1].endswith("\\")):
            cut = at if done else 0
            placed += [*lines[done:cut], *[""] * gap, *lines[cut : at + count]]
            done, matched = at + count, matched + words
    is_there = 2 * matched > len(re.findall(r"\w+", text))
    return "\n".join(placed + lines[done:]) if is_there else None
