"""What is compiled into a reduction's kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import field_serializer, field_validator, model_validator

from dispatcher.ops.reduce.presets import PRESETS
from dispatcher.plugin import OpConfig
from dispatcher.tracing.row import RowFunction, trace_row_function
from dispatcher.tracing.trace import name_of, refusal

MAX_OUTPUTS = 8
_RESERVED = ("out", "check", "seed")


class RowConfig(OpConfig):
    """What both passes take."""

    data_type: Literal["fp16", "bf16", "fp32"] = "fp16"
    function: Literal["softmax", "log_softmax", "rmsnorm", "add_rmsnorm", "layernorm"] | Callable[..., Any]
    """A preset, or a Python function written with operators and `dispatcher.fn`. It is traced here, once."""

    @field_validator("function", mode="before")
    @classmethod
    def _refuse_other_values(cls, value: object) -> object:
        if not (isinstance(value, str) or callable(value)):
            raise ValueError(f"got {value!r:.60}; expected a Python function or one of: {', '.join(PRESETS)}")
        return value

    @field_serializer("function", when_used="json")
    def _show(self, function: str | Callable[..., Any]) -> str:
        return function if isinstance(function, str) else f"<Python function {name_of(function)}>"

    @model_validator(mode="after")
    def _trace(self) -> Self:
        traced(self)
        return self


class ReduceConfig(RowConfig):
    """Applies a function of one row to every row of a tensor. A row is the last axis."""

    op: Literal["reduce"] = "reduce"


def traced(config: RowConfig) -> RowFunction:
    """The config's function as it was when the config was made."""
    function = PRESETS[config.function] if isinstance(config.function, str) else config.function
    return config._traced("function", function, _trace_function)


def numbered(name: str, count: int) -> tuple[str, ...]:
    """A name for each of a function's results."""
    return (name,) if count == 1 else tuple(f"{name}{number}" for number in range(count))


def _trace_function(function: Callable[..., Any]) -> RowFunction:
    row_function = trace_row_function(function)
    if (count := len(row_function.roots)) > MAX_OUTPUTS:
        raise refusal(function, "", f"it returns {count} values; the limit is {MAX_OUTPUTS}")
    for name in row_function.parameters:
        if name in (*_RESERVED, *numbered("out", count)):
            raise ValueError(f"{name_of(function)} has a parameter {name!r}, as run() has; rename it")
    return row_function
