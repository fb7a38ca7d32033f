"""Inputs for a kernel whose author has given none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dispatcher.authoring.config import Definition, evaluate
from dispatcher.authoring.hints import declared_types
from dispatcher.errors import InputError
from dispatcher.plugin import DType, expect_integer, expect_sizes, is_float

# By the most axes that an input has: the last size of that input, and the first of the others.
_RAGGED = {1: (1000, 777), 2: (300, 37), 3: (70, 5)}
_LARGE_ELEMENTS = 2**24


def ragged_sizes(own: Definition) -> dict[str, int]:
    """No two are equal, so that a swap shows, and none fills a block or a tile."""
    widest = max(own.inputs.values(), key=len)
    long, short = _RAGGED[min(max(len(widest), 1), 3)]
    return {name: long if name == widest[-1] else short + 2 * index for index, name in enumerate(own.sizes)}


def round_sizes(own: Definition) -> dict[str, int]:
    return {name: 1 << size.bit_length() for name, size in ragged_sizes(own).items()}


def large_sizes(own: Definition) -> dict[str, int]:
    """Enough to fill a GPU."""
    rank = max(map(len, (*own.inputs.values(), *own.outputs.values(), (1,))))
    return dict.fromkeys(own.sizes, round(_LARGE_ELEMENTS ** (1 / rank)))


def cases(own: Definition) -> dict[str, dict[str, int]]:
    """The sizes to validate, by a name for each set."""
    chosen = [ragged_sizes(own) | dict(sizes) for sizes in own.sample_sizes]
    return {label(own.name, sizes): sizes for sizes in chosen or (ragged_sizes(own), round_sizes(own))}


def label(name: str, sizes: Mapping[str, int]) -> str:
    return f"{name} ({', '.join(f'{size}={value}' for size, value in sizes.items())})" if sizes else name


def read_sizes(own: Definition, typed: Mapping[str, Any]) -> dict[str, int]:
    """Suites and commands write sizes in lower case."""
    spelt = {name.lower(): name for name in own.sizes}
    given = {name if name in own.sizes else spelt.get(name, name): value for name, value in typed.items()}
    expect_sizes(own.name, given, own.sizes)
    return {name: expect_integer(given, name, 0, 2**62) for name in given}


def sample_inputs(own: Definition, rng: np.random.Generator, typed: Mapping[str, Any]) -> dict[str, Any]:
    sizes = own.fixed_sizes | next(iter(cases(own).values())) | read_sizes(own, typed)
    if own.sample_inputs is not None:
        values = evaluate("sample_inputs", own.sample_inputs, sizes | {"rng": rng})
        values = values if isinstance(values, tuple | list) else (values,)
        if len(values) != len(own.inputs):
            raise InputError(f"sample_inputs gives {len(values)} values; expected {', '.join(own.inputs)}")
        return dict(zip(own.inputs, values, strict=True))
    types = declared_types(own)
    shapes = {name: own.shape(axes, sizes) for name, axes in own.inputs.items()}
    extents = [extent for shape in shapes.values() for extent in shape]
    extents += [axis for axes in own.outputs.values() for axis in axes if isinstance(axis, int)]
    return {
        name: _draw(rng, shape, types.get(name, np.dtype(np.float32)), max(min(extents, default=2), 2))
        for name, shape in shapes.items()
    }


def _draw(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType, shortest: int) -> Any:
    if not shape:
        return rng.uniform(0.5, 1.5) if is_float(dtype) else dtype.kind == "b" or 3
    if is_float(dtype):
        return rng.standard_normal(shape, np.float64 if dtype == np.float64 else np.float32).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.itemsize == 1:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.integers(0, min(shortest, 1000), shape, dtype)  # They may be indices.
