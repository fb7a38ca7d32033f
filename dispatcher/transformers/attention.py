"""`attn_implementation="dispatcher"`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from dispatcher.core.check import expect_mode
from dispatcher.errors import MismatchError, UnsupportedError
from dispatcher.torch.attention import attention_for, autocast
from dispatcher.torch.custom_op import define, is_plain_eager
from dispatcher.transformers.masks import causal_form, make_mask

_NAME = "dispatcher"

# What some models hand to their attention function, and that changes its result.
_UNSUPPORTED = {
    "indices": "attention over selected keys",
    "block_indices": "attention over selected blocks of keys",
    "sinks": "a sink for each token",
    "output_attentions": "the attention weights, which the kernels never form",
}


def register(check: str = "off") -> None:
    """Makes `attn_implementation="dispatcher"` available to every model. Call it again to change `check`.

    With `check` `"auto"`, `"full"` or `"sample"`, each attention call is held against the float64 reference,
    and the first wrong one raises a `MismatchError` that names its layer.
    """
    expect_mode(check, None)
    AttentionInterface.register(_NAME, _attention if check == "off" else partial(_attention, _check=check))
    AttentionMaskInterface.register(_NAME, make_mask)


def _attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Any = None,
    softcap: float | None = None,
    s_aux: Any = None,
    _check: str = "off",
    **options: Any,
) -> tuple[Any, None]:
    """From [batch, heads, length, head size] to [batch, length, heads, head size].

    Windows and packed sequences are in the mask, so the options that repeat them need no look.
    """
    if dropout:
        raise UnsupportedError(f"attention dropout is {dropout}; expected 0, so call model.eval()")
    for name, meaning in _UNSUPPORTED.items():
        if options.get(name) is not None and options[name] is not False:
            raise UnsupportedError(f"{name} asks for {meaning}; use attn_implementation='eager'")

    mask, window, bias = "no", None, attention_mask
    if attention_mask is None:
        # A single query sees the whole cache. Several come with no mask only where the cache was empty.
        if query.shape[2] > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            mask = "top_left"
    elif form := causal_form(attention_mask, query.shape[2], key.shape[2]):
        mask, window, bias = "bottom_right", form.window_left, form.visible_keys
    if position_bias is not None:
        bias = _combined(position_bias, bias)
    query, key, value, bias = autocast(query, key, value, bias)
    if query.shape[0] != key.shape[0]:  # Learned queries serve a whole batch.
        query = query.expand(key.shape[0], -1, -1, -1)

    layer = "" if _check == "off" else f"layer {getattr(module, 'layer_idx', '?')} ({type(module).__name__})"
    call = _attend if is_plain_eager(query) else _OP
    return call(query, key, value, bias, s_aux, mask, window, softcap, scaling, _check, layer), None


def _combined(position_bias: Any, mask: Any) -> Any:
    if mask is None:
        return position_bias
    return torch.where(mask, position_bias, -torch.inf) if mask.dtype == torch.bool else position_bias + mask


def _attend(
    query: Any,
    key: Any,
    value: Any,
    bias: Any,
    sinks: Any,
    mask: str,
    window_left: int | None,
    softcap: float | None,
    scale: float | None,
    check: str,
    layer: str,
) -> Any:
    fmha = attention_for(
        query.dtype, query.shape[3], value.shape[3], mask, window_left=window_left, softcap=softcap
    )
    output = _empty_output(query, key, value)
    operands = {"bias": bias, "sinks": sinks, "scale": scale, "out": output.transpose(1, 2)}
    if check == "off":
        fmha(query, key, value, **operands)
        return output
    try:
        fmha.run(query, key, value, check=check, **operands)
    except MismatchError as error:
        raise MismatchError(f"{layer}: {error}", error.result) from None
    return output


def _empty_output(query: Any, _key: Any, value: Any, *_: Any) -> Any:
    batch, heads, length, _ = query.shape
    return query.new_empty((batch, length, heads, value.shape[3]))


_OP = define(
    "transformers_attention(Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, str mask, "
    "int? window_left, float? softcap, float? scale, str check, str layer) -> Tensor",
    _attend,
    _empty_output,
)
