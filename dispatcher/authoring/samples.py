"""Inputs for a kernel whose author has given none."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import Field, create_model

from dispatcher.authoring.config import Definition, KernelConfig, evaluate
from dispatcher.authoring.hints import declared_types
from dispatcher.authoring.reference import gives_nan
from dispatcher.errors import InputError
from dispatcher.plugin import DType, Sizes, TensorSpec, is_float

# By the most axes that an input has: the last size of that input, and the first of the others.
_RAGGED = {1: (1000, 777), 2: (300, 37), 3: (70, 5)}
_LARGE_ELEMENTS = 2**24
_ROUND = "powers_of_two"
_Length: TypeAlias = Annotated[int, Field(ge=1, lt=2**40)]


def ragged_sizes(own: Definition) -> dict[str, int]:
    """No two are equal, so that a swap shows, and none fills a block or a tile."""
    widest = max(own.inputs.values(), key=len)
    long, short = _RAGGED[min(max(len(widest), 1), 3)]
    return {name: long if name == widest[-1] else short + 2 * index for index, name in enumerate(own.sizes)}


def large_sizes(own: Definition) -> dict[str, int]:
    """Enough to fill a GPU."""
    rank = max(map(len, (*own.inputs.values(), *own.outputs.values(), (1,))))
    return dict.fromkeys(own.sizes, round(_LARGE_ELEMENTS ** (1 / rank)))


class _KernelSizes(Sizes):
    def outline(self, config: KernelConfig, rng: np.random.Generator) -> dict[str, Any]:
        own = config.definition
        sizes, dtype = own.fixed_sizes | sizes_of(own, dict(self)), np.dtype(np.float32)
        return {
            name: TensorSpec.dense(name, own.shape(axes, sizes), dtype) if axes else 1
            for name, axes in own.inputs.items()
        }


def _field(own: Definition, size: str) -> str:
    """In lower case, as suites and commands write it, unless only its case tells it from another."""
    return size if sum(other.lower() == size.lower() for other in own.sizes) > 1 else size.lower()


@lru_cache(maxsize=32)
def sizes_type(own: Definition) -> type[Sizes]:
    defaults = ragged_sizes(own) | dict(own.sample_sizes[0] if own.sample_sizes else {})
    fields: dict[str, Any] = {_field(own, name): (_Length, size) for name, size in defaults.items()}
    fields |= {} if own.sample_sizes else {_ROUND: (bool, False)}
    model: type[Sizes] = create_model(own.name, __base__=_KernelSizes, **fields)
    return model


def sizes_of(own: Definition, typed: Mapping[str, Any]) -> dict[str, int]:
    """Every size, by the signature's name for it."""
    read = dict(sizes_type(own).read(KernelConfig(definition=own), typed))
    sizes = {name: read[_field(own, name)] for name in own.sizes}
    return {name: 1 << (size - 1).bit_length() for name, size in sizes.items()} if read.get(_ROUND) else sizes


def cases(own: Definition) -> dict[str, Mapping[str, Any]]:
    """What to validate, by a name for each. A random case draws the sizes that these leave open."""
    return {label(own.name, sizes_of(own, it)): it for it in own.sample_sizes or ({}, {_ROUND: True})}


def label(name: str, sizes: Mapping[str, int]) -> str:
    return f"{name} ({', '.join(f'{size}={value}' for size, value in sizes.items())})" if sizes else name


def sample_inputs(own: Definition, rng: np.random.Generator, typed: Mapping[str, Any]) -> dict[str, Any]:
    sizes = own.fixed_sizes | sizes_of(own, typed)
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
    drawn = {
        name: _draw(rng, shape, types.get(name, np.dtype(np.float32)), max(min(extents, default=2), 2))
        for name, shape in shapes.items()
    }
    for name, value in drawn.items() if gives_nan(own, drawn) else ():
        if shapes[name] and is_float(value.dtype):  # Logarithms and roots take these.
            drawn[name] = rng.uniform(0.05, 0.95, value.shape).astype(value.dtype)
    return drawn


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
