"""Recognises RMSNorm and its kin, and runs them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from dispatcher import ReduceConfig
from dispatcher.ops.reduce.presets import rmsnorm
from dispatcher.torch import Operator
from dispatcher.torch.fmha import DATA_TYPES
from dispatcher.transformers.probing import attempt, data_type, is_close, random, stand_in

_FIXED_EPSILONS = (1e-5, 1e-6)
_SCALES = (1e-4, 1e-3, 1e-2, 1.0, 1e2, 1e5)  # The small rows show the epsilon, and the large ones any clamp.
_NARROW, _WIDE = torch.bfloat16, torch.float32
# The dtypes of the input and of the weight, and those that each rule then gives the output.
_MIXTURES = ((_NARROW, _WIDE), (_WIDE, _NARROW), (_NARROW, _NARROW))
_DTYPE_RULES = {
    (_NARROW, _WIDE, _NARROW): "input",
    (_WIDE, _NARROW, _NARROW): "weight",
    (_WIDE, _WIDE, _NARROW): "wider",
}


def offset_rmsnorm(x: Any, weight: Any, eps: float = 1e-6) -> Any:
    """Gemma's."""
    return rmsnorm(x, 1.0 + weight, eps)


@dataclass(frozen=True)
class Norm:
    function: str
    epsilon: str | float
    """The attribute that holds it, or its value where the code has it fixed."""
    dtype_rule: str = "input"
    """Whose dtype the output has."""

    def install(self) -> dict[str, Any]:
        function = offset_rmsnorm if self.function == "offset_rmsnorm" else self.function
        configs = (ReduceConfig(data_type=name, function=function) for name in DATA_TYPES.values())
        return {"_operators": {config.data_type: Operator(config) for config in configs}}

    def run(self, module: Any, original: Any, *arguments: Any, **options: Any) -> Any:
        if len(arguments) != 1 or options:  # Such as a gate.
            return original(*arguments, **options)
        x = arguments[0]
        weight: Any = getattr(module, "weight", None)
        if self.dtype_rule != "input" and weight.dtype != x.dtype:
            x = x.to(torch.promote_types(x.dtype, weight.dtype))
        bias = (0.0,) if self.function == "layernorm" else ()
        operator = module._operators[data_type(x.dtype)]
        y = operator(x, 1.0 if weight is None else weight, *bias, self._epsilon_of(module))
        return y.to(weight.dtype) if self.dtype_rule == "weight" else y

    def expected(self, module: Any, x: Any) -> Any:
        weight = getattr(module, "weight", None)
        centred = x - x.mean(-1, keepdim=True) if self.function == "layernorm" else x
        y = centred * (centred.square().mean(-1, keepdim=True) + self._epsilon_of(module)).rsqrt()
        return y if weight is None else y * (weight + (self.function == "offset_rmsnorm"))

    def _epsilon_of(self, module: Any) -> Any:
        return getattr(module, self.epsilon) if isinstance(self.epsilon, str) else self.epsilon


def norm_in(module: Any) -> Norm | None:
    tensors = dict((*module.named_parameters(), *module.named_buffers()))
    if tensors.keys() - {"weight"} or any(each.ndim != 1 for each in tensors.values()):
        return None
    shape = tensors["weight"].shape if tensors else getattr(module, "normalized_shape", None)
    width = shape[-1] if isinstance(shape, tuple) else 120
    if width < 2:  # All functions would look alike. ZeRO-3 leaves each weight empty between calls.
        return None
    x = (random(2, 3, len(_SCALES), width) - 0.3) * torch.tensor(_SCALES, device="cpu").float()[:, None]
    attributes = [name for name, value in vars(module).items() if isinstance(value, float)]
    for epsilon in (*attributes, *_FIXED_EPSILONS):
        probe = stand_in(module, **({epsilon: 3e-4} if isinstance(epsilon, str) else {}))
        got = attempt(type(module).forward, probe, x.clone())
        for function in ("rmsnorm", "offset_rmsnorm", "layernorm"):
            if is_close(got, (norm := Norm(function, epsilon)).expected(probe, x)):
                rule = _DTYPE_RULES.get(tuple(_output_dtype(module, x, *each) for each in _MIXTURES))
                return replace(norm, dtype_rule=rule) if rule else None
    return None


def _output_dtype(module: Any, x: Any, of_input: Any, of_weight: Any) -> Any:
    output = attempt(type(module).forward, stand_in(module, of_weight), x[:1, :1].to(of_input))
    return getattr(output, "dtype", None)
