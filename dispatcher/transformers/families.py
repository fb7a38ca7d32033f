"""What a model's code says about its attention."""

from __future__ import annotations

import inspect
import re
import sys
from functools import cache
from types import FunctionType
from typing import Any

import torch
from transformers import PreTrainedModel

NAME = "dispatcher"
_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
# Encoders whose `is_causal` is true all the same. Under `eager`, which never reads it, they see every key.
_NOT_CAUSAL = ("Phi4MultimodalVisionAttention", "Phi4MultimodalAudioAttention")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def takes_boolean_masks(config_type: type) -> bool:
    """Other models may add the mask to scores of their own, as `eager` does."""
    models = _model_classes(config_type.__module__.replace(".configuration_", ".modeling_"))
    return not models or any(model._supports_sdpa for model in models)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def means_is_causal(attention_type: type) -> bool:
    """In a family that has only `eager`, nothing reads that attribute, and it may say anything."""
    if not attention_type.__module__.startswith("transformers.models."):
        return True
    models = _model_classes(attention_type.__module__)
    is_read = any(model._supports_sdpa or model._supports_flash_attn for model in models)
    return is_read and attention_type.__name__ not in _NOT_CAUSAL


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def eager_keywords(attention_type: type) -> tuple[str, ...]:
    """The keywords that this module's own `eager` attention takes by name, after the tensors."""
    eager = members_of(attention_type.__module__).get("eager_attention_forward")
    if not isinstance(eager, FunctionType):
        return ()
    code = inspect.unwrap(eager).__code__
    return tuple(code.co_varnames[5 : code.co_argcount + code.co_kwonlyargcount])


def is_ours(model: Any) -> bool:
    return bool(model.config._attn_implementation == NAME)


def is_served(model: Any) -> bool:
    """Whether any module in it will call our attention."""
    return any(map(_calls_ours, model.modules()))


def own_attention(module: Any) -> list[str]:
    """The classes of the outermost attention modules in it that will not."""
    if _calls_ours(module):
        return []
    if re.search("Attention|Attn", type(module).__name__) and not is_served(module):
        return [type(module).__name__]
    return sorted({name for child in module.children() for name in own_attention(child)})


def _calls_ours(module: Any) -> bool:
    kind: Any = type(module)
    if not _calls_interface(kind):
        return False
    # Not every model hands its choice down to the configs of its parts.
    return bool(getattr(getattr(module, "config", None), "_attn_implementation", NAME) == NAME)


@cache
def _calls_interface(kind: type) -> bool:
    """In one of its methods, or in a function that they name."""
    if kind.__module__.startswith("torch.") or issubclass(kind, PreTrainedModel):
        return False
    members = [each for base in kind.__mro__ if base is not torch.nn.Module for each in vars(base).values()]
    methods = [inspect.unwrap(each) for each in members if isinstance(each, FunctionType)]
    named = [each.__globals__.get(name) for each in methods for name in each.__code__.co_names]
    names = [each.__code__.co_names for each in methods + named if isinstance(each, FunctionType)]
    # Kosmos 2.5 looks the name up with `getattr`, which never finds one.
    is_lost = kind.__name__ == "Kosmos2_5VisionAttention" and not any(
        "get_interface" in each for each in names
    )
    return not is_lost and any(_INTERFACE in each for each in names)


def members_of(module: str) -> dict[str, Any]:
    return vars(sys.modules[module]) if module in sys.modules else {}


def _model_classes(module: str) -> list[Any]:
    return _model_classes_among(module, len(members_of(module)))


@cache
def _model_classes_among(module: str, _count: int) -> list[Any]:
    """The count of the module's names is in the key, since a module may be imported, or grow, later."""
    classes = [each for each in members_of(module).values() if isinstance(each, type)]
    return [each for each in classes if each.__module__ == module and issubclass(each, PreTrainedModel)]
