"""Turns a Python function into an expression graph, and that into C++ and into an error bound."""

from dispatcher.tracing import fn
from dispatcher.tracing.element import ElementFunction, trace_element_function

__all__ = ["ElementFunction", "fn", "trace_element_function"]
