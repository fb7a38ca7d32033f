"""Attention and the preset reductions in PyTorch: float32 throughout, and one rounding at the end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from dispatcher.plugin import Array, Call

_REDUCTIONS = {
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "rmsnorm": lambda x, weight, eps=1e-6: functional.rms_norm(x, x.shape[-1:], eps=eps) * weight,
}
_ATTENTION_ARGUMENTS = ("q", "k", "v", "scale", "problem")
_UNSERVED_OPTIONS = ("window_left", "window_right", "softcap", "score_mod", "mask_mod")


def refusal(op: str, call: Call[Any, Any]) -> str | None:
    """Whatever `execute` would ignore is refused."""
    if op == "reduce":
        return None if call.config.function in _REDUCTIONS else f"it reduces only by {', '.join(_REDUCTIONS)}"
    if op != "fmha":
        return f"it has no {op}"
    unserved = [name for name in call.arguments if name not in _ATTENTION_ARGUMENTS]
    unserved += [name for name in _UNSERVED_OPTIONS if getattr(call.config, name) is not None]
    return f"its attention has no {', '.join(unserved)}" if unserved else None


def execute(op: str, call: Call[Any, Any], inputs: Mapping[str, Any]) -> dict[str, Array]:
    arguments = {
        name: torch.from_numpy(value.astype(np.float32, order="C"))
        if isinstance(value, np.ndarray)
        else value
        for name, value in inputs.items()
    }
    results = (
        _attention(call, arguments) if op == "fmha" else [_REDUCTIONS[call.config.function](**arguments)]
    )
    pairs = zip(call.outputs.items(), results, strict=True)
    return {name: result.numpy().astype(spec.dtype) for (name, spec), result in pairs}


def _attention(call: Call[Any, Any], arguments: Mapping[str, Any]) -> list[Any]:
    config, problem = call.config, call.problem

    def heads_first(tensor: Any) -> Any:
        return tensor.transpose(1, 2) if config.layout == "bshd" else tensor

    q, k = heads_first(arguments["q"]), heads_first(arguments["k"])
    v = arguments["v"].mT if config.vlayout == "c" else heads_first(arguments["v"])
    k, v = (each.repeat_interleave(problem.nhead_q // max(problem.nhead_k, 1), dim=1) for each in (k, v))
    scores = q @ k.mT * arguments.get("scale", problem.scale)
    if config.mask != "no":
        diagonal = 0 if config.mask == "top_left" else problem.seqlen_k - problem.seqlen_q
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(diagonal), -torch.inf)
    lse = scores.logsumexp(-1)
    blind = lse.isneginf()[..., None]  # A row that sees no key gives zeros.
    weights = scores.softmax(-1).masked_fill(blind, 0)
    out = heads_first(weights @ v)
    return [out, lse] if config.lse else [out]
