"""Our RoPE and RMSNorm in models of Llama's kind."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from dispatcher import ReduceConfig, RopeConfig
from dispatcher.errors import InputError, UnsupportedError
from dispatcher.torch import Operator
from dispatcher.torch.attention import DATA_TYPES

# Each of these has a `<Name>RMSNorm` and a `<Name>RotaryEmbedding` that compute just what Llama's do.
_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
# Fixed frequencies, and no factor on the cosines.
_ROPE_TYPES = ("default", "linear", "llama3")


class _RmsNorm(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, original: Any, operator: Operator) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = original.weight, original.variance_epsilon
        self.operator = operator

    def forward(self, hidden_states: Any) -> Any:
        return self.operator(hidden_states, self.weight, self.variance_epsilon)


class _Rotary(torch.nn.Module):  # type: ignore[misc]
    """In place of cosines and sines, it hands the layers the positions and itself."""

    def __init__(self, original: Any, operator: Operator) -> None:
        super().__init__()
        self.register_buffer("inv_freq", original.inv_freq.float(), persistent=False)
        self.operator = operator
        _route_rotation(sys.modules[type(original).__module__])

    def forward(self, x: Any, position_ids: Any) -> tuple[Any, Any]:
        return position_ids, self


def patch_model(model: Any) -> Any:
    """Puts our RoPE and RMSNorm into a Llama, Mistral, Qwen2 or Qwen3 model, and returns that model.

    Give the model its final dtype first. Its weights, and other models, stay as they are.
    """
    kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if kind not in _FAMILIES:
        raise UnsupportedError(f"model is of type {kind!r}; expected one of {', '.join(_FAMILIES)}")
    data_type = {**DATA_TYPES, torch.float32: "fp32"}.get(model.dtype)
    if data_type is None:
        raise InputError(f"model has dtype {model.dtype}; expected float16, bfloat16 or float32")
    rope_type = model.config.rope_parameters["rope_type"]
    if rope_type not in _ROPE_TYPES:
        raise UnsupportedError(f"model has rope_type {rope_type!r}; expected one of {', '.join(_ROPE_TYPES)}")

    norm = Operator(ReduceConfig(data_type=data_type, function="rmsnorm"))
    for name, module in list(model.named_modules()):
        part = type(module).__name__.removeprefix(_FAMILIES[kind])
        if part == "RMSNorm":
            model.set_submodule(name, _RmsNorm(module, norm))
        elif part == "RotaryEmbedding":
            config = RopeConfig(
                data_type=data_type, hdim=2 * len(module.inv_freq), style="half", layout="bhsd"
            )
            model.set_submodule(name, _Rotary(module, Operator(config)))
    return model


@cache
def _route_rotation(modeling: Any) -> None:
    """The attention layers call a function of their module. It keeps its work for unpatched models."""
    original: Callable[..., Any] = modeling.apply_rotary_pos_emb

    def apply_rotary_pos_emb(q: Any, k: Any, cos: Any, sin: Any, *rest: Any, **options: Any) -> Any:
        if isinstance(sin, _Rotary):
            return sin.operator(q, k, cos, sin.inv_freq)
        return original(q, k, cos, sin, *rest, **options)

    vars(apply_rotary_pos_emb).update(vars(original))
    modeling.apply_rotary_pos_emb = apply_rotary_pos_emb
