"""Hands the gradient that an op names to PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NoReturn, TypeAlias

import torch

from dispatcher import Dispatcher
from dispatcher.core.plugins.registry import registry
from dispatcher.errors import InputError, UnsupportedError
from dispatcher.plugin import Gradient
from dispatcher.support.forks import delays_forks

Launch: TypeAlias = Callable[[Dispatcher, Mapping[str, Any]], list[Any]]
"""Runs one call where no gradient is recorded, and gives its outputs."""
_is_batched = torch._C._functorch.is_legacy_batchedtensor


def needs_gradient(values: Iterable[Any]) -> bool:
    if torch.is_grad_enabled():
        for value in values:  # A generator would cost inference a microsecond.
            if getattr(value, "requires_grad", False):
                return True
    return False


def differentiated(
    launch: Launch, dispatcher: Dispatcher, arguments: Mapping[str, Any], deterministic: bool
) -> list[Any]:
    """The call's outputs, with its backward call recorded."""
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError("torch.func cannot differentiate these ops; use torch.autograd.grad")
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    wanted = tuple(name for name, tensor in tensors.items() if tensor.requires_grad)
    given = tuple(name for name, value in arguments.items() if name in tensors or value is not False)
    passes = _passes(dispatcher, given, wanted, deterministic or torch.are_deterministic_algorithms_enabled())
    others = {name: value for name, value in arguments.items() if name not in tensors}
    return list(_Forward.apply(launch, passes, others, tuple(tensors), *tensors.values()))


@dataclass(frozen=True)
class _Passes:
    forward: Dispatcher
    backward: Dispatcher
    gradient: Gradient
    deterministic: Callable[[], _Passes]


@lru_cache(maxsize=1024)
@delays_forks()
def _passes(
    dispatcher: Dispatcher, given: tuple[str, ...], wanted: tuple[str, ...], deterministic: bool
) -> _Passes:
    op, config = dispatcher.op, dispatcher.config
    in_place = any(op.overwrites(config, given))
    gradient = None if in_place else op.gradient(config, given, wanted, deterministic)
    missing = [name for name in wanted if gradient is None or name not in gradient.gives]
    if gradient is None or missing:
        raise no_gradient(missing[0], op.title(config) + " in place" * in_place)
    backward = gradient.config
    if isinstance(backward, Mapping):
        backward = config._related(registry().op(backward["op"]).config_type, backward)
    ordered = partial(_passes, dispatcher, given, wanted, True)
    if gradient.forward is not None:
        dispatcher = Dispatcher(gradient.forward, dispatcher._target, dispatcher._router.asked)
    return _Passes(dispatcher, Dispatcher(backward, dispatcher._target, None), gradient, ordered)


def no_gradient(name: str, op: str) -> InputError:
    return InputError(
        f"{name} requires a gradient, which {op} does not give; detach it, or call under torch.no_grad()"
    )


class _Forward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, launch: Launch, passes: _Passes, others: dict[str, Any], names: Sequence[str], *tensors: Any
    ) -> tuple[Any, ...]:
        gradient, arguments = passes.gradient, dict(zip(names, tensors, strict=True))
        outputs = launch(passes.forward, arguments | others)
        saved = {name: tensor for name, tensor in arguments.items() if name in gradient.arguments}
        saved |= zip(gradient.outputs, outputs, strict=False)
        ctx.save_for_backward(*saved.values())
        ctx.launch, ctx.passes, ctx.names, ctx.saved_names = launch, passes, names, tuple(saved)
        # PyTorch notices a write to a saved tensor, but not one to another library's array.
        ctx.others = {
            name: value.copy() if hasattr(value, "copy") else value
            for name, value in others.items()
            if name in gradient.arguments
        }
        return tuple(outputs[: len(gradient.incoming)])

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        gradient, tensors = ctx.passes.gradient, (*incoming, *ctx.saved_tensors)
        # PyTorch's own ops read that mode now, and it may have been set since the forward pass.
        passes = ctx.passes.deterministic() if torch.are_deterministic_algorithms_enabled() else ctx.passes
        if any(map(_is_batched, incoming)):
            raise UnsupportedError(
                "these ops take no batched gradients; expected is_grads_batched=False, or vectorize=False"
            )

        def compute() -> tuple[Any, ...]:
            arguments = dict(zip((*gradient.incoming, *ctx.saved_names), tensors, strict=True))
            return tuple(ctx.launch(passes.backward, arguments | ctx.others))

        results = _Backward.apply(compute, *tensors) if torch.is_grad_enabled() else compute()
        found = dict(zip(gradient.gives, results, strict=True))
        return None, None, None, None, *(found.get(name) for name in ctx.names)


class _Backward(torch.autograd.Function):  # type: ignore[misc]
    """Under `create_graph=True`. `once_differentiable` would silently take saved tensors for constants."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], tuple[Any, ...]], *_: Any) -> tuple[Any, ...]:
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "a second derivative was asked of one of dispatcher's ops, which give only the first; "
            "use PyTorch's own operations for that part of the model"
        )
