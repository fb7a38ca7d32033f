"""The stand-ins that a function is called with. Their operators record nodes, by NumPy's rules of types."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any, NoReturn

import numpy as np

from dispatcher.plugin import REAL_TYPES
from dispatcher.tracing.graph import Graph, Kind, Node, Untraceable

FUNCTIONS = (
    "reduce, sum, dot, max, min, mean, size, where, maximum, minimum, abs, exp, fast_exp, log, sqrt, rsqrt, "
    "tanh, sigmoid"
)
USE_FN = f"use operators and dispatcher.fn ({FUNCTIONS})"
_CAPTURED = (
    "a captured tensor cannot be traced; only captured numbers can. "
    "Make it a parameter of the function and pass it with the call, or compute its values in the function"
)
_NO_SEQUENCE = (
    "a traced value cannot be indexed, iterated over or used with @; write fn.where, fn.sum or fn.reduce"
)
_MAX_INTEGER_POWER = 64


def constant(graph: Graph, value: Any) -> Traced:
    if isinstance(value, bool | np.bool_):
        return Traced(graph, Node("constant", "bool", data=repr(int(value))))
    if isinstance(value, Integral):
        if not -(2**63) < int(value) < 2**63:
            raise Untraceable("an integer does not fit 64 bits; write it as a float")
        return Traced(graph, Node("constant", "int", data=repr(int(value))))
    if isinstance(value, REAL_TYPES):
        return Traced(graph, Node("constant", "float", data=repr(float(value))))
    if hasattr(value, "shape") or hasattr(value, "__dlpack__") or isinstance(value, list | tuple):
        raise Untraceable(_CAPTURED)
    raise Untraceable(f"{value!r:.60} is not a number")


def lift(*values: Any) -> list[Traced]:
    """All of them in the graph of the traced ones among them."""
    graph = next(value.graph for value in values if isinstance(value, Traced))
    if any(isinstance(value, Traced) and value.graph is not graph for value in values):
        raise Untraceable("a value was kept from another traced function; compute it in this one")
    return [value if isinstance(value, Traced) else constant(graph, value) for value in values]


def record(op: str, kind: Kind, *args: Traced) -> Traced:
    return Traced(args[0].graph, Node(op, kind, tuple(arg.index for arg in args)))


def convert(value: Traced, kind: Kind) -> Traced:
    if value.node.kind == kind:
        return value
    if value.node.op == "constant":
        return constant(value.graph, float(value.node.number) if kind == "float" else int(value.node.number))
    return record("convert", kind, value)


def promote(*values: Any) -> list[Traced]:
    """All of them in the widest of their kinds."""
    lifted = lift(*values)
    kind = max((value.node.kind for value in lifted), key=("bool", "int", "float").index)
    return [convert(value, kind) for value in lifted]


def arithmetic(op: str, *values: Any) -> Traced:
    args = promote(*values)
    if args[0].node.kind != "bool":
        return record(op, args[0].node.kind, *args)
    if op in ("mul", "min", "max"):
        return record("or" if op == "max" else "and", "bool", *args)
    raise Untraceable("arithmetic on conditions alone is ambiguous; use & | ~, or fn.where(condition, 1, 0)")


def real(op: str, *values: Any) -> Traced:
    return record(op, "float", *(convert(value, "float") for value in lift(*values)))


def select(condition: Any, then: Any, otherwise: Any) -> Traced:
    test, *branches = lift(condition, then, otherwise)
    if test.node.kind != "bool":
        raise Untraceable("fn.where takes a condition first; write a comparison, such as `x != 0`")
    branches = promote(*branches)
    return record("where", branches[0].node.kind, test, *branches)


def _integer_division(op: str, a: Any, b: Any) -> Traced:
    a, b = promote(a, b)
    if a.node.kind != "int":
        raise Untraceable("// and % take integers; use / for other values")
    if b.node.op == "constant" and b.node.number == 0:
        raise Untraceable("integer division by zero")
    return record(op, "int", a, b)


def _bitwise(op: str, *values: Any) -> Traced:
    args = promote(*values)
    if args[0].node.kind == "float":
        raise Untraceable(
            "& | ^ ~ take conditions or integers; put comparisons in brackets: (a < b) & (c < d)"
        )
    return record(op, args[0].node.kind, *args)


def _power(a: Any, b: Any) -> Traced:
    base, exponent = lift(a, b)
    known = exponent.node.number if exponent.node.op == "constant" else None
    if "float" not in (base.node.kind, exponent.node.kind):
        if known is None or not 0 <= known <= _MAX_INTEGER_POWER:
            raise Untraceable(
                "this power of integers need not be an integer; make one a float, as in 2.0 ** h"
            )
        return _repeated_product(base, int(known))
    base = convert(base, "float")
    match known:  # The cases that NumPy sets apart too.
        case 2:
            return real("mul", base, base)
        case -1:
            return real("div", 1.0, base)
        case 0.5:
            return real("sqrt", base)
    return real("pow", base, exponent)


def _repeated_product(base: Traced, count: int) -> Traced:
    if count == 0:
        return select(base == 0, 1, 1)  # Not a constant: where the base varies along the row, so must this.
    if count == 1:
        return base
    root = _repeated_product(base, count // 2)
    product: Traced = root * root * base if count % 2 else root * root
    return product


def _shift_factor(value: Traced, count: Any) -> int:
    if value.node.kind != "int" or not isinstance(count, Integral) or not 0 <= int(count) < 63:
        raise Untraceable("<< and >> take an integer and a fixed count from 0 to 62; use * and // otherwise")
    return 1 << int(count)


def _both_ways(build: Callable[..., Traced], *op: str) -> tuple[Any, Any]:
    return (lambda a, b: build(*op, a, b)), (lambda a, b: build(*op, b, a))


def _compare(op: str, a: Any, b: Any) -> Traced:
    return record(op, "bool", *promote(a, b))


def _refusal(reason: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Untraceable(reason)

    return refuse


class Traced:
    """A value of the function that is being traced."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph, self.node, self.index = graph, node, graph.add(node)

    __add__, __radd__ = _both_ways(arithmetic, "add")
    __sub__, __rsub__ = _both_ways(arithmetic, "sub")
    __mul__, __rmul__ = _both_ways(arithmetic, "mul")
    __truediv__, __rtruediv__ = _both_ways(real, "div")
    __floordiv__, __rfloordiv__ = _both_ways(_integer_division, "floordiv")
    __mod__, __rmod__ = _both_ways(_integer_division, "mod")
    __pow__, __rpow__ = _both_ways(_power)
    __and__, __rand__ = _both_ways(_bitwise, "and")
    __or__, __ror__ = _both_ways(_bitwise, "or")
    __xor__, __rxor__ = _both_ways(_bitwise, "xor")
    __lt__, __gt__ = _both_ways(_compare, "lt")
    __le__, __ge__ = _both_ways(_compare, "le")

    def __eq__(self, other: object) -> Any:
        return _compare("eq", self, other)

    def __ne__(self, other: object) -> Any:
        return ~_compare("eq", self, other)

    def __lshift__(self, count: Any) -> Traced:
        return arithmetic("mul", self, _shift_factor(self, count))

    def __rshift__(self, count: Any) -> Traced:
        return _integer_division("floordiv", self, _shift_factor(self, count))

    def __invert__(self) -> Traced:
        return _bitwise("not", self)

    def __neg__(self) -> Traced:
        return arithmetic("neg", self)

    def __pos__(self) -> Traced:
        return self

    def __abs__(self) -> Traced:
        return arithmetic("abs", self)

    def __repr__(self) -> str:
        return f"<traced {self.node.kind}>"

    __bool__ = _refusal(
        "Python cannot branch on a traced value (if, and, or, not, min, max, a < b < c); "
        "write fn.where(condition, a, b), & | ~, fn.minimum or fn.maximum"
    )
    __float__ = __int__ = __round__ = __floor__ = __ceil__ = __trunc__ = _refusal(
        f"a traced value is no Python number, so math, float, int and round cannot take it; {USE_FN}"
    )
    __index__ = _refusal(f"a traced value cannot be an index or a count, and {_CAPTURED}")
    __array__ = _refusal(f"NumPy cannot take a traced value, be it as an index; {USE_FN}. Also, {_CAPTURED}")
    __len__ = _refusal("a traced value has no len(); write fn.size(x)")
    __iter__ = __setitem__ = __matmul__ = __rmatmul__ = _refusal(_NO_SEQUENCE)

    def __getitem__(self, key: Any) -> Traced:
        """A tensor stands for its `load` with no index yet, so `t[b][i]` is `t[b, i]`."""
        if self.node.op != "load":
            raise Untraceable(_NO_SEQUENCE)
        _, *indices = lift(self, *(key if isinstance(key, tuple) else (key,)))
        for index in indices:
            if index.node.kind != "int" or (index.node.op == "constant" and index.node.number < 0):
                raise Untraceable("a tensor takes an integer for each axis, which counts from 0")
        args = (*self.node.args, *(index.index for index in indices))
        return Traced(self.graph, Node("load", self.node.kind, args))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Traced:
        # An operator with a NumPy scalar on its left arrives here, the scalar at times as an array.
        is_operator = ufunc.__name__ in _REFLECTED and method == "__call__"
        if is_operator and isinstance(inputs[0], np.generic | np.ndarray):
            result: Traced = getattr(self, _REFLECTED[ufunc.__name__])(np.asarray(inputs[0])[()])
            return result
        raise _foreign_call("np", ufunc.__name__)

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        raise _foreign_call("np", function.__name__)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        if any(type(arg).__name__ in ("Tensor", "Parameter") for arg in args):
            raise Untraceable(_CAPTURED)
        raise _foreign_call("torch", function.__name__)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise Untraceable(f"a traced value has no .{name}; {_advice('size' if name == 'shape' else name)}")


_REFLECTED = {
    "add": "__radd__", "subtract": "__rsub__", "multiply": "__rmul__", "divide": "__rtruediv__",
    "floor_divide": "__rfloordiv__", "remainder": "__rmod__", "power": "__rpow__", "bitwise_and": "__rand__",
    "bitwise_or": "__ror__", "bitwise_xor": "__rxor__", "less": "__gt__", "less_equal": "__ge__",
    "greater": "__lt__", "greater_equal": "__le__", "equal": "__eq__", "not_equal": "__ne__",
}  # fmt: skip


def _advice(name: str) -> str:
    name = {"absolute": "abs", "amax": "max", "amin": "min"}.get(name, name)
    return f"write fn.{name}(...)" if name in FUNCTIONS.split(", ") else USE_FN


def _foreign_call(module: str, name: str) -> Untraceable:
    return Untraceable(f"{module}.{name} cannot be traced; {_advice(name)}")
