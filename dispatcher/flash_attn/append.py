"""The first half of `flash_attn_with_kvcache`: the new keys and values go into the cache, and q is turned."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from dispatcher import KvAppendConfig, RopeConfig
from dispatcher.errors import InputError
from dispatcher.support.forks import delays_forks
from dispatcher.torch import Operator
from dispatcher.torch.custom_op import define_composite, refuse_opaque
from dispatcher.torch.fmha import DATA_TYPES, target_of


def append(tensors: dict[str, Any], interleaved: bool, queries_advance: bool) -> Any:
    """Gives q, turned if there are tables. Unless `queries_advance`, all stand at the first new key.

    `tensors` are those of `_append`, in its order.
    """
    refuse_opaque(tensors)
    q, cos, sin = tensors["q"], tensors["cos"], tensors["sin"]
    if q.dtype not in DATA_TYPES:
        raise InputError(f"q has dtype {q.dtype}; expected float16, bfloat16 or float32")
    if cos is not None or sin is not None:
        for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
            if not (isinstance(table, Tensor) and table.ndim == 2 and 0 < 2 * table.shape[1] <= q.shape[3]):
                raise InputError(
                    f"{name} is no table for this head size; expected [positions, 1 to {q.shape[3] // 2}]"
                )
    # Dynamo could not trace the making of an operator.
    body: Any = _OP if torch.compiler.is_dynamo_compiling() else _append
    turned = body(*tensors.values(), interleaved, queries_advance)
    return turned[0] if turned else q


@lru_cache(maxsize=256)
@delays_forks()
def _operator(config_type: Any, target: str, **fields: Any) -> Operator:
    return Operator(config_type(**fields), target or None)


def _append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seqlens_k: Tensor,
    block_table: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    queries_advance: bool,
) -> list[Any]:
    fields: dict[str, Any] = {"data_type": DATA_TYPES[q.dtype], "hdim": int(q.shape[3])}
    if cos is not None:
        fields |= {"style": "interleaved" if interleaved else "half", "rotary_dim": 2 * int(cos.shape[1])}
    write = _operator(KvAppendConfig, target_of(q), rope=cos is not None, hdim_v=int(v.shape[3]), **fields)
    operands = k, v, k_cache, v_cache, seqlens_k, block_table
    queries, keys = q.shape[1], k.shape[1]
    if cos is not None and queries == keys and (queries_advance or queries == 1):
        return [write(q, *operands, cos=cos, sin=sin)[0]]
    write(None, *operands, cos=cos, sin=sin)
    if cos is None:
        return []
    steps = torch.arange(queries, dtype=seqlens_k.dtype, device=seqlens_k.device) * queries_advance
    positions = seqlens_k[:, None] - keys + steps
    return [_operator(RopeConfig, target_of(q), **fields)(q, positions=positions, cos=cos, sin=sin)]


_OP = define_composite(
    "append_as_flash_attn(Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, "
    "Tensor seqlens_k, Tensor? block_table, Tensor? cos, Tensor? sin, bool interleaved, "
    "bool queries_advance) -> Tensor[]",
    _append,
)
