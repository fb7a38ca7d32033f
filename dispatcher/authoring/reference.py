"""Runs a user's NumPy function, and estimates how far from it a correct kernel may be.

The estimate has two measured factors. An element's *reach* is how far it moves, for each unit by which the
inputs move at random. The *depth* is how many inputs make one output, and so how long its sums are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np

from dispatcher.authoring.config import Definition, raised_by
from dispatcher.errors import InputError
from dispatcher.plugin import Array, Expected, TensorSpec, is_float, rounding_bound, unit_roundoff

_TRIALS = 3
_STEP = 2.0**-40
"""Far below a rounding of float32, so that only an exact tie crosses a step of the function."""
_FACTORS = 1 + _STEP * np.outer((-1, 1), np.linspace(0.4, 1.2, 128)).ravel()
"""Of many sizes, so that two equal terms seldom cancel."""
_JUMP = 2.0**26
"""No float32 kernel has a digit left where the reach is so much more than the values."""
_DEEPEST = 2**16
"""No kernel adds more than about so many terms one after another."""
_LONG_ROW, _SMALLEST_ROW = 32, 2.0**-12
_EXACT = {
    "maximum",
    "minimum",
    "fmax",
    "fmin",
    "clip",
    "negative",
    "absolute",
    "floor",
    "ceil",
    "rint",
    "trunc",
}
_PERIODIC = (np.sin, np.cos, np.tan, np.exp)


def expected_outputs(
    own: Definition, inputs: Mapping[str, Any], outputs: Mapping[str, TensorSpec]
) -> Iterator[Expected]:
    given = [inputs[name] for name in own.inputs]
    answers = _answers(own.reference, given, outputs, _widened)
    values = list(map(_exact, answers))
    errors: Sequence[Array | float] = [0.0] * len(outputs)
    if own.bound is not None:
        errors = list(map(_exact, _answers(own.bound, given, outputs, _widened, broadcast=True)))
        if any(np.any(np.less(error, 0)) for error in errors):
            raise InputError(f"the bound of {own.name} is negative; expected the largest absolute error")
    elif any(is_float(spec.dtype) for spec in outputs.values()):
        errors = _estimate(own.reference, given, outputs, values)
    for (name, spec), answer, value, error in zip(outputs.items(), answers, values, errors, strict=True):
        if rounds := is_float(spec.dtype):
            value = value.astype(np.float64, copy=False)
            if is_float(answer.dtype) and answer.itemsize < 8:  # The function has rounded too.
                error = rounding_bound(value, error, answer.dtype)
            bound = np.nan_to_num(rounding_bound(value, error, spec.dtype), nan=0, posinf=np.inf)
        else:
            bound = np.broadcast_to(error if own.bound else 0.0, spec.shape)
        # Outside the function's domain any kernel gives NaN, even one that writes nothing.
        if np.isnan(value).all() and all(np.isfinite(np.float64(each)).all() for each in given):
            bound = np.full(spec.shape, np.inf)
        yield Expected(name, (...,), value, bound, estimated=rounds and own.bound is None)


def gives_nan(own: Definition, inputs: Mapping[str, Any]) -> bool:
    with suppress(Exception), np.errstate(all="ignore"):  # The check will tell of an error.
        answer = own.reference(*map(_widened, inputs.values()))
        return any(np.isnan(part).any() for part in (answer if len(own.outputs) > 1 else (answer,)))
    return False


def _estimate(
    reference: Callable[..., Any], given: list[Any], outputs: Mapping[str, TensorSpec], values: list[Array]
) -> list[Array]:
    read = [value.dtype for value in given if isinstance(value, np.ndarray) and is_float(value.dtype)]
    # A kernel that reads and writes 16 bits may round a few of its intermediate results so, but not each one.
    narrow = {spec.dtype for spec in outputs.values() if spec.dtype.itemsize == 2 and spec.dtype in read}
    with np.errstate(all="ignore"):
        try:
            reaches = _reaches(reference, given, outputs, values, in_steps=not narrow)
        except InputError:  # It may call a library that takes no subclass.
            reaches = _reaches(reference, given, outputs, values, in_steps=False)
        errors, depths = [], _depths(reference, given, outputs, values)
        for reach, depth, spec in zip(reaches, depths, outputs.values(), strict=True):
            unit = 2.0**-53 if all(dtype == np.float64 for dtype in (*read, spec.dtype)) else 2.0**-24
            more = 2 * unit_roundoff(spec.dtype) if spec.dtype in narrow else 0
            errors.append(((16 + 8 * math.sqrt(min(depth, _DEEPEST))) * unit + more) * reach)
    return errors


def _reaches(
    reference: Callable[..., Any],
    given: list[Any],
    outputs: Mapping[str, TensorSpec],
    values: list[Array],
    in_steps: bool,
) -> list[Array]:
    """With `in_steps`, the result of each step moves too, so that a formula's own cancellation shows."""
    rng = np.random.default_rng(0)

    class Shaky(np.ndarray):
        def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
            if "out" in options:
                options["out"] = tuple(map(bare, options["out"]))
            result = getattr(ufunc, method)(*map(bare, inputs), **options)
            if getattr(result, "dtype", None) is not np.dtype(np.float64):
                return result
            result = np.asarray(result)
            if ufunc.__name__ not in _EXACT:
                result *= _factors(rng, result.shape)
            return result.view(Shaky)

    def bare(value: Any) -> Any:
        return value.view(np.ndarray) if isinstance(value, Shaky) else value

    def moved(value: Any) -> Any:
        wide = _widened(value)
        wide = wide * _factors(rng, np.shape(wide)) if np.asarray(wide).dtype.kind == "f" else wide
        return wide.view(Shaky) if in_steps and np.ndim(wide) and wide.dtype.kind == "f" else wide

    reaches, shaky = [np.zeros(value.shape) for value in values], _with_moved_angles(reference)
    for _ in range(_TRIALS):
        for reach, value, new in zip(reaches, values, _answers(shaky, given, outputs, moved), strict=True):
            np.fmax(reach, _distance(new, value) / _STEP, out=reach)
    return list(map(_smoothed, reaches, values))


