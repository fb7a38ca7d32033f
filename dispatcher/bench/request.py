"""What to run. A request crosses to other processes, and each builds the same rows from it."""

from __future__ import annotations

import importlib
import pkgutil
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from dispatcher.bench.row import Ours, Row, Sweep
from dispatcher.core.config.loading import is_script
from dispatcher.errors import InputError
from dispatcher.plugin import Architecture, nearest

if TYPE_CHECKING:
    from dispatcher.bench.gpu import Gpu


@dataclass(frozen=True)
class BenchRequest:
    op: str | None = None
    only: str | None = None
    skip: str | None = None
    """Like `only`, a regular expression that is searched in `op/group/row`."""
    tune: bool = False
    seconds: float = 0.1
    """Device time for each contender on each row, as far as the limits on rounds allow."""
    target: str | None = None
    package: str = "dispatcher.bench.rows"
    sizes: tuple[tuple[str, Any], ...] = ()
    """For an `op` that is a file of `@kernel`s."""

    def __post_init__(self) -> None:
        if self.op is not None and self.op not in self.ops() and not is_script(self.op):
            raise InputError(f"op is {self.op!r}{nearest(self.op, self.ops())}")
        if self.sizes and not is_script(self.op):
            raise InputError("--size is for a file with a @kernel; an op's rows have their own sizes")
        if not 0 < self.seconds < 3600:
            raise InputError(f"seconds is {self.seconds}; expected a number between 0 and 3600")
        for name, pattern in (("only", self.only), ("skip", self.skip)):
            try:
                re.compile(pattern or "")
            except re.error as error:
                raise InputError(f"{name} is {pattern!r}; expected a regular expression ({error})") from None

    def gpu(self) -> Gpu:
        from dispatcher.bench.gpu import Gpu

        return Gpu(self.target)

    def rows(self, arch: Architecture) -> list[Row]:
        labelled: list[tuple[str, Row]] = []
        for op in [self.op] if self.op else self.ops():
            module = self._module(op)
            if not self.tune:
                rows = list(module.rows())
            else:
                sweeps = module.sweeps(arch) if hasattr(module, "sweeps") else ()
                rows = [_sweep_row(sweep, row) for sweep in sweeps for row in sweep.rows]
            labelled += [(f"{op}/{row.group}/{row.name}", row) for row in rows]
        if not labelled:
            raise InputError(f"{self.op} has no tuning table for {arch.name}")
        chosen = [row for label, row in labelled if self._wants(label)]
        if not chosen:
            groups = ", ".join(dict.fromkeys(row.group for _, row in labelled))
            raise InputError(
                f"no row is left by only={self.only!r} and skip={self.skip!r}; the groups: {groups}"
            )
        return chosen

    def _module(self, op: str) -> Any:
        if is_script(op):
            from dispatcher.bench.script_rows import Script

            return Script(op, dict(self.sizes))
        return importlib.import_module(f"{self.package}.{op}")

    def ops(self) -> list[str]:
        modules = pkgutil.iter_modules(importlib.import_module(self.package).__path__)
        return sorted(module.name for module in modules if not module.name.startswith("_"))

    def _wants(self, label: str) -> bool:
        skipped = self.skip and re.search(self.skip, label, re.IGNORECASE)
        return bool(re.search(self.only or "", label, re.IGNORECASE)) and not skipped


def _sweep_row(sweep: Sweep, row: Row) -> Row:
    assert isinstance(row.ours, Ours)
    names = sorted(sweep.candidates, key=lambda name: name != sweep.current)
    first, *others = (replace(row.ours, name=name, variant=sweep.candidates[name]) for name in names)
    return replace(row, group=sweep.key, ours=first, peers=[*others, *row.peers])
