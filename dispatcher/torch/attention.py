"""PyTorch's `scaled_dot_product_attention` on our kernels."""

from __future__ import annotations

import math
from typing import Any

import torch

from dispatcher.errors import InputError, UnsupportedError
from dispatcher.torch.autograd import needs_gradient
from dispatcher.torch.custom_op import define, is_plain_eager, refuse_opaque
from dispatcher.torch.fmha import DATA_TYPES, attend, attention_for, target_of

_FLAGS = (bool, torch.SymBool)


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
    """`torch.nn.functional.scaled_dot_product_attention`, in float16, bfloat16 and float32.

    As there, `is_causal` lets query i see keys j <= i, whatever the lengths.
    """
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
    if dropout_p:
        return _train(query, key, value, attn_mask, mask, scale, enable_gqa, dropout_p)
    if is_plain_eager(query):
        if torch.is_grad_enabled() and needs_gradient((query, key, value, attn_mask)):
            return _train(query, key, value, attn_mask, mask, scale, enable_gqa)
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
        x.to(dtype) if x is not None and x.dtype in DATA_TYPES else x for x in (query, key, value, bias)
    ]
    return query, key, value, bias


def _attend(query: Any, key: Any, value: Any, bias: Any, mask: str, scale: float | None, gqa: bool) -> Any:
    q, k, v = query.shape, key.shape, value.shape
    if not _is_usual(q, k, v, gqa):
        return _attend_broadcast(query, key, value, bias, mask, scale, gqa)
    fmha = attention_for(query.dtype, q[3], v[3], mask, target_of(query))
    out = _token_major_output(query, (*q[:3], v[3])) if _is_token_major(query) else None
    if bias is None and scale is None:
        return fmha(query, key, value, out=out)
    return fmha(query, key, value, out=out, bias=bias, scale=scale)


def _is_usual(q: Any, k: Any, v: Any, gqa: bool) -> bool:
    """Whether tensors of these shapes suit the kernels as they are."""
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return False
    return bool(q[1] == k[1] or (gqa and q[1] > k[1]))


def _attend_broadcast(
    query: Any, key: Any, value: Any, bias: Any, mask: str, scale: float | None, gqa: bool
) -> Any:
    output = _empty_output(query, key, value, bias, mask, scale, gqa)
    query, key, value, bias = _folded(query, key, value, bias, output.shape)
    fmha = attention_for(query.dtype, query.shape[-1], value.shape[-1], mask, target_of(query))
    fmha(query, key, value, bias=bias, scale=scale, out=output.view(*query.shape[:3], value.shape[-1]))
    return output


def _train(
    query: Any, key: Any, value: Any, bias: Any, mask: str, scale: Any, gqa: bool, dropout_p: float = 0.0
) -> Any:
    """With gradients or dropout."""
    shape = None
    if not _is_usual(query.shape, key.shape, value.shape, gqa):
        shape = _output_shape(query, key, value, gqa)
        query, key, value, bias = _folded(query, key, value, bias, shape)
    layout, axis = ("bshd", 1) if _is_token_major(query) else ("bhsd", 2)
    tensors = {name: x.transpose(axis, 2) for name, x in (("q", query), ("k", key), ("v", value))}
    (output,) = attend(tensors | {"bias": bias}, layout, mask, scale=scale, dropout_p=dropout_p)
    return output.transpose(axis, 2) if shape is None else output.transpose(axis, 2).view(shape)


def _folded(query: Any, key: Any, value: Any, bias: Any, output: tuple[int, ...]) -> tuple[Any, ...]:
    """Any number of leading axes, folded into batch and heads. `output` is the result's shape."""
    refuse_opaque({"query": query, "key": key, "value": value, "attn_mask": bias})
    *batch, heads, length, _ = (1, *output)

    def folded(tensor: Any, count: int, rows: int, columns: int) -> Any:
        return tensor.expand(*batch, count, rows, columns).reshape(math.prod(batch), count, rows, columns)

    # K and V may differ in their head counts, and the kernels take one.
    counts = [x.shape[-3] if x.ndim > 2 else 1 for x in (key, value)]
    kv_heads = counts[0] if counts[0] == counts[1] else math.lcm(*counts)
    key, value = [
        x.repeat_interleave(kv_heads // x.shape[-3], -3) if x.ndim > 2 and 1 < x.shape[-3] < kv_heads else x
        for x in (key, value)
    ]
    if bias is not None:
        _check_mask(bias, (*output[:-1], key.shape[-2]))
        bias = folded(bias, *(1, 1, 1, *bias.shape)[-3:])
    key, value = [folded(x, kv_heads, *x.shape[-2:]) for x in (key, value)]
    return folded(query, heads, length, query.shape[-1]), key, value, bias


def _check_mask(bias: Any, scores: tuple[int, ...]) -> None:
    pairs = zip(reversed(bias.shape), reversed(scores), strict=False)
    if bias.ndim > len(scores) or any(got not in (1, wanted) for got, wanted in pairs):
        raise InputError(f"attn_mask has shape {tuple(bias.shape)}; expected one that broadcasts to {scores}")


def _empty_output(query: Any, key: Any, value: Any, _bias: Any, _mask: str, _scale: Any, gqa: bool) -> Any:
    shape = _output_shape(query, key, value, gqa)
    if len(shape) == 4 and _is_token_major(query):
        return _token_major_output(query, shape)
    return query.new_empty(shape)


def _output_shape(query: Any, key: Any, value: Any, gqa: bool) -> tuple[int, ...]:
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
    return (*leading, query.shape[-2], value.shape[-1])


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
    _train,
)
