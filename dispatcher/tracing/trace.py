"""Calls a function on stand-ins, and turns what goes wrong into an error that names the user's line."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dispatcher.errors import InputError
from dispatcher.tracing.graph import Graph, Kind, Node, Untraceable
from dispatcher.tracing.values import USE_FN, Traced, constant, convert

_OWN_FOLDER = Path(__file__).parent
_LIBRARIES = {"numpy", "torch", "cupy"}


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def user_line(frames: Sequence[traceback.FrameSummary]) -> str:
    """The innermost frame that is neither the tracer's nor an array library's, or "" if there is none."""
    for frame in reversed(frames):
        path = Path(frame.filename)
        in_library = any(part in _LIBRARIES for part in path.parts[:-1]) and "site-packages" in path.parts
        if path.parent != _OWN_FOLDER and not in_library:
            return f"{path}:{frame.lineno}" + (f", `{frame.line}`" if frame.line else "")
    return ""


def _definition_line(function: Callable[..., Any]) -> str:
    code = getattr(function, "__code__", None)
    return user_line([traceback.FrameSummary(code.co_filename, code.co_firstlineno, "")]) if code else ""


def refusal(function: Callable[..., Any], place: str, reason: object) -> InputError:
    place = place or _definition_line(function)
    at = f" at {place}" if place else ""
    return InputError(f"cannot trace {name_of(function)}{at}: {reason}")


def _call(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Passes the arguments in order, and by name only those that the function takes no other way."""
    parameters = inspect.signature(function).parameters
    named = {name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY}
    positional = (value for name, value in arguments.items() if name not in named)
    return function(*positional, **{name: value for name, value in arguments.items() if name in named})


def trace(
    function: Callable[..., Any],
    parameters: Mapping[str, Kind],
    result: Kind,
    has_row: bool = False,
    tensors: Mapping[str, Kind] | None = None,
) -> tuple[Graph, tuple[int, ...]]:
    """The function's graph, whose first nodes are its parameters, and its results. Raises `InputError`.

    A function of a row may return a tuple. `tensors` are further parameters, with their elements' kinds.
    """
    graph = Graph(has_row)
    try:
        inputs = {name: Traced(graph, Node("input", kind, data=name)) for name, kind in parameters.items()}
        whole = {name: graph.add(Node("input", "tensor", data=name)) for name in tensors or {}}
        inputs |= {
            name: Traced(graph, Node("load", kind, (whole[name],))) for name, kind in (tensors or {}).items()
        }
        returned = _call(function, inputs)
        if isinstance(returned, tuple) and len(returned) == 1:  # `(y,) = f(x)` would take a row.
            raise Untraceable("it returns a tuple of one value; return the value itself")
        values = returned if has_row and isinstance(returned, tuple) and returned else (returned,)
        return graph, tuple(_result(graph, value, result).index for value in values)
    except Exception as error:
        place = user_line(traceback.extract_tb(error.__traceback__))
        if isinstance(error, Untraceable):
            raise refusal(function, place, error) from None
        advice = USE_FN if place else f"it must take ({', '.join(parameters)}) and {USE_FN}"
        raise refusal(function, place, f"{type(error).__name__}: {error}; {advice}") from error


def _result(graph: Graph, value: Any, kind: Kind) -> Traced:
    if value is None or isinstance(value, tuple | list | dict):
        advice = "return one value" + ", or a flat tuple of them" * graph.has_row
        raise Untraceable(f"it returns {'None' if value is None else 'several values'}; {advice}")
    traced = value if isinstance(value, Traced) else constant(graph, value)
    if traced.graph is not graph:
        raise Untraceable("it returns a value that was kept from another trace")
    if kind == "bool" and traced.node.kind != "bool":
        raise Untraceable("it returns a number; return a condition, such as `j <= i`")
    if kind != "bool" and traced.node.kind == "bool":
        raise Untraceable("it returns a condition; return a number, such as fn.where(condition, 1.0, 0.0)")
    return convert(traced, kind)
