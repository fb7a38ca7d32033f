"""Any config as a PyTorch custom op."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

import torch

from dispatcher import Dispatcher, Packed, setup_dispatcher
from dispatcher.core.dtypes import DTYPES_BY_NAME
from dispatcher.core.loading import load_config
from dispatcher.core.request import Tensors
from dispatcher.errors import InputError
from dispatcher.plugin import OpConfig, TensorSpec
from dispatcher.torch.custom_op import define, is_plain_eager

# A graph holds only strings, numbers and tensors. Dispatchers and packed weights go by a key.
_DISPATCHERS: dict[str, Dispatcher] = {}
_PACKED: WeakValueDictionary[str, Packed] = WeakValueDictionary()

_SIGNATURE = "str config, str names, Tensor[] tensors, SymInt[] integers, float[] floats"
_KINDS = (torch.Tensor, (int, torch.SymInt), (float, torch.SymFloat))
_FLAGS = {"True": True, "False": False}


class Operator:
    """A dispatcher's hot path that `torch.compile` can trace, as `torch.ops.dispatcher.<op>`.

    Takes the arguments of `setup_dispatcher`. Make it outside the compiled function, and call it inside.
    """

    def __init__(self, config: Any, target: str | None = None, variant: str | None = None) -> None:
        loaded = load_config(config)
        if not (variant is None or isinstance(variant, str)):
            raise InputError(f"variant is {variant!r:.60}; expected a variant's name")
        self._arguments = (loaded, target, variant)
        self._key = _register(loaded, target, variant)
        self._dispatcher = _DISPATCHERS[self._key]
        required, optional = self._dispatcher.op.parameters(loaded)
        self._parameters = (*required, *optional)
        self._op = _functional_op(loaded.op)
        self._is_rope = loaded.op == "rope"

    @property
    def dispatcher(self) -> Dispatcher:
        """For `run`, `explain` and `prepare`, outside compiled code."""
        return self._dispatcher

    def __call__(self, /, *tensors: Any, out: Any = None, **operands: Any) -> Any:
        for value in tensors or operands.values():
            if isinstance(value, torch.Tensor):
                if is_plain_eager(value):
                    return self._dispatcher(*tensors, out=out, **operands)
                break
        else:
            if not any(isinstance(value, torch.Tensor) for value in operands.values()):
                raise InputError("no argument is a PyTorch tensor; for other kinds use setup_dispatcher")
        return self._traced(tensors, operands, out)

    def pack(self, weight: Any) -> Packed:
        """Like `Dispatcher.pack`, and compiled code can take the result."""
        packed = self._dispatcher.pack(weight)
        key = vars(packed)["_graph_key"] = uuid4().hex
        _PACKED[key] = packed
        return packed

    def __reduce__(self) -> tuple[Any, ...]:
        return Operator, self._arguments

    def __repr__(self) -> str:
        return f"Operator({self._dispatcher.config!r})"

    def _traced(self, tensors: Sequence[Any], operands: Mapping[str, Any], out: Any) -> Any:
        by_name = self._parameters[len(tensors) :]
        if len(tensors) > len(self._parameters) or any(name not in by_name for name in operands):
            raise InputError(
                f"got {len(tensors)} arguments by position and [{', '.join(operands)}] by name; "
                f"expected each of these at most once: {', '.join(self._parameters)}"
            )
        arguments = {self._parameters[index]: value for index, value in enumerate(tensors)}
        arguments = {name: value for name, value in {**arguments, **operands}.items() if value is not None}
        if self._is_rope and arguments.get("inplace") is True:
            if out is not None:
                raise InputError("inplace is True; expected no out")
            outputs = [arguments.pop(name) for name in ("q", "k") if name in arguments]
            _ROPE_IN_PLACE(outputs, self._key, *_flattened(arguments))
        else:
            outputs = self._op(self._key, *_flattened(arguments))
        if out is not None:
            outputs = _copied(outputs, out if isinstance(out, (tuple, list)) else [out])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _copied(outputs: Sequence[Any], out: Sequence[Any]) -> list[Any]:
    if [(each.shape, each.dtype) for each in out] != [(each.shape, each.dtype) for each in outputs]:
        raise InputError("out does not have the outputs' count, shapes and dtypes")
    return [out[index].copy_(output) for index, output in enumerate(outputs)]


def _register(config: OpConfig, target: str | None, variant: str | None) -> str:
    """The key of a dispatcher. It is JSON where it can be, so that an exported graph runs in any process."""
    fields = {name: value for name, value in config if value is not None}
    if any(map(callable, fields.values())):
        key = f"{config.op} with a function, {uuid4().hex}"
    else:
        key = json.dumps({"config": config.model_dump(mode="json"), "target": target, "variant": variant})
    _DISPATCHERS[key] = setup_dispatcher(config, target, variant)
    return key


def _dispatcher_of(key: str) -> Dispatcher:
    if key not in _DISPATCHERS:
        if not key.startswith("{"):
            raise InputError(f"the graph calls {key}; such a config lives only in the process that made it")
        _DISPATCHERS[key] = setup_dispatcher(**json.loads(key))
    return _DISPATCHERS[key]


def _flattened(arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    """The names, tensors, integers and floats. Flags and packed weights end the names, as `name=text`."""
    listed = {name: value for name, value in arguments.items() if not isinstance(value, bool)}
    groups = [{name: value for name, value in listed.items() if isinstance(value, kind)} for kind in _KINDS]
    names = [name for group in groups for name in group]
    for name, value in arguments.items():
        if isinstance(value, bool):
            names.append(f"{name}={value}")
        elif name not in names:
            if not hasattr(value, "_graph_key"):
                raise InputError(
                    f"{name} cannot be part of a PyTorch graph; "
                    "expected a PyTorch tensor, a Python number, or a weight from Operator.pack"
                )
            names.append(f"{name}={value._graph_key}")
    return " ".join(names), *[list(group.values()) for group in groups]


def _named(
    names: str, tensors: Sequence[Any], integers: Sequence[Any], floats: Sequence[Any]
) -> dict[str, Any]:
    words, values = names.split(), [*tensors, *integers, *floats]
    arguments = dict(zip(words, values, strict=False))
    for word in words[len(values) :]:
        name, _, text = word.partition("=")
        arguments[name] = _FLAGS[text] if text in _FLAGS else _PACKED.get(text)
        if arguments[name] is None:
            raise InputError(f"{name} is a packed weight that was freed, or made in another process")
    return arguments


def _run(config: str, *flat: Any) -> list[Any]:
    outputs = _dispatcher_of(config)(**_named(*flat))
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def _run_in_place(turned: Sequence[Any], config: str, *flat: Any) -> None:
    _dispatcher_of(config)(*turned, **_named(*flat))


def _fake(config: str, names: str, tensors: Sequence[Any], *numbers: Any) -> list[Any]:
    dispatcher, arguments = _dispatcher_of(config), _named(names, tensors, *numbers)
    if dispatcher.op.name == "fmha":
        return _fake_attention(dispatcher.config, arguments)
    # Sizes stay symbolic as long as the op only compares and multiplies them.
    described = {name: _described(name, value) for name, value in arguments.items()}
    outputs = dispatcher.op.outputs(dispatcher.config, dispatcher.op.problem(dispatcher.config, described))
    if any(output.in_place for output in outputs.values()):
        raise InputError(f"{dispatcher.op.name} would write in place, which this custom op does not declare")
    return [
        tensors[0].new_empty(each.shape, dtype=getattr(torch, each.dtype.name)) for each in outputs.values()
    ]


def _fake_attention(config: Any, arguments: Mapping[str, Any]) -> list[Any]:
    """`FmhaProblem` holds plain integers, which would tie a graph to one length."""
    q = arguments["q"]
    outputs = [q.new_empty((*q.shape[:-1], config.hdim_v))]
    if config.lse:
        rows = q if q.ndim == 4 and config.layout == "bhsd" else q.transpose(-2, -3)
        outputs.append(q.new_empty(rows.shape[:-1], dtype=torch.float32))
    return outputs


def _described(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        dtype = DTYPES_BY_NAME.get(str(value.dtype).removeprefix("torch."))
        if dtype is None:
            raise InputError(f"{name} has dtype {value.dtype}, which no kernel takes")
        return TensorSpec(name, tuple(value.shape), value.stride(), dtype)
    if isinstance(value, Packed):
        return Tensors([name], [value]).described[name]
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value


@cache
def _functional_op(name: str) -> Any:
    return define(f"{name}({_SIGNATURE}) -> Tensor[]", _run, _fake)


_ROPE_IN_PLACE = define(f"rope_(Tensor(a!)[] turned, {_SIGNATURE}) -> ()", _run_in_place, lambda *_: None)
for _name in ("fmha", "rope", "gemv", "reduce"):
    _functional_op(_name)
