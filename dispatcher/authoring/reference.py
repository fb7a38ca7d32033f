"""Runs a user's NumPy function, and estimates how far from it a correct kernel may be."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from dispatcher.authoring.config import Definition
from dispatcher.errors import InputError
from dispatcher.plugin import Array, Expected, TensorSpec, is_float, rounding_bound, unit_roundoff

_TRIALS = 3
_ROUNDINGS = 16


def expected_outputs(
    own: Definition, inputs: Mapping[str, Any], outputs: Mapping[str, TensorSpec]
) -> Iterator[Expected]:
    given = [inputs[name] for name in own.inputs]
    values = _evaluate(own.reference, list(map(_widened, given)), outputs)
    if own.bound is not None:
        errors = _evaluate(own.bound, list(map(_widened, given)), outputs)
    else:
        rng = np.random.default_rng(0)
        trials = [
            _evaluate(own.reference, [_moved(it, rng) for it in given], outputs) for _ in range(_TRIALS)
        ]
        changes = [np.abs(np.array(moved) - value) for value, *moved in zip(values, *trials, strict=True)]
        errors = [_ROUNDINGS * (np.nan_to_num(it).max(0) + np.nan_to_num(it).mean()) for it in changes]
    for (name, spec), value, error in zip(outputs.items(), values, errors, strict=True):
        bound = rounding_bound(value, error, spec.dtype) if is_float(spec.dtype) else np.full(spec.shape, 0.5)
        yield Expected(name, (...,), value, bound)


def _evaluate(
    function: Callable[..., Any], inputs: list[Any], outputs: Mapping[str, TensorSpec]
) -> list[Array]:
    with np.errstate(all="ignore"):
        answer = function(*inputs)
    arrays = [np.asarray(part, np.float64) for part in (answer if len(outputs) > 1 else (answer,))]
    shapes, wanted = [array.shape for array in arrays], [spec.shape for spec in outputs.values()]
    if shapes != wanted:
        raise InputError(f"{function.__name__} returns the shapes {shapes}; its signature says {wanted}")
    return arrays


def _widened(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return value.astype(np.float64 if is_float(value.dtype) else np.int64)


def _moved(value: Any, rng: np.random.Generator) -> Any:
    """By one rounding of the arithmetic, which is float32's or finer."""
    if not isinstance(value, np.ndarray) or not is_float(value.dtype):
        return _widened(value)
    step = min(unit_roundoff(value.dtype), 2.0**-24)
    return _widened(value) * (1 + 2 * step * rng.choice((-1, 1), value.shape))
