"""Registers custom ops, and says when a call may go around PyTorch's dispatcher.

`torch.library.custom_op` would cost each call about half as much again, import the compiler on the first, and
refuse a missing gradient only in the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad

from dispatcher.core.tensors.torch_tensors import redefines, subclass_refusal, tracing_test
from dispatcher.errors import InputError
from dispatcher.torch.autograd import needs_gradient

_LIBRARY = torch.library.Library("dispatcher", "FRAGMENT")
# Under torch.compile a module's buffer is of the last type.
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, torch.nn.Buffer)
_is_traced = tracing_test(torch)


def define(
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    differentiable: Callable[..., Any],
) -> Any:
    """`torch.ops.dispatcher.<name>`. `fake` makes outputs with the shapes and strides that `real` gives.

    `differentiable` takes the calls in which a tensor requires a gradient.
    """
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order))
    op = getattr(torch.ops.dispatcher, name).default

    def autograd(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(name, _listed(arguments))
        if torch.is_grad_enabled() and needs_gradient(_listed(arguments)):
            return differentiable(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, autograd, "Autograd")
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op


def define_composite(schema: str, body: Callable[..., Any]) -> Any:
    """An op that Dynamo records whole, and that its backend traces into."""
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, body, "CompositeImplicitAutograd")
    return attrgetter(name)(torch.ops.dispatcher)


def _listed(arguments: Iterable[Any]) -> Iterator[Any]:
    for value in arguments:
        yield from value if isinstance(value, list) else (value,)


def _refuse_tangents(op: str, values: Iterable[Any]) -> None:
    if any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in values):
        raise InputError(f"an input carries a forward-mode gradient, which {op} cannot pass on")


def refuse_opaque(arguments: Mapping[str, Any]) -> None:
    """A graph or a view would keep such a subclass's memory, and lose what its `__torch_function__` means.

    One with a `__torch_dispatch__`, as PyTorch's tracers have, is handed the custom op and decides itself.
    """
    for name, value in arguments.items():
        kind = type(value)
        if kind in _PLAIN_TENSORS or not isinstance(value, torch.Tensor):
            continue
        if redefines(kind, "__torch_function__", torch) and not redefines(kind, "__torch_dispatch__", torch):
            raise InputError(f"{name} {subclass_refusal(kind)}")


def is_plain_eager(tensor: Any) -> bool:
    """Whether nothing traces or transforms a call on `tensor`, so that it can skip the custom op's cost."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) not in _PLAIN_TENSORS
        or tensor.is_meta
        or forward_ad._current_level >= 0
        or _is_traced()
    )
