"""A Python file with `@kernel`s in it, as the commands take one."""

from __future__ import annotations

import os
import re
import runpy
import sys
import traceback
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from dispatcher import Dispatcher
from dispatcher.authoring.config import KernelConfig
from dispatcher.authoring.samples import cases
from dispatcher.errors import DispatcherError, InputError
from dispatcher.plugin import nearest


def run_script(path: Path) -> dict[str, Any]:
    """Its globals. It runs as if imported from its own folder, and what it prints goes to standard error."""
    if not path.is_file():
        raise InputError(f"{path} is no file")
    if (folder := os.fspath(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # Last, since worker processes get it too, and it may hold a random.py.
    file, argv = os.fspath(path.resolve()), sys.argv
    sys.argv = [file]
    try:
        with redirect_stdout(sys.stderr):
            return runpy.run_path(file, run_name="__kernels__")
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
        ]
        place = f"{path}:{lines[-1]}" if lines else os.fspath(path)
        if isinstance(error, DispatcherError):
            error.args = (f"{place}: {error}",)
            raise
        raise InputError(f"{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.argv = argv


def split_name(name: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """`FILE.py`, or `FILE.py:KERNEL`."""
    found = re.fullmatch(r"(.*\.py)(?:::?(\w+))?", os.fspath(name), re.DOTALL | re.IGNORECASE)
    if not found:
        raise InputError(f"{name} needs a reference: give a Python file whose @kernel has it as its source")
    return Path(found[1]), found[2]


def kernels_in(name: str | os.PathLike[str], names: dict[str, Any] | None = None) -> list[KernelConfig]:
    """`names` are the file's globals, if it has run already."""
    path, chosen = split_name(name)
    found: dict[str, KernelConfig] = {}
    seen = set()
    for variable, value in (run_script(path) if names is None else names).items():
        if isinstance(value, Dispatcher) and isinstance(value.config, KernelConfig):
            own = value.config.definition
            if own not in seen:  # It may have a dispatcher for each target.
                found[variable] = KernelConfig(definition=replace(own, name=variable))
            seen.add(own)
    if not found:
        raise InputError(f'{path} has no @kernel at its top level, outside `if __name__ == "__main__"`')
    if chosen is not None and chosen not in found:
        raise InputError(f"{path} has no kernel {chosen!r}{nearest(chosen, found)}")
    return [found[chosen]] if chosen else list(found.values())


def one_kernel_in(name: str) -> KernelConfig:
    first, *others = configs = kernels_in(name)
    if others:
        names = [config.definition.name for config in configs]
        raise InputError(f"{name} has the kernels {', '.join(names)}; choose one, as in {name}:{names[0]}")
    return first


def suite_of(source: Any) -> tuple[dict[str, Any], Path | None]:
    """From a file's name or one kernel: the fields of a suite of their sample sizes, and the file."""
    path = split_name(source)[0] if isinstance(source, str | os.PathLike) else None
    configs = kernels_in(source) if path else [getattr(source, "config", source)]
    entries = [
        {"name": name, "config": config, "sizes": sizes}
        for config in configs
        for name, sizes in cases(config.definition).items()
    ]
    return {"name": path.stem if path else configs[0].definition.name, "case": entries}, path
