"""The user's `score_mod` and `mask_mod`, traced once for each config."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from dispatcher.errors import InputError

if TYPE_CHECKING:
    from dispatcher.ops.common.attention.config import AttentionConfig
    from dispatcher.tracing import ElementFunction


def score_function(config: AttentionConfig) -> ElementFunction | None:
    return _traced(config, "score_mod")


def mask_function(config: AttentionConfig) -> ElementFunction | None:
    return _traced(config, "mask_mod")


def _traced(config: AttentionConfig, field: str) -> ElementFunction | None:
    function = getattr(config, field)
    return None if function is None else config._traced(field, function, partial(_trace, field))


def _trace(field: str, function: Callable[..., Any]) -> ElementFunction:
    from dispatcher.tracing import trace_element_function

    indices: dict[str, Literal["float", "int"]] = dict.fromkeys("bhij", "int")
    try:
        if field == "score_mod":
            return trace_element_function(function, {"score": "float", **indices}, "float")
        return trace_element_function(function, indices, "bool")
    except InputError as error:
        raise InputError(f"{field}: {error}") from error
