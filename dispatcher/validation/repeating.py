"""A fault once more: the command that repeats it, and the smallest case that has it."""

from __future__ import annotations

import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dispatcher.core.plugins.registry import registry
from dispatcher.support.json_values import jsonable
from dispatcher.validation.case import Case, set_fields, shown
from dispatcher.validation.fleet import Fleet
from dispatcher.validation.machine import Machine
from dispatcher.validation.pickling import pack
from dispatcher.validation.report import DeviceRecord, Outcome, Smallest
from dispatcher.validation.shrinking import shrink

_SHRUNK = ("failed", "error", "crashed")
"""Each trial of a hang would take the whole timeout."""


def command_for(
    arguments: list[str] | None, outcome: Outcome, devices: Mapping[str, DeviceRecord], options: Sequence[str]
) -> str | None:
    """`arguments` select the case."""
    if not arguments:
        return None
    # Another process may lack the plugin, and would then route to a variant that passes.
    if outcome.device and devices[outcome.device].arch:
        if outcome.variant:
            arguments = [*arguments, f"--variant={outcome.variant}"]
        elif registry().registered:
            return None
    return shlex.join(["dispatcher", "validate", *arguments, f"--target={outcome.target}", *options])


@dataclass(frozen=True)
class Shrinker:
    site: Machine | Fleet
    plugins: Sequence[object]
    seconds: float
    """For one fault."""
    options: Sequence[str]
    file: Path | None
    """The suite's."""

    def shrunk(self, case: Case, fault: Outcome, devices: Mapping[str, DeviceRecord]) -> Outcome:
        """The outcome with its `smallest`. That has the same status by the same variant, on that target."""
        if fault.status not in _SHRUNK:
            return fault
        subject = f"{case.name} on {fault.target}"
        if case.inputs is not None:
            self.site.notes.append(f"{subject} is not shrunk, as it has its own inputs.")
            return fault
        deadline, messages, is_late = time.monotonic() + self.seconds, {}, False

        def fails(smaller: Case) -> bool:
            nonlocal is_late
            if is_late := time.monotonic() > deadline:
                return False
            trial = pack(replace(smaller, diagnosed=False), self.plugins)
            outcome = self.site.run(trial, [fault.target])[0].outcomes[fault.target]
            messages[smaller.key] = outcome.message
            return outcome.status == fault.status

        routes = fault.device and devices[fault.device].arch
        least = shrink(replace(case, variant=fault.variant if routes else case.variant), fails)
        if is_late:
            self.site.notes.append(f"Shrinking {subject} was stopped after {self.seconds:g} s, the timeout.")
        text = replace(least, variant=None).as_suite()
        command = command_for([text] if text else None, fault, devices, self.options)
        if least.config.op == "kernel" and self.file is not None:
            where = f"{self.file.absolute()}:{registry().op('kernel').title(least.config)}"
            words = [*(f"--size={name}={size}" for name, size in least.sizes.items()), f"--seed={least.seed}"]
            command = shlex.join(["dispatcher", "run", where, *words, f"--target={fault.target}"])
        message = messages.get(least.key, fault.verdict)
        smallest = Smallest(shown(set_fields(least.config)), jsonable(least.sizes), message, command)
        return replace(fault, smallest=smallest)
