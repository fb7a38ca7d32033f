"""The functions, in a module of the name that they have in flash-attn."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from dispatcher.errors import InputError, UnsupportedError
from dispatcher.flash_attn.append import append
from dispatcher.torch.fmha import attend

_NO_LIMIT = 2**31 - 1
_BATCHED, _PACKED = ("batch", "seqlen"), ("tokens",)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are [batch, seqlen, heads, head size]. `causal` and the window count from the bottom right.

    With `return_attn_probs` it gives the output, the LSE as [batch, heads, seqlen], and an empty tensor.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    _expect_axes(_BATCHED, q=q, k=k, v=v)
    return _attend({"q": q, "k": k, "v": v}, None, *options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with kv as [batch, seqlen, 2, heads, head size]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    k, v = _unpacked("kv", kv, _BATCHED)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with qkv as [batch, seqlen, 3, heads, head size]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    q, k, v = _unpacked("qkv", qkv, _BATCHED)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Packed sequences: q, k and v are [tokens, heads, head size], and the LSE is [heads, tokens].

    With `block_table`, k and v are [pages, page size, heads, head size]. The longest lengths are only hints.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    _expect_axes(_PACKED, q=q)
    _expect_axes(_PACKED if block_table is None else ("pages", "page size"), k=k, v=v)
    if not (isinstance(cu_seqlens_q, Tensor) and isinstance(cu_seqlens_k, Tensor)):
        raise InputError("cu_seqlens_q or cu_seqlens_k is no PyTorch tensor; expected two, of int32")
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q}
    if block_table is None:
        tensors["cu_seqlens_k"] = cu_seqlens_k
    else:
        tensors |= {"block_table": block_table, "seqlens_k": cu_seqlens_k.diff()}
    longest = None if isinstance(max_seqlen_k, Tensor) else max_seqlen_k  # Reading it would stall the host.
    return _attend(tensors, longest, *options, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with kv as [tokens, 2, heads, head size]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    k, v = _unpacked("kv", kv, _PACKED)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, return_attn_probs
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with qkv as [tokens, 3, heads, head size]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    q, k, v = _unpacked("qkv", qkv, _PACKED)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, return_attn_probs
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any k and v into the caches, after their `cache_seqlens` keys, and attends over the result.

    A cache is [batch, room, heads, head size], or with `block_table` [pages, page size, heads, head size].
    With `rotary_cos` and `rotary_sin`, k and q are turned first. Keys before `cache_leftpad` are hidden.
    """
    _expect_axes(_BATCHED, q=q)
    _expect_axes(
        _BATCHED if block_table is None else ("pages", "page size"), k_cache=k_cache, v_cache=v_cache
    )
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if cache.dtype != q.dtype:
            raise InputError(f"{name} has dtype {cache.dtype}; expected q's, {q.dtype}")
    batch, room = q.shape[0], k_cache.shape[1]
    if block_table is not None:
        if cache_batch_idx is not None:
            raise InputError(
                "block_table and cache_batch_idx both say where the keys are; expected one of them"
            )
        _expect_indices("block_table", block_table, batch, axes=2)
        room *= block_table.shape[1]
    elif cache_batch_idx is not None:  # Each sequence of the cache is then a page.
        block_table = _expect_indices("cache_batch_idx", cache_batch_idx, batch)[:, None]
    elif k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    appends = k is not None or v is not None
    if appends and cache_seqlens is None:
        raise InputError("k and v came without cache_seqlens; expected it, to say where they go")
    if not appends and (rotary_cos is not None or rotary_sin is not None):
        raise InputError("rotary_cos and rotary_sin came without k and v; expected new keys to turn")
    lengths = room if cache_seqlens is None and block_table is not None else cache_seqlens
    if isinstance(lengths, (Integral, torch.SymInt)):
        lengths = torch.full((batch,), lengths, dtype=torch.int32, device=k_cache.device)
    elif lengths is not None:
        _expect_indices("cache_seqlens", lengths, batch)
    shown = None
    if cache_leftpad is not None:
        first = _expect_indices("cache_leftpad", cache_leftpad, batch)[:, None, None, None]
        shown = torch.arange(room, device=first.device) >= first
    window = _window(window_size, causal)
    if appends:
        _expect_axes(_BATCHED, k=k, v=v)
        # A negative length must stay one, or it would show what the cache held before.
        lengths = torch.add(lengths, lengths >= 0, alpha=k.shape[1])  # type: ignore[operator,union-attr]
        tensors = {"q": q, "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "seqlens_k": lengths}
        tensors |= {"block_table": block_table, "cos": rotary_cos, "sin": rotary_sin}
        # To flash-attn, a window as wide as the cache is none.
        q = append(tensors, bool(rotary_interleaved), queries_advance=bool(min(window) < room))

    tensors = {
        "q": q,
        "k": k_cache,
        "v": v_cache,
        "seqlens_k": lengths,
        "block_table": block_table,
        "bias": shown,
    }
    options = 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, False
    result = _attend(tensors, None, *options, return_softmax_lse, num_splits or None)
    return result[:2] if return_softmax_lse else result


def _expect_indices(name: str, tensor: Any, batch: int, axes: int = 1) -> Any:
    if not (isinstance(tensor, Tensor) and tensor.dtype == torch.int32):
        raise InputError(f"{name} is no int32 tensor; expected one")
    if tensor.ndim != axes or tensor.shape[0] != batch:
        wanted = ", pages per sequence" * (axes - 1)
        raise InputError(f"{name} has shape {tuple(tensor.shape)}; expected [{batch}{wanted}], for q's batch")
    return tensor


def _expect_axes(leading: Sequence[str], **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.ndim != len(leading) + 2:
            got = f"has shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else "is no PyTorch tensor"
            raise InputError(f"{name} {got}; expected [{', '.join(leading)}, heads, head size]")


def _unpacked(name: str, tensor: Tensor, leading: Sequence[str]) -> Any:
    """One view for each letter of its name."""
    _expect_axes((*leading, str(len(name))), **{name: tensor})
    if tensor.shape[-3] != len(name):
        raise InputError(f"{name} has shape {tuple(tensor.shape)}; expected {len(name)} before the heads")
    return tensor.unbind(-3)


def _window(window_size: Sequence[int], causal: bool) -> tuple[int, int]:
    """The keys that a query sees before and after its own."""
    sides = window_size if isinstance(window_size, (tuple, list)) else ()
    if [isinstance(side, (Integral, torch.SymInt)) for side in sides] != [True, True]:
        raise InputError(f"window_size is {window_size!r}; expected (left, right), with -1 for no limit")
    left, right = [_NO_LIMIT if side < 0 else min(side, _NO_LIMIT) for side in window_size]
    return left, 0 if causal else right


def _attend(
    tensors: dict[str, Any],
    max_seqlen_k: int | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
    num_splits: int | None = None,
) -> Any:
    if return_attn_probs and dropout_p:
        raise UnsupportedError(
            "return_attn_probs with dropout asks for the attention weights, which the kernels never form; "
            "expected dropout_p=0, which gives the LSE"
        )
    left, right = _window(window_size, causal)
    if not isinstance(softcap, (Real, torch.SymFloat)):
        raise InputError(f"softcap is {softcap!r}; expected a number, with 0 for no cap")
    masked = left < _NO_LIMIT or right < _NO_LIMIT
    output, *lse = attend(
        tensors | {"alibi_slopes": alibi_slopes},
        "bshd",
        "bottom_right" if masked else "no",
        window=(left if left < _NO_LIMIT else None, right if masked and right else None),
        softcap=None if softcap <= 0 else softcap,
        lse=bool(return_attn_probs),
        scale=scale,
        dropout_p=dropout_p,
        max_seqlen_k=max_seqlen_k,
        deterministic=bool(deterministic),
        num_splits=num_splits,
    )
    if not return_attn_probs:
        return output
    # flash-attn marks a row that sees no key with +inf.
    return output, lse[0].masked_fill(lse[0] == -torch.inf, torch.inf), output.new_empty(0)
