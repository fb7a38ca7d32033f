"""The functions, in a module of the name that they have in flash-attn."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from dispatcher.errors import InputError, UnsupportedError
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
) -> Any:
    if return_attn_probs and dropout_p:
        raise UnsupportedError(
            "return_attn_probs with dropout asks for the attention weights, which the kernels never form; "
            "expected dropout_p=0, which gives the LSE"
        )
    sides = window_size if isinstance(window_size, (tuple, list)) else ()
    if [isinstance(side, (Integral, torch.SymInt)) for side in sides] != [True, True]:
        raise InputError(f"window_size is {window_size!r}; expected (left, right), with -1 for no limit")
    if not isinstance(softcap, (Real, torch.SymFloat)):
        raise InputError(f"softcap is {softcap!r}; expected a number, with 0 for no cap")
    left, right = [_NO_LIMIT if side < 0 else min(side, _NO_LIMIT) for side in window_size]
    right = 0 if causal else right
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
    )
    if not return_attn_probs:
        return output
    # flash-attn marks a row that sees no key with +inf.
    return output, lse[0].masked_fill(lse[0] == -torch.inf, torch.inf), output.new_empty(0)
