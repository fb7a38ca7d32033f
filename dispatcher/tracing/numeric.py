"""What each operation means, in float64 and int64 NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.tracing.graph import Node

_DTYPES = {"float": np.float64, "int": np.int64, "bool": np.bool_}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "fusable_mul": np.multiply, "div": np.divide,
    "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "neg": np.negative, "abs": np.abs,
    "max": np.maximum, "min": np.minimum, "exp": np.exp, "fast_exp": np.exp, "log": np.log, "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x), "tanh": np.tanh, "where": np.where, "lt": np.less, "le": np.less_equal,
    "eq": np.equal, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
}  # fmt: skip
_OVER_ROW = {"sum": np.add, "max_of": np.maximum, "min_of": np.minimum}
IDENTITIES = {"sum": 0.0, "max_of": -np.inf, "min_of": np.inf}


def apply(op: str, *args: Any) -> Any:
    """An element-wise operation, or a reduction other than `reduce`."""
    if op in _OVER_ROW:
        return _OVER_ROW[op].reduce(args[0], axis=-1, keepdims=True, initial=IDENTITIES[op])
    return np.int64(np.shape(args[0])[-1]) if op == "size" else _FUNCTIONS[op](*args)


def step(node: Node, args: list[Any]) -> Any:
    """The value of any node but a parameter or a `reduce`."""
    if node.op in ("constant", "convert"):
        return np.asarray(args[0] if args else node.number, _DTYPES[node.kind])
    if node.op == "outside":
        outside = (args[1] < 0) | (args[1] >= args[0].shape[node.data])
        return outside if outside.any() else np.False_  # Which spares its users an axis.
    if node.op == "load":
        tensor, *indices = args
        return widened(
            tensor[tuple(np.clip(at, 0, n - 1) for at, n in zip(indices, tensor.shape, strict=True))]
        )
    return apply(node.op, *args)


def floats(value: Any) -> NDArray[np.float64]:
    return np.asarray(value, np.float64)


def widened(value: Any) -> NDArray[Any]:
    """In 64 bits, unless it is a condition."""
    array = np.asarray(value)
    if array.dtype == np.bool_:
        return array
    return array.astype(np.int64 if array.dtype.kind in "iu" else np.float64, copy=False)


def fold(values: NDArray[Any], combine: Callable[[Any, Any], Any], identity: float) -> NDArray[Any]:
    """Combines the last axis along a tree. It stays, with one element."""
    if values.shape[-1] == 0:
        return np.full((*values.shape[:-1], 1), identity)
    while values.shape[-1] > 1:
        paired = values.shape[-1] // 2 * 2
        left, right, odd = values[..., 0:paired:2], values[..., 1:paired:2], values[..., paired:]
        merged, _ = np.broadcast_arrays(combine(left, right), left)
        values = np.concatenate([merged, np.broadcast_to(odd, (*merged.shape[:-1], odd.shape[-1]))], axis=-1)
    return values
