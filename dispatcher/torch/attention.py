"""PyTorch's `scaled_dot_product_attention` on our kernels."""

from __future__ import annotations

import math
import os
from functools import lru_cache
from typing import Any

import torch

from dispatcher import Dispatcher, FmhaKernelConfig
from dispatcher.core.plugins.targets import expect_target
from dispatcher.errors import InputError, UnsupportedError
from dispatcher.support.forks import delays_forks
from dispatcher.torch.custom_op import define, is_plain_eager, refuse_opaque

DATA_TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_AUTOCAST_TYPES = (*DATA_TYPES, torch.float32)
_FLAGS = (bool, torch.SymBool)
_MAX_HEAD_SIZE = 256


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, forward only, in float16 and bfloat16.

    As there, `is_causal` lets query i see keys j <= i, whatever the lengths.
    """
    if dropout_p:
        raise UnsupportedError(f"dropout_p is {dropout_p}; expected 0, because the kernels are for inference")
    if not (
        isinstance(query, torch.Tensor) and isinstance(key, torch.Tensor) and isinstance(value, torch.Tensor)
    ):
        kinds = ", ".join([type(each).__name__ for each in (query, key, value)])
        raise InputError(f"query, key and value are {kinds}; expected PyTorch tensors")
    if attn_mask is not None and not isinstance(attn_mask, torch.Tensor):
        raise InputError(f"attn_mask is a {type(attn_mask).__name__}; expected a PyTorch tensor")
    if query.is_nested or key.is_nested or value.is_nested:
        raise UnsupportedError("got a nested tensor; for packed sequences use Operator and cu_seqlens_q")
    if not (isinstance(is_causal, _FLAGS) and isinstance(enable_gqa, _FLAGS)):
        raise InputError(f"is_causal and enable_gqa are {is_causal!r} and {enable_gqa!r}; expected two bools")
    mask = "top_left" if is_causal else "no"
    # By name, because importing that class loads the compiler.
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        if is_causal:
            raise InputError("attn_mask is a CausalBias and is_causal is True; expected one of them")
        mask, attn_mask = _causal_mask(attn_mask, query, key), None
    if torch._C._is_any_autocast_enabled():
        query, key, value, attn_mask = autocast(query, key, value, attn_mask)
    if is_plain_eager(query):
        return _attend(query, key, value, attn_mask, mask, scale, enable_gqa)
    refuse_opaque({"query": query, "key": key, "value": value, "attn_mask": attn_mask})
    output: torch.Tensor = _OP(query, key, value, attn_mask, mask, scale, enable_gqa)
    return output


def _causal_mask(bias: Any, query: Any, key: Any) -> str:
    """PyTorch takes any square bias for `is_causal`, whatever the scores' shape."""
    size = (bias.seq_len_q, bias.seq_len_kv)
    if bias.variant.name == "UPPER_LEFT" or size[0] == size[1]:
        return "top_left"
    scores = (*query.shape[-2:-1], *key.shape[-2:-1])
    if size != scores:  # PyTorch's kernels disagree here: they ignore its size, broadcast it, or raise.
        raise InputError(f"attn_mask is causal_lower_right{size}; expected the scores' shape, {scores}")
    return "bottom_right"


def autocast(query: Any, key: Any, value: Any, bias: Any) -> tuple[Any, Any, Any, Any]:
    """The tensors as `torch.autocast`, where it is on, has PyTorch's own attention see them."""
    device = "cuda" if query.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return query, key, value, bias
    dtype = torch.get_autocast_dtype(device)
    query, key, value, bias = [
        x.to(dtype) if x is not None and x.dtype in _AUTOCAST_TYPES else x for x in (query, key, value, bias)
    ]
    return query, key, value, bias


@lru_cache(maxsize=256)
@delays_forks()
def attention_for(
    dtype: Any, hdim_q: int, hdim_v: int, mask: str, target: str = "", **options: Any
) -> Dispatcher:
    """The dispatcher for tensors of [batch, heads, length, head size]. `target` is from `target_of`."""
    if dtype not in DATA_TYPES:
        raise InputError(
            f"query has dtype {dtype}; expected float16 or bfloat16. Cast it, or use torch.autocast"
        )
    for name, size in (("query", hdim_q), ("value", hdim_v)):
        if not 1 <= size <= _MAX_HEAD_SIZE:
            raise UnsupportedError(f"{name} has head size {size}; expected 1 to {_MAX_HEAD_SIZE}")
    fields = {"data_type": DATA_TYPES[dtype], "hdim_q": hdim_q, "hdim_v": hdim_v, "mask": mask}
    chosen = expect_target(target, "DISPATCHER_TARGET") if target else None
    return Dispatcher(FmhaKernelConfig(**fields, **options), chosen, None)


