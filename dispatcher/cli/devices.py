"""`dispatcher devices`."""

from __future__ import annotations

import textwrap
from typing import Any

from dispatcher.cli.common import Json, print_json, say
from dispatcher.core.backend import Backend, KernelDevice
from dispatcher.core.output import jsonable
from dispatcher.core.registry import registry


def command(as_json: Json = False) -> None:
    """List backends, devices and compilers. For each one missing: why, and the fix."""
    found = registry()
    ranked = sorted(found.backends.values(), key=lambda backend: (-backend.priority, backend.name))
    backends = [_survey(backend) for backend in ranked]
    if as_json:
        print_json({"backends": backends, "ops": sorted(found.ops), "plugin_failures": found.failures})
        return
    for backend in backends:
        _show(backend)
    say(f"ops: {', '.join(sorted(found.ops))}")
    for failure in found.failures:
        say(f"The plugin {failure.plugin!r} is not loaded: {failure.cause}", "red")


def _survey(backend: Backend) -> dict[str, Any]:
    report: dict[str, Any] = {
        "name": backend.name,
        "devices": [],
        "compilers": [],
        "problem": None,
        "fix": None,
    }
    try:
        status = registry().backend(backend.name).status()
        report |= {"compilers": list(status.compilers), "problem": status.problem, "fix": status.fix}
        for device in status.devices:
            runs_kernels = device if isinstance(device, KernelDevice) else None
            report["devices"].append(
                {
                    "target": device.target,
                    "name": device.name,
                    "emulated": device.emulated,
                    "arch": runs_kernels and runs_kernels.arch.name,
                    "memory_bytes": runs_kernels and runs_kernels.memory_bytes,
                    "details": jsonable(device.details),
                }
            )
    except Exception as error:  # One broken backend must not hide the others.
        report["problem"] = f"{type(error).__name__}: {error}"
    return report


def _show(backend: dict[str, Any]) -> None:
    say(backend["name"], "bold")
    emulated = [device["target"] for device in backend["devices"] if device["emulated"]]
    if emulated:
        lines = textwrap.wrap(
            ", ".join(emulated), 86, initial_indent="  emulated:  ", subsequent_indent=" " * 13
        )
        say("\n".join(lines), "green")
    for device in backend["devices"]:
        if not device["emulated"]:
            memory = device["memory_bytes"] and f"{device['memory_bytes'] / 2**30:.0f} GiB"
            details = [f"{name} {value}" for name, value in device["details"].items()]
            facts = ", ".join(fact for fact in (device["name"], device["arch"], memory, *details) if fact)
            say(f"  {device['target']:<10} {facts}", "green")
    if backend["problem"]:
        say(f"  no device: {backend['problem']}", "yellow")
    if backend["fix"]:
        say(f"  fix:       {backend['fix']}")
    if backend["compilers"]:
        say(f"  compilers: {', '.join(backend['compilers'])}")
