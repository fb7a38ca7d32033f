"""Every op's two custom ops: one that gives fresh outputs, and one that writes in place."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn

import torch

from dispatcher import Dispatcher, Packed
from dispatcher.core.plugins.registry import registry
from dispatcher.core.tensors.torch_tensors import numpy_dtype
from dispatcher.errors import UnsupportedError
from dispatcher.plugin import Output, Symbolic, TensorSpec
from dispatcher.torch.autograd import differentiated, needs_gradient, no_gradient
from dispatcher.torch.custom_op import define, define_composite, is_plain_eager
from dispatcher.torch.graph_values import (
    SIGNATURE,
    dispatcher_of,
    flattened,
    floats_in_tensors,
    key_of,
    unflattened,
)

FRESH = "-"
"""Among the names of the overwritten arguments, stands for an output that overwrites none."""


class GraphOp:
    """A custom op whose schema ends in `SIGNATURE`.

    PyTorch compiles a graph for each value of a custom op's floats, so symbolic ones travel in tensors.
    A CUDA graph would replay the value that it saw first on the host, so there a scalar moves to the device.
    """

    def __init__(self, schema: str, *bodies: Callable[..., Any]) -> None:
        """`bodies` are those of `define`."""
        self.op = define(schema, *bodies)
        twin = schema.replace("(", ".symbolic(", 1).replace("float[]", "Scalar[]")
        self._twin = define_composite(twin, self._with_open_scalars)

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from torch.fx.experimental.symbolic_shapes import has_static_value

            on_host = any(tensor.is_cpu and not tensor.ndim for tensor in arguments[-3])
            if on_host or not all(has_static_value(value) for value in arguments[-1]):
                return self._twin(*arguments)
        return self.op(*arguments)

    def _with_open_scalars(self, *arguments: Any) -> Any:
        from torch._inductor import config as inductor

        *leading, config, names, tensors, integers, floats = arguments
        written = _overwritten(*leading) if leading else {}
        if inductor.triton.cudagraphs:
            homes = [tensor.device for tensor in (*tensors, *written.values()) if not tensor.is_cpu]
            tensors = [tensor.to(homes[0]) if homes and not tensor.ndim else tensor for tensor in tensors]
        elif any(isinstance(value, torch.SymFloat) for value in floats) and not needs_gradient(tensors):
            flat = floats_in_tensors(names, tensors, integers, floats)
            if _unread_outputs(config, written | unflattened(*flat, traced=True)) is not None:
                return self.op(*leading, config, *flat)
        return self.op(*leading, config, names, tensors, integers, [float(value) for value in floats])


def custom_ops(op: str) -> tuple[GraphOp, GraphOp]:
    """`torch.ops.dispatcher.<op>` and `.<op>_`, with the name made an identifier."""
    name = re.sub(r"\W", "_", op, flags=re.ASCII).strip("_")
    return _define_pair(name if name[:1].isalpha() else f"op{name}")


@cache
def _define_pair(name: str) -> tuple[GraphOp, GraphOp]:
    functional = GraphOp(f"{name}({SIGNATURE}) -> Tensor[]", _run, _fake, _differentiable)
    schema = f"{name}_(Tensor(a!)[] outputs, str overwritten, {SIGNATURE}) -> ()"
    return functional, GraphOp(schema, _run_in_place, _fake_in_place, _refuse_in_place)


def call(dispatcher: Dispatcher, arguments: Mapping[str, Any], deterministic: bool = False) -> list[Any]:
    """A call that overwrites nothing, for autograd and for any tracer but Dynamo. No argument is None."""
    if needs_gradient(arguments.values()):
        return differentiated(_launch, dispatcher, arguments, deterministic)
    return _launch(dispatcher, arguments)


def draw_seed(like: Any) -> Any:
    """From PyTorch's generator, on the device, so that checkpointing repeats it and a replay renews it."""
    return torch.randint(2**63 - 1, (), device=like.device)


def _launch(dispatcher: Dispatcher, arguments: Mapping[str, Any]) -> list[Any]:
    if is_plain_eager(next(value for value in arguments.values() if isinstance(value, torch.Tensor))):
        return _call(dispatcher, arguments)
    functional, _ = custom_ops(dispatcher.config.op)
    return list(functional(key_of(dispatcher), *flattened(arguments)))


