"""The user's `score_mod` and `mask_mod`, traced once for each config."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Literal

from dispatcher.errors import InputError

if TYPE_CHECKING:
    from dispatcher.ops.fmha.config import FmhaKernelConfig
    from dispatcher.tracing import ElementFunction

# By identity, because two equal configs may hold one function whose captured numbers changed in between.
_traced: dict[tuple[int, str], ElementFunction] = {}


def score_function(config: FmhaKernelConfig) -> ElementFunction | None:
    return _trace(config, "score_mod")


def mask_function(config: FmhaKernelConfig) -> ElementFunction | None:
    return _trace(config, "mask_mod")


def _trace(config: FmhaKernelConfig, field: str) -> ElementFunction | None:
    function = getattr(config, field)
    if function is None:
        return None
    key = (id(config), field)
    if key not in _traced:
        from dispatcher.tracing import trace_element_function

        indices: dict[str, Literal["float", "int"]] = dict.fromkeys("bhij", "int")
        try:
            if field == "score_mod":
                _traced[key] = trace_element_function(function, {"score": "float", **indices}, "float")
            else:
                _traced[key] = trace_element_function(function, indices, "bool")
        except InputError as error:
            raise InputError(f"{field}: {error}") from error
        weakref.finalize(config, _traced.pop, key, None)
    return _traced[key]
