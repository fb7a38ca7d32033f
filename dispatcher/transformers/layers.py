"""Our RoPE and norms in a model.

A module only changes its class, so its hooks stay, and each call reads its weights, dtype and settings anew.
"""

from __future__ import annotations

import re
import warnings
from functools import cache
from typing import Any

import torch

from dispatcher.errors import InputError, UnsupportedError
from dispatcher.transformers.norms import norm_in
from dispatcher.transformers.probing import data_type
from dispatcher.transformers.rotary import rotation_in


def patch_model(model: Any) -> Any:
    """Puts our RoPE and norms into a model, wherever transformers' code computes the same, and returns it.

    Its weights and hooks, any module whose code is not transformers' own, and other models stay as they are.
    """
    _expect_module(model)
    if hasattr(model, "dtype"):
        data_type(model.dtype)
    found = {each: norm_in(each) or rotation_in(each) for each in model.modules() if _is_original(each)}
    if not any(found.values()) and not any(isinstance(each, _Patched) for each in model.modules()):
        raise UnsupportedError(
            f"{type(model).__name__} has no RMSNorm or rotary module that our kernels compute"
        )
    for module, computation in found.items():
        if computation:
            _become(module, _patched_class(module.__class__, computation))
    others = {type(module).__name__ for module, computation in found.items() if not computation}
    if left := sorted(name for name in others if re.search("RMSNorm|RotaryEmbedding", name)):
        warnings.warn(f"our kernels do not compute {', '.join(left)}, which stay as they are", stacklevel=2)
    return model


def unpatch_model(model: Any) -> Any:
    """Undoes `patch_model`, and returns the model. Its attention stays the one that it was given."""
    _expect_module(model)
    for module in model.modules():
        if isinstance(module, _Patched):
            _become(module, module._original)
    return model


class _Patched(torch.nn.Module):  # type: ignore[misc]
    """Its `_computation` is a `Norm` or a `Rotation`, whose `install` gives any further members."""

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if self._original.forward is not type(self)._original_forward:  # The class has been redefined since.
            return super().forward(*arguments, **options)
        return self._computation.run(self, super().forward, *arguments, **options)

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        """pickle could not find this class by its name."""
        return _empty_module, (self._original, self._computation), self.__getstate__()


@cache
def _patched_class(original: Any, computation: Any) -> Any:
    members = {"_original": original, "_original_forward": original.forward, "_computation": computation}
    return type(f"Dispatcher{original.__name__}", (_Patched, original), members | computation.install())


def _empty_module(original: Any, computation: Any) -> Any:
    return object.__new__(_patched_class(original, computation))


def _become(module: Any, kind: Any) -> None:
    module.__class__ = kind
    if hasattr(module, "_hf_hook"):
        module._old_forward = kind.forward.__get__(module)


def _is_original(module: Any) -> bool:
    """Whether it has no parts, and runs transformers' code."""
    if module._modules or not type(module).__module__.startswith("transformers.models."):
        return False
    # accelerate, which places and offloads weights, wraps `forward` and keeps it under this name.
    forward = module._old_forward if hasattr(module, "_hf_hook") else module.forward
    is_the_class_own = getattr(forward, "__func__", None) is type(module).forward
    return is_the_class_own and forward.__module__.startswith("transformers.models.")


def _expect_module(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"model is {model!r:.60}; expected a torch.nn.Module")
