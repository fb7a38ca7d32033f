"""The attention under the drop-ins: a config that follows the tensors, dropout, and gradients."""

from __future__ import annotations

import os
from functools import lru_cache
from numbers import Real
from typing import Any

import torch

from dispatcher import Dispatcher, FmhaKernelConfig
from dispatcher.core.plugins.targets import expect_target
from dispatcher.errors import InputError, UnsupportedError
from dispatcher.support.forks import delays_forks
from dispatcher.torch.custom_op import define_composite, refuse_opaque
from dispatcher.torch.graph_ops import call, draw_seed
from dispatcher.torch.mask_mods import mask_mod_for

DATA_TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_MAX_HEAD_SIZE = 256


@lru_cache(maxsize=256)
@delays_forks()
def attention_for(
    dtype: Any, hdim_q: int, hdim_v: int, mask: str, target: str = "", **options: Any
) -> Dispatcher:
    """`target` is from `target_of`."""
    if dtype not in DATA_TYPES:
        raise InputError(f"query has dtype {dtype}; expected float16, bfloat16 or float32")
    for name, size in (("query", hdim_q), ("value", hdim_v)):
        if not 1 <= size <= _MAX_HEAD_SIZE:
            raise UnsupportedError(f"{name} has head size {size}; expected 1 to {_MAX_HEAD_SIZE}")
    fields = {"data_type": DATA_TYPES[dtype], "hdim_q": hdim_q, "hdim_v": hdim_v, "mask": mask}
    chosen = expect_target(target, "DISPATCHER_TARGET") if target else None
    return Dispatcher(FmhaKernelConfig(**fields, **options), chosen, None)


def target_of(query: Any) -> str:
    """Callers set nothing up here, so `DISPATCHER_TARGET` counts as it is at each call on CPU tensors."""
    return "" if query.is_cuda else os.environ.get("DISPATCHER_TARGET", "").strip()


def attend(
    tensors: dict[str, Any],
    layout: str,
    mask: str,
    *,
    window: tuple[int | None, int | None] = (None, None),
    softcap: float | None = None,
    lse: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    max_seqlen_k: int | None = None,
    deterministic: bool = False,
    num_splits: int | None = None,
) -> list[Any]:
    """The output, and any LSE. `tensors` are the op's by name, with q, k and v first; None is left out."""
    if not isinstance(dropout_p, (Real, torch.SymFloat)) or not 0 <= dropout_p <= 1:
        raise InputError(f"dropout_p is {dropout_p!r}; expected a number from 0 to 1")
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    refuse_opaque(given)
    options = (layout, mask, *window, softcap, lse, scale, dropout_p, max_seqlen_k, deterministic, num_splits)
    # Dynamo could not trace the making of a dispatcher, nor an exported program store a Python function.
    is_whole = torch.compiler.is_dynamo_compiling() or ("q_groups" in given and torch.compiler.is_compiling())
    body = _OP if is_whole else _attend
    return list(body(" ".join(given), list(given.values()), *options))


def _attend(
    names: str,
    tensors: list[Any],
    layout: str,
    mask: str,
    window_left: int | None,
    window_right: int | None,
    softcap: float | None,
    lse: bool,
    scale: float | None,
    dropout_p: float,
    max_seqlen_k: int | None,
    deterministic: bool,
    num_splits: int | None = None,
) -> list[Any]:
    q, _, v, *_ = tensors
    arguments = dict(zip(names.split(), tensors, strict=True))
    fmha = attention_for(
        q.dtype,
        int(q.shape[-1]),
        int(v.shape[-1]),
        mask,
        target_of(q),
        layout=layout,
        window_left=window_left,
        window_right=window_right,
        softcap=softcap,
        lse=lse,
        dropout=bool(dropout_p),
        mask_mod=mask_mod_for(arguments),
    )
    numbers = {"scale": scale, "max_seqlen_k": max_seqlen_k, "num_splits": num_splits}
    arguments |= {name: number for name, number in numbers.items() if number is not None}
    if dropout_p:
        arguments |= {"dropout_p": dropout_p, "dropout_seed": draw_seed(q)}
    return call(fmha, arguments, deterministic)


_OP = define_composite(
    "attention(str names, Tensor[] tensors, str layout, str mask, int? window_left, int? window_right, "
    "float? softcap, bool lse, float? scale, float dropout_p, SymInt? max_seqlen_k, bool deterministic, "
    "int? num_splits=None) -> Tensor[]",
    _attend,
)
