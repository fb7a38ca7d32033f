"""A NumPy gufunc signature, such as `(m,k),(k,n)->(m,n)`."""

from __future__ import annotations

import re
from typing import TypeAlias

from dispatcher.errors import InputError

Axes: TypeAlias = tuple[str | int, ...]

_AXIS = r"(?:[A-Za-z]\w*|\d+)"
_OPERAND = rf"\((?:{_AXIS}(?:,{_AXIS})*,?)?\)"
_SIDE = rf"{_OPERAND}(?:,{_OPERAND})*"


def parse_signature(text: str) -> tuple[list[Axes], list[Axes]]:
    """The axes of each input, and of each output."""
    match = re.fullmatch(f"({_SIDE})->({_SIDE})", "".join(str(text).split()), re.ASCII)
    if not match:
        raise InputError(f"signature is {text!r}; expected one such as '(m,k),(k,n)->(m,n)'")
    inputs, outputs = ([_axes(part) for part in re.findall(_OPERAND, side)] for side in match.groups())
    return inputs, outputs


def _axes(operand: str) -> Axes:
    return tuple(int(word) if word.isdigit() else word for word in re.findall(r"\w+", operand))