def _differentiable(config: str, *flat: Any) -> list[Any]:
    return differentiated(_launch, dispatcher_of(config), unflattened(*flat), deterministic=False)


def _refuse_in_place(*_: Any) -> NoReturn:
    raise no_gradient("an input", "a call in place")


def _call(dispatcher: Dispatcher, arguments: Mapping[str, Any]) -> list[Any]:
    outputs = dispatcher(**arguments)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def _run(config: str, *flat: Any) -> list[Any]:
    return _call(dispatcher_of(config), unflattened(*flat))


def _fake(config: str, *flat: Any) -> list[Any]:
    arguments = unflattened(*flat, traced=True)
    outputs = _outputs(config, arguments)
    _expect_declared(config, outputs, [FRESH] * len(outputs))
    return _allocated(outputs, arguments)


def _run_in_place(outputs: Sequence[Any], overwritten: str, config: str, *flat: Any) -> None:
    results = _call(dispatcher_of(config), _overwritten(outputs, overwritten) | unflattened(*flat))
    for output, result in zip(outputs, results, strict=True):
        if result is not output:
            output.copy_(result)


def _fake_in_place(outputs: Sequence[Any], overwritten: str, config: str, *flat: Any) -> None:
    arguments = _overwritten(outputs, overwritten) | unflattened(*flat, traced=True)
    _expect_declared(config, _outputs(config, arguments), overwritten.split())


def _fresh_outputs(config: str, *flat: Any, traced: bool = False) -> list[Any]:
    arguments = unflattened(*flat, traced=traced)
    return _allocated([output for output in _outputs(config, arguments) if not output.in_place], arguments)


def _overwritten(outputs: Sequence[Any], names: str) -> dict[str, Any]:
    return {name: output for name, output in zip(names.split(), outputs, strict=True) if name != FRESH}


def _outputs(config: str, arguments: Mapping[str, Any]) -> list[Output]:
    return _unread_outputs(config, arguments) or _asked(config, arguments, _real)


def _unread_outputs(config: str, arguments: Mapping[str, Any]) -> list[Output] | None:
    """None if the op reads a symbolic number. Any other error comes again with the real ones."""
    with suppress(Exception):
        return _asked(config, arguments, lambda _: Symbolic())
    return None


def _asked(config: str, arguments: Mapping[str, Any], number: Callable[[Any], Any]) -> list[Output]:
    dispatcher = dispatcher_of(config)
    described = {
        name: number(value) if isinstance(value, torch.SymInt | torch.SymFloat) else _described(name, value)
        for name, value in arguments.items()
    }
    for name in dispatcher.op.scalars(dispatcher.config).keys() & described.keys():
        if not getattr(described[name], "shape", ()):  # No output depends on it, and the real call checks it.
            described[name] = Symbolic()
    return list(dispatcher.op.symbolic_outputs(dispatcher.config, described).values())


def _expect_declared(config: str, outputs: Sequence[Output], declared: list[str]) -> None:
    """A write that the graph does not know of would give wrong answers silently."""
    if [output.in_place or FRESH for output in outputs] != declared:
        raise UnsupportedError(
            f"the outputs of {dispatcher_of(config).op.name} overwrite "
            f"{[output.in_place for output in outputs]}; a graph needs its Op.overwrites to say the same"
        )


def _allocated(outputs: Sequence[Output], arguments: Mapping[str, Any]) -> list[Any]:
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    like = next((tensor for tensor in tensors if tensor.ndim), tensors[0])  # A scalar may be on the host.
    return [like.new_empty(output.shape, dtype=getattr(torch, output.dtype.name)) for output in outputs]


def _described(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return TensorSpec(name, tuple(value.shape), value.stride(), numpy_dtype(name, value.dtype))
    if isinstance(value, Packed):
        return replace(_described(name, value.data), packing=value.tag)
    return value


def _real(value: Any) -> Any:
    """Ties the graph to its present value."""
    return int(value) if isinstance(value, torch.SymInt) else float(value)


FRESH_OUTPUTS = GraphOp(
    f"_fresh_outputs({SIGNATURE}) -> Tensor[]",
    _fresh_outputs,
    partial(_fresh_outputs, traced=True),
    _refuse_in_place,
)
"""Unwritten tensors for the outputs that overwrite no argument."""

for _op in registry().ops:  # A saved program is loaded before any `Operator` is made.
    custom_ops(_op)
