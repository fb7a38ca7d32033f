"""A kernel before compilation, and the translation unit that it becomes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np

from dispatcher.core.contract.dtypes import DType, cpp_type
from dispatcher.core.contract.params import ParamsLayout, params_layout
from dispatcher.errors import CompileError, DispatcherError
from dispatcher.hardware.architecture import Architecture
from dispatcher.support.resources import KERNEL_DIR

Constant: TypeAlias = bool | int | float | DType

_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Source:
    """A whole translation unit: compilers need no file beside these."""

    entry: str
    main: str
    headers: Mapping[str, str]
    """Every file that `#include "..."` can reach, by that name."""

    def write(self, folder: Path) -> Path:
        """Lays the unit out in `folder`, which is then its include path. Returns the main file."""
        main = f"{self.entry}.main.cpp"
        for name, text in {main: self.main, **self.headers}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        return folder / main


@dataclass(frozen=True, eq=False)
class Kernel:
    """A C++ file with one `KD_KERNEL(entry)`, and what specialises it.

    The file sees `arch/arch.h`, then `kThreads`, `kMinBlocks` and the constants, then `struct Params`. It may
    declare them too, which `arch/declare.h` holds against these.
    """

    file: str
    """Relative to one of `include_dirs`, or to the library's own kernel folder."""
    entry: str
    threads: int
    params: Mapping[str, str]
    """Field names and their types: `i32`, `u32`, `i64`, `u64`, `f32`, `f64`, `Divisor`, `TensorMap`, an
    array such as `i64[4]`, or a C++ pointer type such as `const Element*`."""
    constants: Mapping[str, Constant] = field(default_factory=dict)
    """Numbers become `constexpr` variables; dtypes become type aliases."""
    shared_bytes: int = 0
    min_blocks: int = 1
    """Blocks that must fit on a unit at once, which caps the registers."""
    cluster: int = 1
    """Consecutive blocks along x that form a cluster; above 1 it needs the `clusters` feature."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """Generated files, by include name. They take precedence over files on disk."""
    include_dirs: tuple[Path, ...] = ()

    @cached_property
    def layout(self) -> ParamsLayout:
        """Its `size` is the bytes of `Params`. The rest of it is not public."""
        return params_layout(tuple(self.params), tuple(self.params.values()))

    @cached_property
    def key(self) -> object:
        """Equal for kernels that are the same within one process."""
        sizes = (self.threads, self.shared_bytes, self.min_blocks, self.cluster)
        values = tuple(self.constants.values())
        # To Python 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        kinds = tuple([value.hex() if isinstance(value, float) else type(value) for value in values])
        files = (self.file, tuple(self.include_dirs), tuple(self.headers.items()))
        whole = (self.entry, self.layout.declaration, sizes, files, tuple(self.constants), values, kinds)
        return frozenset([whole])  # It remembers its hash, which a tuple does not.

    def source(self, arch: Architecture) -> Source:
        """The translation unit for `arch`. A header that cannot be found is a `CompileError`."""
        constants = {"kThreads": self.threads, "kMinBlocks": self.min_blocks, **self.constants}
        lines = [
            *(f"#define {name} {value}" for name, value in arch.macros.items()),
            *([f"#define KD_CLUSTER {self.cluster}"] if self.cluster > 1 else []),
            '#include "arch/arch.h"',
            *(_declare(name, value) for name, value in constants.items()),
            self.layout.declaration,
            f'#include "{self.file}"\n',
        ]
        main = "\n".join(lines)
        headers: dict[str, str] = {}
        pending = _INCLUDE.findall(main)
        while pending:
            name = pending.pop()
            if name not in headers:
                headers[name] = self._read(name)
                pending += _INCLUDE.findall(headers[name])
        return Source(self.entry, main, dict(sorted(headers.items())))

    def files(self, source: Source) -> Iterable[Path]:
        """Those that an author may be editing, among the files that `source` was read from."""
        own = [name for name in source.headers if name not in self.headers] if self.include_dirs else []
        return [self._path(name).absolute() for name in own]

    def explained(self, error: CompileError) -> DispatcherError:
        """What to raise for a compiler's refusal."""
        return error

    def _read(self, name: str) -> str:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CompileError(f"kernel {self.entry} includes {name!r}; name it from an include folder")
        if name in self.headers:
            return self.headers[name]
        path = self._path(name)
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise CompileError(f"kernel {self.entry} needs {path} as UTF-8 text: {error}") from error

    def _path(self, name: str) -> Path:
        folders = (*self.include_dirs, KERNEL_DIR)
        for folder in folders:
            if (folder / name).is_file():
                return folder / name
        raise CompileError(
            f"kernel {self.entry} needs {name!r}, which is not in {', '.join(map(str, folders))}"
        )


def _declare(name: str, value: Constant) -> str:
    if isinstance(value, np.dtype):
        return f"using {name} = {cpp_type(value)};"
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};"
    if isinstance(value, int):
        return f"constexpr {'int' if abs(value) < 2**31 else 'kd::i64'} {name} = {value};"
    if isinstance(value, float) and math.isfinite(value):
        return f"constexpr float {name} = {value.hex()}f;"
    raise CompileError(f"constant {name} is {value!r}; expected a bool, an int, a finite float or a dtype")
