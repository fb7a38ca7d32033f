"""`@kernel`."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dispatcher.authoring.config import Definition, Extent, KernelConfig
from dispatcher.authoring.op import KernelOp
from dispatcher.authoring.signature import parse_signature
from dispatcher.authoring.source import KernelSource
from dispatcher.authoring.variant import Source
from dispatcher.core.call.dispatcher import Dispatcher, setup_dispatcher
from dispatcher.core.plugins.registry import register_plugin
from dispatcher.errors import InputError
from dispatcher.plugin import Constant, hookimpl, nearest


def kernel(
    source: str | os.PathLike[str],
    *,
    signature: str,
    threads: Extent,
    grid: Extent,
    shared_bytes: Extent = 0,
    arguments: Sequence[str] | None = None,
    out_dtype: Any = None,
    zero_outputs: bool = False,
    constants: Mapping[str, Constant] | None = None,
    bound: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], Dispatcher]:
    """Makes a dispatcher of the `__global__` function in `source` that has the decorated function's name.

    The decorated function is its reference, in NumPy. `signature` is a gufunc's, and names the sizes.
    """
    input_axes, output_axes = parse_signature(signature)
    fixed = dict(constants or {})
    named = [axis for axes in input_axes for axis in axes if isinstance(axis, str)]
    sizes = [axis for axis in dict.fromkeys(named) if axis not in fixed]
    for axis in (axis for axes in output_axes for axis in axes if isinstance(axis, str)):
        if axis not in sizes and axis not in fixed:
            raise InputError(f"an output has the size {axis}, which no input and no constant gives")
    several = len(output_axes) > 1
    outputs = {f"out{index}" if several else "out": axes for index, axes in enumerate(output_axes)}
    dtypes = out_dtype if isinstance(out_dtype, tuple | list) else (out_dtype,) * len(outputs)

    def decorate(reference: Callable[..., Any]) -> Dispatcher:
        name, parameters = reference.__name__, list(inspect.signature(reference).parameters)
        if len(parameters) != len(input_axes):
            raise InputError(f"{name} has {len(parameters)} parameters; its signature has {len(input_axes)}")
        known = [*parameters, *outputs, *sizes]
        for word in known:
            if known.count(word) > 1:
                raise InputError(f"{name} has more than one input, output or size called {word}")
        for word in arguments or ():
            if word not in known:
                raise InputError(f"arguments has {word!r}{nearest(word, known)}")
        definition = Definition(
            name=name,
            source=KernelSource.of(source, name, reference.__code__.co_filename),
            reference=reference,
            inputs=dict(zip(parameters, input_axes, strict=True)),
            outputs=outputs,
            arguments=tuple(known if arguments is None else arguments),
            threads=threads,
            grid=grid,
            shared_bytes=shared_bytes,
            out_dtypes=None if out_dtype is None else tuple(map(np.dtype, dtypes)),
            zero_outputs=zero_outputs,
            constants=fixed,
            bound=bound,
        )
        return setup_dispatcher(KernelConfig(definition=definition))

    return decorate


@hookimpl
def dispatcher_ops() -> list[KernelOp]:
    return [KernelOp()]


@hookimpl
def dispatcher_variants() -> list[Source]:
    return [Source()]


register_plugin(sys.modules[__name__])