def _smoothed(reach: Array, value: Array) -> Array:
    """At least the value itself, plus what is usual: a few trials may cancel by chance."""
    size = np.where(np.isfinite(value), np.abs(value.astype(np.float64)), 0.0)
    reach = np.where(reach < _JUMP * np.maximum(size, _usual(size)), np.maximum(reach, size), size)
    usual: Any = _usual(reach)
    if reach.ndim > 1 and reach.shape[-1] >= _LONG_ROW:  # A row of small values must not hide behind others.
        usual = np.clip(reach.mean(axis=-1, keepdims=True), usual * _SMALLEST_ROW, usual)
    smoothed: Array = reach + usual
    return smoothed


def _usual(sizes: Array) -> float:
    some = sizes.ravel()[:: sizes.size // 2**16 | 1]
    return float(np.median(some[some > 0])) if some.any() else 0.0


def _depths(
    reference: Callable[..., Any], given: list[Any], outputs: Mapping[str, TensorSpec], values: list[Array]
) -> list[float]:
    """From how many outputs follow one element of the largest input."""
    tensors = [value for value in given if isinstance(value, np.ndarray) and value.size]
    largest = max(tensors, key=np.size, default=None)
    if largest is None:
        return [1] * len(values)
    if not is_float(largest.dtype):  # Quantized weights, or indices, which cannot be moved.
        return [largest.shape[-1]] * len(values)

    def nudged(value: Any) -> Any:
        wide = _widened(value)
        if value is largest:
            places = [0, wide.size // 2]
            wide.flat[places] += 2.0**-20 * (1 + np.abs(wide.flat[places]))
        return wide

    pairs = zip(_answers(reference, given, outputs, nudged), values, strict=True)
    # A mask may hide both places.
    followers = [np.count_nonzero(_distance(new, old) > 0) or 2 for new, old in pairs]
    return [count * largest.size / max(value.size, 1) for count, value in zip(followers, values, strict=True)]


def _distance(answer: Array, value: Array) -> Array:
    distance: Array = np.abs(answer.astype(np.float64, copy=False) - value)
    return distance


def _factors(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
    return _FACTORS[rng.integers(0, len(_FACTORS), shape, np.uint8)]


def _with_moved_angles(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy whose `np.sin` and its kin move their argument.

    A large angle, as RoPE's, loses digits to its own rounding, and may be made from no float input at all.
    """
    if not isinstance(function, FunctionType):
        return function
    home, names = function.__globals__, dict[str, Any]()

    class Numpy:
        def __getattr__(self, name: str) -> Any:
            return swapped(getattr(np, name))

    def swapped(value: Any) -> Any:
        if any(value is each for each in _PERIODIC):
            return lambda angle, *rest, **options: value(np.multiply(angle, 1 + 3 * _STEP), *rest, **options)
        if isinstance(value, FunctionType) and value.__globals__ is home:
            copy = FunctionType(value.__code__, names, value.__name__, value.__defaults__, value.__closure__)
            copy.__kwdefaults__ = value.__kwdefaults__
            return copy
        return Numpy() if value is np else value

    names.update({name: swapped(value) for name, value in home.copy().items()})
    shaky: Callable[..., Any] = swapped(function)
    return shaky


def _answers(
    function: Callable[..., Any],
    given: list[Any],
    outputs: Mapping[str, TensorSpec],
    prepare: Callable[[Any], Any],
    broadcast: bool = False,
) -> list[Array]:
    name = getattr(function, "__name__", "the function")
    inputs = list(map(prepare, given))
    try:
        with np.errstate(all="ignore"):
            answer = function(*inputs)
    except MemoryError:
        raise
    except Exception as error:
        raise raised_by(name, error) from error
    parts = answer if len(outputs) > 1 and isinstance(answer, tuple | list) else (answer,)
    if len(parts) != len(outputs):
        raise InputError(f"{name} returns {len(parts)} results; its signature has {len(outputs)}")
    arrays = []
    for part, (output, spec) in zip(parts, outputs.items(), strict=True):
        array = np.asarray(None)
        with suppress(ValueError):  # It is ragged.
            array = np.asarray(part)
        if array.dtype.kind not in "biu" and not is_float(array.dtype):
            raise InputError(f"{name} returns {part!r:.60} for {output}; expected real numbers")
        with suppress(ValueError):
            array = np.broadcast_to(array, spec.shape) if broadcast else array
        if array.shape != spec.shape:
            raise InputError(f"{name} returns the shape {array.shape} for {output}; expected {spec.shape}")
        arrays.append(array)
    return arrays


def _exact(answer: Array) -> Array:
    return answer if answer.dtype in (np.int64, np.uint64) else answer.astype(np.float64, copy=False)


def _widened(value: Any) -> Any:
    """A copy, which the function may change."""
    if not isinstance(value, np.ndarray):
        return value
    whole = value.dtype if value.dtype in (bool, np.uint64) else np.int64
    return value.astype(np.float64 if is_float(value.dtype) else whole, order="C")
