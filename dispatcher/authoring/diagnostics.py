"""Cuts a compiler's log down to what a kernel's author can mend."""

from __future__ import annotations

import itertools
import re

from dispatcher.authoring.config import Definition
from dispatcher.authoring.source import bare_name
from dispatcher.errors import CompileError, InputError

_ERROR = re.compile(r".*?[:(]\d+[:)].*\berror\b", re.IGNORECASE)
_INCLUDED_FROM = re.compile(r"(In file included|\s+) from .*:\d+[,:]$")
_WRAPPER = re.compile(r"(\S*/)?(cuda/entry\.cpp|cuda/arguments\.h|kd_user\.h)")


class ArgumentError(InputError, CompileError):
    """The compiler has found that a call does not fit the kernel's parameters."""


def explain(own: Definition, log: str) -> CompileError:
    lines = [line for line in log.split("\n") if not _INCLUDED_FROM.match(line)]
    first = next((number for number, line in enumerate(lines) if _ERROR.match(line)), None)
    if first is None or "KD_KERNEL" in "".join(lines[first : first + 2]):  # As for too much shared memory.
        return CompileError(log)
    if not _WRAPPER.match(lines[first]):  # A fault in the user's file causes more in the wrapper.
        rest = itertools.takewhile(lambda line: not _WRAPPER.match(line), lines[first:])
        shown = [line for line in lines[:first] if not _WRAPPER.match(line)]
        return CompileError("\n".join([*shown, *rest]).rstrip())
    name, pieces = bare_name(own.source.function), own.source.read().code.pieces
    for piece in pieces:
        if not piece.is_closed:
            return CompileError(f"{piece.place}: a brace that opens from here on is never closed")
    heads = "".join(
        f"\n  {piece.place}: {' '.join(piece.code.partition('{')[0].split())}"
        for piece in pieces
        if name in piece.names and piece.is_function
    )
    if problem := re.search(r'[@?]kernel: ([^"]*)\.', lines[first]):  # NVRTC shows no @.
        return ArgumentError(f"{name}: {problem[1]}{heads}")
    return ArgumentError(
        f"{name} cannot be called with ({', '.join(own.arguments)}){heads}\n"
        "arguments= gives another list, and function= a namespace or a template's arguments. "
        "The compiler says:\n" + "\n".join(lines[first : first + 12])
    )
