"""Registers forward-only custom ops, and says when a call may go around PyTorch's dispatcher.

`torch.library.custom_op` would cost each call about half as much again, import the compiler on the first, and
refuse a gradient only in the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad

from dispatcher.core.tensors.torch_tensors import redefines, subclass_refusal, tracing_test
from dispatcher.errors import InputError

_LIBRARY = torch.library.Library("dispatcher", "FRAGMENT")
# Under torch.compile a module's buffer is of the last type.
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, torch.nn.Buffer)
_is_traced = tracing_test(torch)


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`torch.ops.dispatcher.<name>`. `fake` makes outputs with the shapes and strides that `real` gives."""
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order))
    op = getattr(torch.ops.dispatcher, name).default
    parameters = [argument.name for argument in op._schema.arguments]

    def forward_only(*arguments: Any) -> Any:
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:
            _refuse_gradients(name, zip(parameters, arguments, strict=False))
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, forward_only, "Autograd")
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op


def define_composite(schema: str, body: Callable[..., Any]) -> Any:
    """An overload, `name.overload(...)`, that Dynamo records whole, and that its backend traces into."""
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, body, "CompositeImplicitAutograd")
    return attrgetter(name)(torch.ops.dispatcher)


def _refuse_gradients(op: str, arguments: Iterable[tuple[str, Any]]) -> None:
    for name, value in arguments:
        if isinstance(value, list):
            _refuse_gradients(op, (("an input", item) for item in value))
        elif isinstance(value, torch.Tensor):
            if value.requires_grad and torch.is_grad_enabled():
                raise InputError(
                    f"{name} requires a gradient, and {op} is forward only; "
                    "call under torch.no_grad(), or detach it"
                )
            if forward_ad.unpack_dual(value).tangent is not None:
                raise InputError(f"{name} carries a forward-mode gradient, which {op} cannot pass on")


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