def target_of(query: Any) -> str:
    """Callers set nothing up here, so `DISPATCHER_TARGET` counts as it is at each call on CPU tensors."""
    return "" if query.is_cuda else os.environ.get("DISPATCHER_TARGET", "").strip()


def _attend(query: Any, key: Any, value: Any, bias: Any, mask: str, scale: float | None, gqa: bool) -> Any:
    q, k, v = query.shape, key.shape, value.shape
    usual = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]
    if not (usual and (q[1] == k[1] or (gqa and q[1] > k[1]))):
        return _attend_broadcast(query, key, value, bias, mask, scale, gqa)
    fmha = attention_for(query.dtype, q[3], v[3], mask, target_of(query))
    out = _token_major_output(query, (*q[:3], v[3])) if _is_token_major(query) else None
    if bias is None and scale is None:
        return fmha(query, key, value, out=out)
    return fmha(query, key, value, out=out, bias=bias, scale=scale)


def _attend_broadcast(
    query: Any, key: Any, value: Any, bias: Any, mask: str, scale: float | None, gqa: bool
) -> Any:
    """Any number of leading axes, folded into batch and heads."""
    refuse_opaque({"query": query, "key": key, "value": value, "attn_mask": bias})
    output = _empty_output(query, key, value, bias, mask, scale, gqa)
    *batch, heads, length, _ = output[None].shape

    def folded(tensor: Any, count: int, rows: int, columns: int) -> Any:
        return tensor.expand(*batch, count, rows, columns).reshape(math.prod(batch), count, rows, columns)

    # K and V may differ in their head counts, and the kernels take one.
    kv_heads = math.lcm(*[x.shape[-3] if x.ndim > 2 else 1 for x in (key, value)])
    key, value = [
        x.repeat_interleave(kv_heads // x.shape[-3], -3) if x.ndim > 2 and 1 < x.shape[-3] < kv_heads else x
        for x in (key, value)
    ]
    if bias is not None:
        _check_mask(bias, (*output.shape[:-1], key.shape[-2]))
        bias = folded(bias, *(1, 1, 1, *bias.shape)[-3:])
    attention_for(query.dtype, query.shape[-1], value.shape[-1], mask, target_of(query))(
        folded(query, heads, length, query.shape[-1]),
        folded(key, kv_heads, *key.shape[-2:]),
        folded(value, kv_heads, *value.shape[-2:]),
        bias=bias,
        scale=scale,
        out=output.view(math.prod(batch), heads, length, value.shape[-1]),
    )
    return output


def _check_mask(bias: Any, scores: tuple[int, ...]) -> None:
    pairs = zip(reversed(bias.shape), reversed(scores), strict=False)
    if bias.ndim > len(scores) or any(got not in (1, wanted) for got, wanted in pairs):
        raise InputError(f"attn_mask has shape {tuple(bias.shape)}; expected one that broadcasts to {scores}")


def _empty_output(query: Any, key: Any, value: Any, _bias: Any, _mask: str, _scale: Any, gqa: bool) -> Any:
    least = 3 if gqa else 2
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.ndim < least:
            raise InputError(f"{name} has shape {tuple(tensor.shape)}; expected at least {least} axes")
    if gqa and any(not x.shape[-3] or query.shape[-3] % x.shape[-3] for x in (key, value)):
        counts = [x.shape[-3] for x in (query, key, value)]
        raise InputError(
            f"query, key and value have {counts} heads; expected the last two to divide the first"
        )
    others = [(*x.shape[:-3], 1) if gqa else x.shape[:-2] for x in (key, value)]
    try:
        leading = torch.broadcast_shapes(query.shape[:-2], *others)
    except RuntimeError:
        shapes = [tuple(x.shape) for x in (query, key, value)]
        hint = "" if gqa else "; with fewer heads in key and value, pass enable_gqa=True"
        raise InputError(
            f"query, key and value have shapes {shapes}, whose leading axes differ{hint}"
        ) from None
    shape = (*leading, query.shape[-2], value.shape[-1])
    if len(shape) == 4 and _is_token_major(query):
        return _token_major_output(query, shape)
    return query.new_empty(shape)


def _is_token_major(query: Any) -> bool:
    """Whether its memory is [batch, length, heads, head size]. As in PyTorch, so is the output's then."""
    strides = query.stride()
    return bool(len(strides) == 4 and 0 < strides[1] < strides[2])


def _token_major_output(query: Any, shape: tuple[int, ...]) -> Any:
    _, heads, length, width = shape
    return query.new_empty_strided(shape, (length * heads * width, width, heads * width, 1))


_OP = define(
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, str mask, "
    "float? scale, bool enable_gqa) -> Tensor",
    _attend,
    _empty_output,
)
