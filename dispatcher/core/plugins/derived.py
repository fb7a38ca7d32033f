"""A variant that is another one, but for some of its C++ files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dispatcher.core.contract.kernel import Kernel
from dispatcher.core.contract.op import Call, Variant
from dispatcher.core.contract.plan import Plan
from dispatcher.core.plugins.registry import registry
from dispatcher.errors import InputError
from dispatcher.hardware.architecture import Architecture
from dispatcher.support.spelling import nearest

_CPP_SUFFIXES = {".h", ".hpp", ".cuh", ".cpp", ".cc", ".cu", ".hip"}


class DerivedVariant(Variant[Any, Any]):
    """The op's variant `base`, with each C++ file in `folder` in the place of its namesake in `KERNEL_DIR`.

    They may include new files there. Any other is an `InputError`, since the change in it would be lost.
    It ranks below its base, so it runs only when it is asked for, unless a subclass overrides `rank`.
    """

    def __init__(self, op: str, base: str, folder: str | os.PathLike[str], name: str) -> None:
        if name == base:
            raise InputError(f"a variant derived from {base} needs a name of its own")
        self.op, self.name, self._base_name = op, name, base
        self._folder = Path(folder).expanduser().resolve()
        self._checked: set[tuple[object, ...]] = set()
        self._files()

    @cached_property
    def _base(self) -> Variant[Any, Any]:
        """Found on first use: its plugin may be loaded after this one."""
        named = {each.name: each for each in registry().variants(self.op) if each.name != self.name}
        reason = f"{self.op} has no variant {self._base_name!r}{nearest(self._base_name, named)}"
        return named.get(self._base_name) or _Missing(reason)

    @property
    def takes_scalars(self) -> bool:  # type: ignore[override]
        return self._base.takes_scalars

    def refusal(self, call: Call[Any, Any], arch: Architecture) -> str | None:
        return self._base.refusal(call, arch)

    def rank(self, call: Call[Any, Any], arch: Architecture) -> float:
        return self._base.rank(call, arch) - 1

    def plan(self, call: Call[Any, Any], arch: Architecture) -> Plan:
        plan, files = self._base.plan(call, arch), self._files()
        launches = tuple(replace(each, kernel=self._derive(each.kernel, files)) for each in plan.launches)
        kernels = [launch.kernel for launch in launches]
        # Reading the sources would take longer than planning a new shape.
        if (key := (files, *(kernel.key for kernel in kernels))) not in self._checked:
            self._expect_used(files, [*kernels, *self._of_any_size(call, arch, files)], arch)
            self._checked.add(key)
        return replace(plan, launches=launches, notes={**plan.notes, "own files": ", ".join(files)})

    def kernels(self, call: Call[Any, Any], arch: Architecture) -> Iterable[Kernel]:
        files = self._files()
        kernels = self._of_any_size(call, arch, files)
        if kernels and self.refusal(call, arch) is None:
            self._expect_used(files, kernels, arch)
        return kernels

    def _files(self) -> tuple[str, ...]:
        """Not an editor's hidden ones; but `softmax.h.txt` was meant to count."""
        paths = [path.relative_to(self._folder) for path in self._folder.rglob("*") if path.is_file()]
        files = sorted(
            path.as_posix()
            for path in paths
            if _CPP_SUFFIXES.intersection(map(str.lower, path.suffixes))
            and not any(part.startswith(".") for part in path.parts)
        )
        if not files:
            found = "holds no C++ file" if self._folder.is_dir() else "is no folder"
            raise InputError(f"{self._folder} {found}; expected the files that {self.name} replaces")
        return tuple(files)

    def _derive(self, kernel: Kernel, files: tuple[str, ...]) -> Kernel:
        generated = {name: text for name, text in kernel.headers.items() if name not in files}
        return replace(kernel, headers=generated, include_dirs=(self._folder, *kernel.include_dirs))

    def _of_any_size(self, call: Call[Any, Any], arch: Architecture, files: tuple[str, ...]) -> list[Kernel]:
        return [self._derive(kernel, files) for kernel in self._base.kernels(call, arch)]

    def _expect_used(self, files: tuple[str, ...], kernels: list[Kernel], arch: Architecture) -> None:
        used = {name for kernel in kernels for name in kernel.source(arch).headers}
        for file in files:
            if file not in used:
                namesakes = [name for name in used if Path(name).name == Path(file).name]
                raise InputError(
                    f"{self._folder / file} replaces nothing: no kernel of {self.op}'s {self._base_name} for "
                    f"this call includes {file!r}{nearest(file, sorted(namesakes or used - set(files)))}"
                )


class _Missing(Variant[Any, Any]):
    """Refuses every call, so that one plugin's slip leaves the op's other variants working."""

    takes_scalars = True

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def refusal(self, call: Call[Any, Any], arch: Architecture) -> str:
        return self._reason

    def plan(self, call: Call[Any, Any], arch: Architecture) -> Plan:
        raise InputError(self._reason)
