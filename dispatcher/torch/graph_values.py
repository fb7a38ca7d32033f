"""A call as a graph holds it: strings, numbers and tensors. A dispatcher goes by a key."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any
from uuid import uuid4

import torch

from dispatcher import Dispatcher, Packed, setup_dispatcher
from dispatcher.core.config.loading import load_config
from dispatcher.errors import InputError
from dispatcher.plugin import OpConfig, Symbolic

SIGNATURE = "str config, str names, Tensor[] tensors, SymInt[] integers, float[] floats"
"""A dispatcher's key, and what `flattened` gives."""

_DISPATCHERS: dict[str, Dispatcher] = {}
_KINDS = (torch.Tensor, (int, torch.SymInt), (float, torch.SymFloat))
_IN_TENSOR = ":float"

torch.export.register_dataclass(Packed, serialized_type_name="dispatcher.Packed")
torch.serialization.add_safe_globals([Packed])


def register_dispatcher(config: OpConfig, target: str | None, variant: str | None) -> str:
    """The key of a dispatcher. It is JSON where it can be, so that an exported graph runs in any process."""
    return _register(setup_dispatcher(config, target, variant), target, variant)


@lru_cache(maxsize=1024)
def key_of(dispatcher: Dispatcher) -> str:
    """For one that no `Operator` holds."""
    return _register(dispatcher, dispatcher._target, dispatcher._router.asked)


def _register(dispatcher: Dispatcher, target: str | None, variant: object) -> str:
    config = dispatcher.config
    key = f"{config.op} with a function or another value that JSON cannot hold, {uuid4().hex}"
    if not any(callable(value) for _, value in config):
        arguments = {"target": target, "variant": variant, "origin": dispatcher._target}
        with suppress(ValueError):
            text = json.dumps({"config": config.model_dump(mode="json"), **arguments})
            if load_config(json.loads(text)["config"]) == config:
                key = text
    _DISPATCHERS[key] = dispatcher
    return key


def dispatcher_of(key: str) -> Dispatcher:
    if key not in _DISPATCHERS:
        if not key.startswith("{"):
            raise InputError(f"the graph calls {key}; such a config lives only in the process that made it")
        # "origin" only tells apart those that were made under different values of DISPATCHER_TARGET.
        stored = json.loads(key)
        _DISPATCHERS[key] = setup_dispatcher(stored["config"], stored["target"], stored["variant"])
    return _DISPATCHERS[key]


def flattened(arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    """The names, tensors, integers and floats. A packed weight is `name@tag`, and flags come last."""
    listed, flags = {}, []
    for name, value in arguments.items():
        if isinstance(value, bool):
            flags.append(f"{name}={value}")
        elif (
            isinstance(value, Packed)
            and isinstance(value.data, torch.Tensor)
            and str(value.tag).split() == [value.tag]
        ):
            listed[f"{name}@{value.tag}"] = value.data
        elif any(isinstance(value, kind) for kind in _KINDS):
            listed[name] = value
        else:
            raise InputError(
                f"{name} cannot be part of a PyTorch graph; "
                "expected a PyTorch tensor, a Python number, or a weight from Operator.pack"
            )
    groups = [{name: value for name, value in listed.items() if isinstance(value, kind)} for kind in _KINDS]
    return " ".join([name for group in groups for name in group] + flags), *[list(g.values()) for g in groups]


def floats_in_tensors(
    names: str, tensors: Sequence[Any], integers: Sequence[Any], floats: Sequence[Any]
) -> tuple[Any, ...]:
    """The same call, with each symbolic float in a tensor on the CPU."""
    words, start = names.split(), len(tensors) + len(integers)
    named = dict(zip(words[start:], floats, strict=False))
    # The compiler keeps a float symbolic only in arithmetic, and then drops this product.
    holders = {
        name: torch.ones((), dtype=torch.float64, device="cpu") * value
        for name, value in named.items()
        if isinstance(value, torch.SymFloat)
    }
    others = [word for word in words[len(tensors) :] if word not in holders]
    words = [*words[: len(tensors)], *[name + _IN_TENSOR for name in holders], *others]
    plain = [value for name, value in named.items() if name not in holders]
    return " ".join(words), [*tensors, *holders.values()], integers, plain


def unflattened(
    names: str,
    tensors: Sequence[Any],
    integers: Sequence[Any],
    floats: Sequence[Any],
    *,
    traced: bool = False,
) -> dict[str, Any]:
    words, values = names.split(), [*tensors, *integers, *floats]
    arguments: dict[str, Any] = {
        word.partition("=")[0]: word.endswith("=True") for word in words[len(values) :]
    }
    for word, value in zip(words, values, strict=False):
        name, packed, tag = word.partition("@")
        if name.endswith(_IN_TENSOR):
            name, value = name.removesuffix(_IN_TENSOR), Symbolic() if traced else value.item()
        arguments[name] = Packed(value, tag) if packed else value
    return arguments
