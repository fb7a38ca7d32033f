"""`@kernel`."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from dispatcher import Dispatcher, register_plugin, setup_dispatcher
from dispatcher.authoring.alternatives import MAX_COMBINATIONS, check_alternatives
from dispatcher.authoring.config import Definition, Extent, KernelConfig, counts, wanted
from dispatcher.authoring.op import KernelOp
from dispatcher.authoring.signature import parse_signature
from dispatcher.authoring.source import KernelSource, bare_name
from dispatcher.authoring.tiled import check_tiled
from dispatcher.authoring.variant import Source
from dispatcher.errors import InputError
from dispatcher.plugin import DATA_TYPES, Constant, DType, element_type, expect_sizes, hookimpl, nearest

_FUNCTION = re.compile(r"(::)?[A-Za-z_]\w*(::[A-Za-z_]\w*)*(<[\w\s,:<>*+-]*>)?", re.ASCII)
# A dispatcher's own keywords. An input of such a name gets an underscore.
_RESERVED = ("check", "seed")


def kernel(
    source: str | os.PathLike[str],
    *,
    signature: str,
    threads: Extent,
    grid: Extent,
    shared_bytes: Extent = 0,
    tiled: Sequence[str] = (),
    function: str | None = None,
    arguments: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    include_dirs: Sequence[str | os.PathLike[str]] = (),
    out_dtype: Any = None,
    out_sizes: Mapping[str, Callable[..., int]] | None = None,
    zero_outputs: bool = False,
    in_place: str | Sequence[str | None] | None = None,
    bound: Callable[..., Any] | None = None,
    flops: float | Callable[..., float] = 0,
    sample_sizes: Mapping[str, int] | Sequence[Mapping[str, int]] = (),
    sample_inputs: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], Dispatcher]:
    """Makes a dispatcher of the `__global__` function in `source` that has the decorated function's name.

    The decorated function is its reference, in NumPy. `signature` is a gufunc's, and names the sizes. The
    kernel takes the inputs, the outputs and the sizes, in that order. docs/kernel.md has the options.
    """
    _expect("constants", constants, Mapping | None, "a dict")
    _expect("out_sizes", out_sizes, Mapping | None, "a dict")
    _expect("sample_sizes", sample_sizes, Mapping | list | tuple, "a dict, or a list of them")
    _expect("zero_outputs", zero_outputs, bool, "True or False")
    _expect("flops", flops, Real | Callable, "a number, or a function of sizes")
    _expect("bound", bound, Callable | None, "a function of the inputs")
    _expect("sample_inputs", sample_inputs, Callable | None, "a function of rng and sizes")
    for label, names in {"constants": constants, "out_sizes": out_sizes}.items():
        for key in names or ():
            if not (isinstance(key, str) and key.isascii() and key.isidentifier()):
                raise InputError(f"{label} has the key {key!r}; expected a C++ name")
    input_axes, output_axes = parse_signature(signature)
    values = {name: _constants(name, value) for name, value in (constants or {}).items()}
    fixed = {name: each[0] for name, each in values.items()}
    named = [axis for axes in input_axes for axis in axes if isinstance(axis, str)]
    sizes = tuple(axis for axis in dict.fromkeys(named) if axis not in fixed)
    several = len(output_axes) > 1
    outputs = {f"out{index}" if several else "out": axes for index, axes in enumerate(output_axes)}
    if several and not isinstance(out_dtype, tuple | list):
        out_dtype = (out_dtype,) * len(outputs)
    dtypes = {name: _dtype("out_dtype", it) for name, it in _each("out_dtype", out_dtype, outputs).items()}
    overwritten = _each("in_place", in_place, outputs)
    cases = [sample_sizes] if isinstance(sample_sizes, Mapping) else sample_sizes
    folders = [include_dirs] if isinstance(include_dirs, str | os.PathLike) else include_dirs

    def decorate(reference: Callable[..., Any]) -> Dispatcher:
        _expect("the reference", reference, Callable, "a function")
        name = getattr(reference, "__name__", None) or bare_name(function or "")
        parameters = [word + "_" * (word in _RESERVED) for word in inspect.signature(reference).parameters]
        if len(parameters) != len(input_axes):
            raise InputError(f"{name} has {len(parameters)} parameters; its signature has {len(input_axes)}")
        if not _FUNCTION.fullmatch(function or name):
            raise InputError(f"function is {function or name!r}; expected a name such as 'ns::sum<256>'")
        home = getattr(inspect.unwrap(reference), "__code__", None)
        usual = [
            *parameters,
            *(word for word in outputs if word not in overwritten),
            *sizes,
            *(out_sizes or ()),
        ]
        own = Definition(
            name=name,
            source=KernelSource.of(source, function or name, home.co_filename if home else "", folders),
            reference=reference,
            inputs=dict(zip(parameters, input_axes, strict=True)),
            outputs=outputs,
            sizes=sizes,
            out_sizes=dict(out_sizes or {}),
            arguments=tuple(usual) if arguments is None else _words(arguments),
            threads=threads,
            grid=grid,
            shared_bytes=shared_bytes,
            tiled=_words(tiled),
            out_dtypes=dtypes,
            in_place=overwritten,
            zero_outputs=zero_outputs,
            constants=fixed,
            alternatives={name: each for name, each in values.items() if len(each) > 1},
            bound=bound,
            flops=flops,
            sample_sizes=tuple(map(dict, cases)),
            sample_inputs=sample_inputs,
        )
        _check_names(own)
        _check_functions(own)
        check_tiled(own)
        check_alternatives(own)
        return setup_dispatcher(KernelConfig(definition=own))

    return decorate


def _expect(label: str, value: Any, kind: Any, expected: str) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{label} is {value!r:.60}; expected {expected}")


def _words(arguments: Sequence[str]) -> tuple[str, ...]:
    words = re.findall(r"\w+", arguments) if isinstance(arguments, str) else arguments
    return tuple(word + "_" * (word in _RESERVED) for word in words)


def _each(label: str, value: Any, outputs: Mapping[str, Any]) -> dict[str, Any]:
    """An option with a value, or None, for each output."""
    values = value if isinstance(value, tuple | list) else (value,)
    if value is not None and len(values) != len(outputs):
        raise InputError(f"{label} has {len(values)} values; expected one for each of {', '.join(outputs)}")
    return {name: each for name, each in zip(outputs, values, strict=False) if each is not None}


def _dtype(label: str, value: Any) -> DType:
    """NumPy's or PyTorch's, or a name."""
    word = str(value).removeprefix("torch.")
    with suppress(TypeError):
        if value not in (float, int, "float", "int"):  # These have 32 bits in C++, and 64 in NumPy.
            return element_type(
                np.dtype(value if isinstance(value, type) else DATA_TYPES.get(word, word))
            ).dtype
    raise InputError(f"{label} is {value!r:.60}; expected a dtype such as np.float32")


def _constants(name: str, given: Any) -> tuple[Constant, ...]:
    listed = given if isinstance(given, list | tuple | range) else [given]
    if not 0 < len(listed) <= MAX_COMBINATIONS:
        raise InputError(f"the constant {name} has {len(listed)} values; expected 1 to {MAX_COMBINATIONS}")
    return tuple(_constant(name, value) for value in listed)


def _constant(name: str, value: Any) -> Constant:
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float) else _dtype(f"the constant {name}", value)


def _check_names(own: Definition) -> None:
    sizes = [*own.sizes, *own.out_sizes, *own.fixed_sizes]
    known = [*own.inputs, *own.outputs, *sizes]
    for word in known:
        if known.count(word) > 1:
            raise InputError(f"{own.name} has more than one input, output, size or constant called {word}")
    for axis in (axis for axes in (*own.inputs.values(), *own.outputs.values()) for axis in axes):
        if isinstance(axis, str) and axis not in sizes:
            raise InputError(
                f"no input gives the size {axis}; put it in out_sizes, or an integer in constants"
            )
    for case in own.sample_sizes:
        expect_sizes(own.name, case, own.sizes)
    for word in own.arguments:
        if word not in known:
            raise InputError(f"arguments has {word!r}{nearest(word, known)}")
    for name, axes in own.outputs.items():
        target = own.in_place.get(name)
        if target is None and name not in own.arguments:
            raise InputError(
                f"arguments lacks {name}; if the kernel overwrites an input, name that in in_place"
            )
        if target is not None and (not axes or own.inputs.get(target) != axes or name in own.out_dtypes):
            raise InputError(
                f"in_place has {target!r}; expected an input with the axes of {name}, and no out_dtype"
            )
    if own.zero_outputs and len(own.in_place) == len(own.outputs):
        raise InputError("zero_outputs has nothing to clear, since in_place names every output")


def _check_functions(own: Definition) -> None:
    """What would otherwise show only at the first call."""
    given = dict.fromkeys([*own.sizes, *own.fixed_sizes], 1)
    for name, size in own.out_sizes.items():
        if callable(size):
            wanted(name, size, given)
    if own.sample_inputs is not None:
        wanted("sample_inputs", own.sample_inputs, given | {"rng": None})
    for name in ("threads", "grid", "shared_bytes", "flops"):
        if callable(option := getattr(own, name)):
            wanted(name, option, {**given, **own.out_sizes})
        elif name != "flops":
            counts(name, option, given)


@hookimpl
def dispatcher_ops() -> list[KernelOp]:
    return [KernelOp()]


@hookimpl
def dispatcher_variants() -> list[Source]:
    return [Source()]


register_plugin(sys.modules[__name__])
