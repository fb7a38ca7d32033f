"""Any config as a callable that PyTorch can trace and differentiate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dispatcher import Dispatcher, FmhaKernelConfig, Packed
from dispatcher.core.call.request import by_name
from dispatcher.core.config.loading import load_config
from dispatcher.errors import InputError
from dispatcher.torch.autograd import needs_gradient
from dispatcher.torch.custom_op import is_plain_eager, refuse_opaque
from dispatcher.torch.graph_ops import FRESH, FRESH_OUTPUTS, call, custom_ops, draw_seed
from dispatcher.torch.graph_values import dispatcher_of, flattened, register_dispatcher

_HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_is_autocast, _has_gradients = torch._C._is_any_autocast_enabled, torch.is_grad_enabled


class Operator:
    """A dispatcher's hot path for autograd and `torch.compile`, as `torch.ops.dispatcher.<op>`.

    Takes the arguments of `setup_dispatcher`. Make it outside the compiled function, and call it inside.
    """

    def __init__(self, config: Any, target: str | None = None, variant: str | None = None) -> None:
        loaded = load_config(config)
        if not (variant is None or isinstance(variant, str)):
            raise InputError(f"variant is {variant!r:.60}; expected a variant's name")
        self._arguments = (loaded, target, variant)
        self._key = register_dispatcher(loaded, target, variant)
        self._dispatcher = dispatcher_of(self._key)
        self._parameters = (self._dispatcher.op.title(loaded), *self._dispatcher.op.parameters(loaded))
        self._dtype = _HALF_TYPES.get(getattr(loaded, "data_type", ""))
        self._draws_seed = isinstance(loaded, FmhaKernelConfig) and loaded.dropout
        self._functional, self._in_place = custom_ops(loaded.op)

    @property
    def dispatcher(self) -> Dispatcher:
        """For `run`, `explain` and `prepare`, outside compiled code."""
        return self._dispatcher

    def __call__(self, /, *tensors: Any, out: Any = None, **operands: Any) -> Any:
        """Like the dispatcher's hot path."""
        values = (*tensors, *operands.values())
        for value in values:
            if isinstance(value, torch.Tensor):
                if not is_plain_eager(value):
                    return self._recorded(tensors, operands, out, value, is_eager=False)
                if self._draws_seed or _is_autocast() or (_has_gradients() and needs_gradient(values)):
                    return self._recorded(tensors, operands, out, value, is_eager=True)
                return self._dispatcher(*tensors, out=out, **operands)
        raise InputError("no argument is a PyTorch tensor; for other kinds use setup_dispatcher")

    def pack(self, weight: Any) -> Packed:
        """Like `Dispatcher.pack`, but always into a PyTorch tensor, so that compiled code can take it."""
        packed = self._dispatcher.pack(weight)
        if not isinstance(packed.data, torch.Tensor):
            device = None if torch.cuda.is_available() else "cpu"
            packed.data = torch.from_dlpack(packed.data, device=device).clone()  # Into PyTorch's own memory.
        return packed

    def __reduce__(self) -> tuple[Any, ...]:
        return Operator, self._arguments

    def __repr__(self) -> str:
        return f"Operator({self._dispatcher.config!r})"

    def _recorded(
        self, tensors: Sequence[Any], operands: Mapping[str, Any], out: Any, first: Any, is_eager: bool
    ) -> Any:
        named = by_name(*self._parameters, tensors, operands)
        arguments = {name: value for name, value in named.items() if value is not None}
        refuse_opaque(arguments)
        given = [name for name, value in arguments.items() if value is not False]
        overwritten = self._dispatcher.op.overwrites(self._dispatcher.config, given)
        if not any(overwritten):
            arguments |= self._autocast(arguments, "cuda" if first.is_cuda else "cpu")
        if self._draws_seed and "dropout_seed" not in arguments:
            arguments["dropout_seed"] = draw_seed(first)
        if is_eager and not needs_gradient(arguments.values()):
            return self._dispatcher(out=out, **arguments)
        if is_eager:
            outputs = call(self._dispatcher, arguments)
        elif not any(overwritten):
            outputs = self._functional(self._key, *flattened(arguments))
        elif out is None:
            outputs = self._overwrite(overwritten, arguments)
        else:
            raise InputError("this call writes in place; expected no out")
        if out is not None:
            outputs = _copied(outputs, out if isinstance(out, (tuple, list)) else [out])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _autocast(self, arguments: Mapping[str, Any], device: str) -> dict[str, Any]:
        """The float32 inputs in the config's dtype, where `torch.autocast` is on for just that one."""
        if not torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) != self._dtype:
            return {}
        names = (*self._parameters[1], *self._dispatcher.op.autocast_operands)
        tensors = {name: arguments[name] for name in names if isinstance(arguments.get(name), torch.Tensor)}
        rank = max([tensor.ndim for tensor in tensors.values()], default=0)
        return {
            name: tensor.to(self._dtype)
            for name, tensor in tensors.items()
            if tensor.dtype == torch.float32 and tensor.ndim == rank
        }

    def _overwrite(self, overwritten: Sequence[str | None], arguments: Mapping[str, Any]) -> list[Any]:
        """A custom op that mutates cannot return a list, so it is handed its other outputs too."""
        for name in overwritten:
            if name is not None and not isinstance(arguments.get(name), torch.Tensor):
                raise InputError(f"{name} is written in place; expected a PyTorch tensor")
        fresh = list(FRESH_OUTPUTS(self._key, *flattened(arguments))) if None in overwritten else []
        outputs = [fresh.pop(0) if name is None else arguments[name] for name in overwritten]
        others = {name: value for name, value in arguments.items() if name not in overwritten}
        self._in_place(
            outputs, " ".join([name or FRESH for name in overwritten]), self._key, *flattened(others)
        )
        return outputs


def _copied(outputs: Sequence[Any], out: Sequence[Any]) -> list[Any]:
    for each in out:
        refuse_opaque({"out": each})
    given = [(each.shape, each.dtype) if isinstance(each, torch.Tensor) else None for each in out]
    if given != [(each.shape, each.dtype) for each in outputs]:
        raise InputError("out does not have the outputs' count, shapes and dtypes")
    return [out[index].copy_(output) for index, output in enumerate(outputs)]
