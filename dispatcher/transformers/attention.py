"""`attn_implementation="dispatcher"`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.utils.output_capturing import _active_collector

from dispatcher.core.check.compare import expect_mode
from dispatcher.errors import MismatchError, UnsupportedError
from dispatcher.torch.attention import autocast
from dispatcher.torch.autograd import needs_gradient
from dispatcher.torch.custom_op import define, is_plain_eager
from dispatcher.torch.fmha import DATA_TYPES, attend, attention_for, target_of
from dispatcher.torch.mask_mods import mask_mod_for
from dispatcher.transformers.batching import REHEARSAL, allow_batching, attend_in_cache, is_batched
from dispatcher.transformers.families import NAME, eager_keywords, means_is_causal
from dispatcher.transformers.guards import NO_WEIGHTS, watch_models
from dispatcher.transformers.lazy import plain, recipe_of
from dispatcher.transformers.masks import make_mask, watch_mask_functions
from dispatcher.transformers.packed import offsets_of, sequence_numbers

# What some models hand to their attention function, and that changes its result.
_UNSUPPORTED = {
    "indices": "attention over selected keys",
    "block_indices": "attention over selected blocks of keys",
    "sinks": "a sink for each token",
}


def register(check: str = "off") -> None:
    """Makes `attn_implementation="dispatcher"` available to every model. Call it again to change `check`.

    With `check` `"auto"`, `"full"` or `"sample"`, each attention call is held against the float64 reference,
    and the first wrong one raises a `MismatchError` that names its layer.
    """
    expect_mode(check, None)
    AttentionInterface.register(NAME, _attention if check == "off" else partial(_attention, _check=check))
    AttentionMaskInterface.register(NAME, make_mask)
    watch_mask_functions()
    watch_models()
    allow_batching()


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
    sliding_window: int | None = None,
    _check: str = "off",
    **options: Any,
) -> tuple[Any, None]:
    """From [batch, heads, length, head size] to [batch, length, heads, head size]."""
    _refuse_options(module, options)
    attend_to = partial(_in_any_mode, module, _check, softcap, scaling, dropout, s_aux)
    if is_batched(options):
        # The offsets stand for transformers' own masks, which have no axis of heads.
        if position_bias is not None or (attention_mask is not None and attention_mask.shape[1] > 1):
            raise UnsupportedError(
                f"{type(module).__name__} has a bias, which a paged cache lacks; use generate"
            )
        return attend_in_cache(attend_to, module, query, key, value, options), None
    offsets = offsets_of(module, options, query.device)
    form = recipe_of(attention_mask)
    mask, window, bias, lengths, groups = "no", None, None, None, ()
    if attention_mask is None:
        if _is_causal(module, is_causal):
            mask, window = "bottom_right", sliding_window - 1 if sliding_window else None
    elif form is not None and form.fits(query, key) and (form.mask != "no" or offsets[0] is None):
        mask, window, bias, groups = form.mask, form.window_left, form.visible, form.groups
        if form.offsets_stand_for(options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")):
            offsets, groups = (form.offsets.to(query.device),) * 2, ()
        if form.lengths is not None and offsets[0] is None:
            lengths = form.lengths.expand(key.shape[0])
        if form.used_keys < form.keys:
            key, value = key[:, :, : form.used_keys], value[:, :, : form.used_keys]
            position_bias = None if position_bias is None else position_bias[..., : form.used_keys]
    else:
        bias = plain(attention_mask)
    if REHEARSAL in options:
        looks_ahead = mask == "no" and not groups and _shows_last_key_to_first_query(bias)
        options[REHEARSAL].append((module, mask == "bottom_right", window, looks_ahead))
        return _empty_output(query, key, value).zero_(), None
    if position_bias is not None:
        bias = _combined(position_bias, bias)
    has_mask = attention_mask is not None or bias is not None
    if offsets[0] is not None and has_mask and query.shape[2] != key.shape[2]:
        raise UnsupportedError(
            f"cu_seq_lens_q packs {query.shape[2]} queries, and a cache makes {key.shape[2]} keys of them, "
            "which do not lie sequence by sequence; pass use_cache=False, or a padded batch"
        )
    if query.shape[0] != key.shape[0]:  # Learned queries serve a whole batch.
        query = query.expand(key.shape[0], -1, -1, -1)
    return attend_to(query, key, value, bias, mask, window, *offsets, lengths, None, *groups), None


def _in_any_mode(
    module: Any,
    check: str,
    softcap: float | None,
    scale: float | None,
    dropout_p: float,
    sinks: Any,
    query: Any,
    key: Any,
    value: Any,
    bias: Any,
    mask: str,
    window_left: int | None,
    *tables: Any,
) -> Any:
    """`_attend` under autocast and tracers. Its `tables` are those from `offsets_q` on."""
    query, key, value, _ = autocast(query, key, value, None)
    # Under autocast, `eager` adds these in float32, where float32's minimum stays finite.
    bias, sinks = (_widened(each, query.dtype) for each in (bias, sinks))
    arguments = (query, key, value, bias, sinks, mask, window_left, softcap, scale, check)
    if check == "off":
        return _attend(*arguments, "", *tables, dropout_p=dropout_p)
    layer = f"layer {getattr(module, 'layer_idx', '?')} ({type(module).__name__})"
    if dropout_p or needs_gradient((query, key, value, bias, sinks)):
        raise UnsupportedError(
            f"{layer} is training, and check={check!r} is for inference; "
            "call register() with no check, or use model.eval() under torch.no_grad()"
        )
    return (_attend if is_plain_eager(query) else _OP)(*arguments, layer, *tables)


def _is_causal(module: Any, keyword: bool | None) -> bool:
    """With no mask. A whole decoder always has one, so this is a layer called alone, or a user's model."""
    if (
        not means_is_causal(type(module))
        or getattr(getattr(module, "config", None), "is_causal", None) is False
    ):
        return False
    return bool(getattr(module, "is_causal", False) if keyword is None else keyword)


