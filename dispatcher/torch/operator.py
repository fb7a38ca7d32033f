"""Any config as a callable that PyTorch can trace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dispatcher import Dispatcher, Packed
from dispatcher.core.call.request import by_name
from dispatcher.core.config.loading import load_config
from dispatcher.errors import InputError
from dispatcher.torch.custom_op import is_plain_eager, refuse_opaque
from dispatcher.torch.graph_ops import FRESH, FRESH_OUTPUTS, custom_ops
from dispatcher.torch.graph_values import dispatcher_of, flattened, register_dispatcher


class Operator:
    """A dispatcher's hot path that `torch.compile` can trace, as `torch.ops.dispatcher.<op>`.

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
        self._functional, self._in_place = custom_ops(loaded.op)

    @property
    def dispatcher(self) -> Dispatcher:
        """For `run`, `explain` and `prepare`, outside compiled code."""
        return self._dispatcher

    def __call__(self, /, *tensors: Any, out: Any = None, **operands: Any) -> Any:
        """Like the dispatcher's hot path."""
        for value in (*tensors, *operands.values()):
            if isinstance(value, torch.Tensor):
                if is_plain_eager(value):
                    return self._dispatcher(*tensors, out=out, **operands)
                return self._traced(tensors, operands, out)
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

    def _traced(self, tensors: Sequence[Any], operands: Mapping[str, Any], out: Any) -> Any:
        named = by_name(*self._parameters, tensors, operands)
        arguments = {name: value for name, value in named.items() if value is not None}
        refuse_opaque(arguments)
        given = [name for name, value in arguments.items() if value is not False]
        overwritten = self._dispatcher.op.overwrites(self._dispatcher.config, given)
        if not any(overwritten):
            outputs = self._functional(self._key, *flattened(arguments))
        elif out is None:
            outputs = self._overwrite(overwritten, arguments)
        else:
            raise InputError("this call writes in place; expected no out")
        if out is not None:
            outputs = _copied(outputs, out if isinstance(out, (tuple, list)) else [out])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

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
