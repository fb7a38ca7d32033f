"""Every op's two custom ops: one that gives fresh outputs, and one that writes in place."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from dispatcher import Packed
from dispatcher.core.expect import SymbolicInteger
from dispatcher.core.registry import registry
from dispatcher.core.request import Tensors
from dispatcher.core.tensors.torch_tensors import numpy_dtype
from dispatcher.errors import InputError, UnsupportedError
from dispatcher.plugin import Output, TensorSpec
from dispatcher.torch.custom_op import define
from dispatcher.torch.graph_values import SIGNATURE, dispatcher_of, unflattened

FRESH = "-"
"""Among the names of the overwritten arguments, stands for an output that overwrites none."""

SymbolicInteger.register(torch.SymInt)


def custom_ops(op: str) -> tuple[Any, Any]:
    """`torch.ops.dispatcher.<op>` and `.<op>_`, with the name made an identifier."""
    name = re.sub(r"\W", "_", op, flags=re.ASCII).strip("_")
    return _define_pair(name if name[:1].isalpha() else f"op{name}")


@cache
def _define_pair(name: str) -> tuple[Any, Any]:
    functional = define(f"{name}({SIGNATURE}) -> Tensor[]", _run, _fake)
    schema = f"{name}_(Tensor(a!)[] outputs, str overwritten, {SIGNATURE}) -> ()"
    return functional, define(schema, _run_in_place, _fake_in_place)


def _call(config: str, arguments: Mapping[str, Any]) -> list[Any]:
    outputs = dispatcher_of(config)(**arguments)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def _run(config: str, *flat: Any) -> list[Any]:
    return _call(config, unflattened(*flat))


def _fake(config: str, *flat: Any) -> list[Any]:
    arguments = unflattened(*flat)
    outputs = _outputs(config, arguments)
    _expect_declared(config, outputs, [FRESH] * len(outputs))
    return _allocated(outputs, arguments)


def _run_in_place(outputs: Sequence[Any], overwritten: str, config: str, *flat: Any) -> None:
    results = _call(config, _overwritten(outputs, overwritten) | unflattened(*flat))
    for output, result in zip(outputs, results, strict=True):
        if result is not output:
            output.copy_(result)


def _fake_in_place(outputs: Sequence[Any], overwritten: str, config: str, *flat: Any) -> None:
    arguments = _overwritten(outputs, overwritten) | unflattened(*flat)
    _expect_declared(config, _outputs(config, arguments), overwritten.split())


def _fresh_outputs(config: str, *flat: Any) -> list[Any]:
    arguments = unflattened(*flat)
    return _allocated([output for output in _outputs(config, arguments) if not output.in_place], arguments)


def _overwritten(outputs: Sequence[Any], names: str) -> dict[str, Any]:
    return {name: output for name, output in zip(names.split(), outputs, strict=True) if name != FRESH}


def _outputs(config: str, arguments: Mapping[str, Any]) -> list[Output]:
    dispatcher = dispatcher_of(config)
    described = {name: _described(name, value) for name, value in arguments.items()}
    try:
        outputs = dispatcher.op.symbolic_outputs(dispatcher.config, described)
    except (InputError, TypeError):  # It may want real numbers, which tie the graph to their values.
        real = {name: _real(value) for name, value in described.items()}
        outputs = dispatcher.op.symbolic_outputs(dispatcher.config, real)
    return list(outputs.values())


def _expect_declared(config: str, outputs: Sequence[Output], declared: list[str]) -> None:
    """A write that the graph does not know of would give wrong answers silently."""
    if [output.in_place or FRESH for output in outputs] != declared:
        raise UnsupportedError(
            f"the outputs of {dispatcher_of(config).op.name} overwrite "
            f"{[output.in_place for output in outputs]}; a graph needs its Op.overwrites to say the same"
        )


def _allocated(outputs: Sequence[Output], arguments: Mapping[str, Any]) -> list[Any]:
    like = next(value for value in arguments.values() if isinstance(value, torch.Tensor))
    return [like.new_empty(output.shape, dtype=getattr(torch, output.dtype.name)) for output in outputs]


def _described(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return TensorSpec(name, tuple(value.shape), value.stride(), numpy_dtype(name, value.dtype))
    if isinstance(value, Packed):
        return Tensors([name], [value]).described[name]
    return value


def _real(value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value


FRESH_OUTPUTS = define(f"_fresh_outputs({SIGNATURE}) -> Tensor[]", _fresh_outputs, _fresh_outputs)
"""Unwritten tensors for the outputs that overwrite no argument."""

for _op in registry().ops:  # A saved program is loaded before any `Operator` is made.
    custom_ops(_op)
