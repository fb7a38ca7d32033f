"""`dispatcher devices`."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

from dispatcher.cli.common import Json, print_json, say

if TYPE_CHECKING:
    from dispatcher.core.contract.backend import Device


def command(as_json: Json = False) -> None:
    """List backends, devices and compilers. For each one missing: why, and the fix."""
    from dispatcher.core.plugins.registry import registry

    found = registry()
    backends = [_survey(name) for name in found.ranked_backends()]
    if as_json:
        print_json({"backends": backends, "ops": sorted(found.ops), "plugin_failures": found.failures})
        return
    for backend in backends:
        _show(backend)
    say(f"ops: {', '.join(sorted(found.ops))}")
    for failure in found.failures:
        say(f"The plugin {failure.plugin!r} is not loaded: {failure.cause}", "red")


def _survey(name: str) -> dict[str, Any]:
    from dispatcher.core.contract.backend import BackendStatus
    from dispatcher.core.plugins.registry import registry

    try:
        status = registry().backend(name).status()
        devices = [_describe(device) for device in status.devices]
    except Exception as error:  # One broken backend must not hide the others.
        status, devices = BackendStatus(problem=f"{type(error).__name__}: {error}"), []
    return {
        "name": name,
        "devices": devices,
        "compilers": list(status.compilers),
        "problem": status.problem,
        "fix": status.fix,
        "left_out": list(status.left_out),
    }


def _describe(device: Device) -> dict[str, Any]:
    from dispatcher.core.contract.backend import KernelDevice

    return {
        "target": device.target,
        "name": device.name,
        "emulated": device.emulated,
        "arch": device.arch.name if isinstance(device, KernelDevice) else None,
        "memory_bytes": device.memory_bytes if isinstance(device, KernelDevice) else None,
        "details": dict(device.details),
    }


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
    for cause in backend["left_out"]:
        say(f"  unusable:  {cause}", "yellow")
    if backend["problem"]:
        say(f"  no device: {backend['problem']}", "yellow")
    if backend["fix"]:
        say(f"  fix:       {backend['fix']}")
    if backend["compilers"]:
        say(f"  compilers: {', '.join(backend['compilers'])}")
