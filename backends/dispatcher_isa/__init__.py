"""The `isa` backend: compiles as `hip` would, and executes that machine code on the CPU."""

from __future__ import annotations

from dispatcher.plugin import Backend, hookimpl
from dispatcher_isa.backend import IsaBackend
from dispatcher_isa.counting import count_instructions
from dispatcher_isa.executable import Executable

__all__ = ["Executable", "count_instructions"]


@hookimpl
def dispatcher_backends() -> list[Backend]:
    return [IsaBackend()]
