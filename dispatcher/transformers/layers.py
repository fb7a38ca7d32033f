"""Our RoPE and RMSNorm in models of Llama's kind.

A module only changes its class, so its hooks stay, and each call reads its weights, dtype and settings anew.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from transformers.models.llama import modeling_llama
from transformers.models.mistral import modeling_mistral
from transformers.models.qwen2 import modeling_qwen2
from transformers.models.qwen3 import modeling_qwen3

from dispatcher import ReduceConfig, RopeConfig
from dispatcher.errors import InputError, UnsupportedError
from dispatcher.torch import Operator
from dispatcher.torch.fmha import DATA_TYPES
from dispatcher.transformers.lazy import LazyTensor, can_be_lazy, recipe_of

# Each of these has a `<Name>RMSNorm` and a `<Name>RotaryEmbedding` that compute just what Llama's do.
_FAMILIES = {
    "llama": (modeling_llama, "Llama"),
    "mistral": (modeling_mistral, "Mistral"),
    "qwen2": (modeling_qwen2, "Qwen2"),
    "qwen3": (modeling_qwen3, "Qwen3"),
}
# Fixed frequencies, and no factor on the cosines.
_ROPE_TYPES = ("default", "linear", "llama3")


def _is_redefined(module: Any) -> bool:
    """Whether transformers' class has been given another `forward` than the one that ours stands for."""
    return module._original.forward is not type(module)._original_forward


class _RMSNorm(torch.nn.Module):  # type: ignore[misc]
    def forward(self, hidden_states: Any) -> Any:
        if _is_redefined(self):
            return super().forward(hidden_states)
        dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)
        norm = self.operators[_data_type(dtype)]
        return norm(hidden_states.to(dtype), self.weight.to(dtype), self.variance_epsilon)


@dataclass(frozen=True)
class _Angles:
    """The cosines or the sines that a rotary module owes its layers."""

    function: str
    positions: Any
    inv_freq: Any
    dtype: Any
    operators: dict[str, Operator]

    def build(self) -> Any:
        angles = self.positions[..., None].float() * self.inv_freq
        return getattr(torch.cat((angles, angles), -1), self.function)().to(self.dtype)


class _RotaryEmbedding(torch.nn.Module):  # type: ignore[misc]
    def forward(self, x: Any, position_ids: Any) -> Any:
        is_lazy = can_be_lazy(x.device)
        is_fixed = self.rope_type in _ROPE_TYPES and self.attention_scaling == 1 and not _is_redefined(self)
        # In a graph the layers get no tensors at all, which is nothing to hand to a hook.
        if not is_fixed or position_ids.is_floating_point() or (not is_lazy and self._forward_hooks):
            return super().forward(x, position_ids)
        values = position_ids.clone(), self.inv_freq.to(x.device, torch.float32, copy=True)
        cos, sin = (_Angles(function, *values, x.dtype, self.operators) for function in ("cos", "sin"))
        if not is_lazy:
            return cos, sin
        shape = (*position_ids.shape, 2 * len(self.inv_freq))
        return LazyTensor(cos, shape, x.dtype, x.device), LazyTensor(sin, shape, x.dtype, x.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _route_rotation(sys.modules[self._original.__module__])


def _subclass(modeling: Any, name: str, ours: type) -> tuple[type, type]:
    original = getattr(modeling, name)
    members = {"__module__": __name__, "_original": original, "_original_forward": original.forward}
    patched = type(f"Dispatcher{name}", (ours, original), members)
    globals()[patched.__name__] = patched  # Where pickle looks for it.
    return original, patched


_PATCHED = dict(
    _subclass(modeling, family + ours.__name__.lstrip("_"), ours)
    for modeling, family in _FAMILIES.values()
    for ours in (_RMSNorm, _RotaryEmbedding)
)


def patch_model(model: Any) -> Any:
    """Puts our RoPE and RMSNorm into a Llama, Mistral, Qwen2 or Qwen3 model, and returns that model.

    Its weights and hooks, any module whose code is not transformers' own, and other models stay as they are.
    """
    kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if kind not in _FAMILIES:
        raise UnsupportedError(f"model is of type {kind!r}; expected one of {', '.join(_FAMILIES)}")
    _data_type(model.dtype)
    rope_type = model.config.rope_parameters["rope_type"]
    if rope_type not in _ROPE_TYPES:
        raise UnsupportedError(f"model has rope_type {rope_type!r}; expected one of {', '.join(_ROPE_TYPES)}")

    norms = {name: Operator(ReduceConfig(data_type=name, function="rmsnorm")) for name in DATA_TYPES.values()}
    for module in filter(_is_original, model.modules()):
        patched = _PATCHED[type(module)]
        if issubclass(patched, _RMSNorm):
            module.operators = norms
        elif _route_rotation(sys.modules[type(module).__module__]):
            fields = {"hdim": 2 * len(module.inv_freq), "style": "half", "layout": "bhsd"}
            module.operators = {name: Operator(RopeConfig(data_type=name, **fields)) for name in norms}
        else:
            continue
        module.__class__ = patched
        if hasattr(module, "_hf_hook"):
            module._old_forward = patched.forward.__get__(module)  # type: ignore[attr-defined]
    return model


def _is_original(module: Any) -> bool:
    """Whether it runs transformers' code for one of the classes that we know."""
    if type(module) not in _PATCHED or not type(module).__module__.startswith("transformers.models."):
        return False
    # accelerate, which places and offloads weights, wraps `forward` and keeps it under this name.
    forward = module._old_forward if hasattr(module, "_hf_hook") else module.forward
    is_the_class_own = getattr(forward, "__func__", None) is type(module).forward
    return is_the_class_own and forward.__module__ == type(module).__module__


def _data_type(dtype: Any) -> str:
    if dtype not in DATA_TYPES:
        raise InputError(f"model has dtype {dtype}; expected float16, bfloat16 or float32")
    return DATA_TYPES[dtype]


@cache
def _route_rotation(modeling: Any) -> bool:
    """The attention layers call a function of their module. It keeps its work for unpatched models.

    False where that function is no longer transformers' own.
    """
    original = modeling.apply_rotary_pos_emb
    is_own = getattr(original, "__globals__", vars(modeling)) is vars(modeling)

    def apply_rotary_pos_emb(q: Any, k: Any, cos: Any, sin: Any, *rest: Any, **options: Any) -> Any:
        c, s = (each if isinstance(each, _Angles) else recipe_of(each) for each in (cos, sin))
        is_pair = c and s and (c.function, s.function) == ("cos", "sin") and c.positions is s.positions
        if is_own and is_pair and not rest and not options:
            dtype = torch.promote_types(q.dtype, c.dtype)
            return c.operators[_data_type(dtype)](q.to(dtype), k.to(dtype), c.positions, c.inv_freq)
        cos, sin = (each.build() if isinstance(each, _Angles) else each for each in (cos, sin))
        return original(q, k, cos, sin, *rest, **options)

    vars(apply_rotary_pos_emb).update(vars(original))
    modeling.apply_rotary_pos_emb = apply_rotary_pos_emb
    return is_own
