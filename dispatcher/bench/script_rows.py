"""The rows of a Python file with `@kernel`s: those of its own `rows()`, or else one for each kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dispatcher.authoring import samples
from dispatcher.authoring.config import KernelConfig
from dispatcher.authoring.op import KernelOp
from dispatcher.authoring.scripts import kernels_in, run_script, split_name
from dispatcher.bench.calls import on_device
from dispatcher.bench.row import Arguments, Ours, Row
from dispatcher.core.call.request import Request
from dispatcher.core.call.samples import read_sizes, sample_inputs
from dispatcher.errors import InputError


@dataclass(frozen=True)
class Script:
    name: str
    sizes: Mapping[str, Any]

    def rows(self) -> Iterable[Row]:
        path, chosen = split_name(self.name)
        names = run_script(path)
        if chosen or self.sizes or not callable(names.get("rows")):
            return [self._row(config) for config in kernels_in(self.name, names)]
        rows = list(names["rows"]())
        if not rows or not all(isinstance(row, Row) for row in rows):
            raise InputError(
                f"the rows() of {path} gives {rows!r:.60}; expected the Rows of dispatcher.bench.row"
            )
        return rows

    def _row(self, config: KernelConfig) -> Row:
        own, op = config.definition, KernelOp()
        sizes = samples.sizes_of(
            own, read_sizes(config, samples.large_sizes(own)) | read_sizes(config, self.sizes)
        )
        drawn = sample_inputs(config, sizes, 0)
        work = op.work(Request(op, config, (), drawn, None).call)

        def inputs() -> Arguments:
            return {name: on_device(value) for name, value in drawn.items()}

        if own.in_place:
            raise InputError(
                f"{own.name} works in place, so a timed output could not be checked; time it with run"
            )
        return Row(own.name, samples.label(own.name, sizes), Ours(config), inputs, (), work.flops, work.bytes)