def _shows_last_key_to_first_query(bias: Any) -> bool:
    if bias is None:
        return True
    corner = bias[..., 0, -1]
    return bool((corner if bias.dtype == torch.bool else corner.exp() > 0).any())


def _refuse_options(module: Any, options: dict[str, Any]) -> None:
    # A model that was switched through its config has no guard, and may keep the keyword to itself.
    collected = () if torch.compiler.is_compiling() else _active_collector.get() or ()
    if options.get("output_attentions") or any(name.endswith("attentions") for name in collected):
        raise UnsupportedError(NO_WEIGHTS)
    for name, value in options.items():
        if value is None or value is False:
            continue
        if name in _UNSUPPORTED or name in eager_keywords(type(module)):
            meaning = _UNSUPPORTED.get(name, f"something that only {type(module).__name__}'s own code does")
            raise UnsupportedError(f"{name} asks for {meaning}; use attn_implementation='eager'")


def _widened(tensor: Any, dtype: Any) -> Any:
    """The kernel takes the query's dtype or float32, which holds the other half-precision type exactly."""
    return (
        tensor.float()
        if tensor is not None and tensor.dtype != dtype and tensor.dtype in DATA_TYPES
        else tensor
    )


def _combined(position_bias: Any, mask: Any) -> Any:
    """One bias from two, of which `mask` may be absent."""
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
    offsets_q: Any = None,
    offsets_k: Any = None,
    lengths: Any = None,
    block_table: Any = None,
    q_groups: Any = None,
    k_groups: Any = None,
    band: Any = None,
    *,
    dropout_p: float = 0.0,
) -> Any:
    tensors = {"q": query.transpose(1, 2), "k": key.transpose(1, 2), "v": value.transpose(1, 2)}
    shape, sound = (*tensors["q"].shape[:3], value.shape[3]), None
    if offsets_q is not None and bias is None and q_groups is None:
        tensors = {name: tensor.flatten(0, 1) for name, tensor in tensors.items()}
        tensors |= {"cu_seqlens_q": offsets_q, "cu_seqlens_k": offsets_k}
    elif offsets_q is not None:  # The kernel would count a bias or groups from the start of each sequence.
        q_own, k_own, sound = sequence_numbers(offsets_q, offsets_k, query.shape[0], query.shape[2])
        if q_groups is not None:  # Two tokens must agree in both numbers.
            q_own, k_own = q_own.long() * 2**32 + q_groups, k_own.long() * 2**32 + k_groups
        q_groups, k_groups = q_own, k_own
    if q_groups is not None:
        tensors |= {"q_groups": q_groups, "k_groups": k_groups} | ({} if band is None else {"band": band})
    tensors |= {"bias": bias, "sinks": sinks, "seqlens_k": lengths, "block_table": block_table}
    if check == "off":
        window = (window_left, None)
        (output,) = attend(
            tensors, "bshd", mask, window=window, softcap=softcap, scale=scale, dropout_p=dropout_p
        )
    else:
        fields = {"layout": "bshd", "window_left": window_left, "softcap": softcap}
        fields["mask_mod"] = mask_mod_for(tensors)
        fmha = attention_for(query.dtype, query.shape[3], value.shape[3], mask, target_of(query), **fields)
        try:
            output = fmha.run(**tensors, scale=scale, check=check).output
        except MismatchError as error:
            raise type(error)(f"{layer}: {error}", error.result) from None
    # As in the kernel, bad offsets on a GPU give NaN, because nothing waits to read them.
    return output.view(shape) if sound is None else output.masked_fill(~sound, torch.nan)


def _empty_output(query: Any, _key: Any, value: Any, *_: Any) -> Any:
    batch, heads, length, _ = query.shape
    return query.new_empty((batch, length, heads, value.shape[3]))


_OP = define(
    "transformers_attention(Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, str mask, "
    "int? window_left, float? softcap, float? scale, str check, str layer, Tensor? offsets_q=None, "
    "Tensor? offsets_k=None, Tensor? lengths=None, Tensor? block_table=None, "
    "Tensor? q_groups=None, Tensor? k_groups=None, Tensor? band=None) -> Tensor",
    _attend,
    _empty_output,
    _attend,
)
