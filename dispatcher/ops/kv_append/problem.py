"""The arguments of an append, checked, and its sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.kv_scales import SCALES, check_scales
from dispatcher.ops.common.rotary.angles import POSITION_LIMIT, angle_source
from dispatcher.ops.kv_append.config import KvAppendConfig
from dispatcher.plugin import Call, TensorSpec, expect_tensor

NEEDED = ("k", "v", "k_cache", "v_cache")
ARGUMENTS = (
    "q", *NEEDED, "seqlens_k", "block_table", "cu_seqlens_q", "positions", "inv_freq", "cos", "sin", *SCALES,
    "inplace",
)  # fmt: skip
OUTPUTS = {"q": "q_out", "k": "k_cache_out", "v": "v_cache_out"}
"""Where each new tensor goes."""
INDEX = np.dtype(np.int32)


@dataclass(frozen=True)
class AppendProblem:
    batch: int
    seqlen: int
    """Of the new tensors. Packed, they are a batch of one."""
    sequences: int
    heads: Mapping[str, int]
    """Of `k`, `v`, and `q` if it was given."""
    pages: int
    page_size: int
    """A plain cache has one page for each sequence."""
    room: int
    """For the keys of one sequence."""
    new_axes: str
    cache_axes: str
    """In the order of the tensors, where "b" is the batch or the pages."""
    inplace: bool

    @property
    def tokens(self) -> int:
        return self.batch * self.seqlen

    def axes_of(self, tensor: str) -> str:
        """Those of the output that `q`, `k` or `v` goes to."""
        return self.new_axes if tensor == "q" else self.cache_axes


AppendCall: TypeAlias = Call[KvAppendConfig, AppendProblem]


def arranged(axes: str, *sizes: Any) -> tuple[Any, ...]:
    """Four values for the batch, tokens, heads and columns, in the order of `axes`."""
    return tuple(sizes["bshd".index(axis)] for axis in axes)


def token_major(tensor: TensorSpec, axes: str) -> TensorSpec:
    """A view as [batch, tokens, heads, columns]."""
    if "b" not in axes:
        return tensor.broadcast_to((1, *tensor.shape))
    return tensor.transpose(*map(axes.index, "bshd"))


def infer_problem(config: KvAppendConfig, arguments: Mapping[str, Any]) -> AppendProblem:
    _check_combination(config, arguments)
    packed, paged = "cu_seqlens_q" in arguments, "block_table" in arguments
    new_axes, cache_axes = "shd" if packed else config.layout, "bshd" if paged else config.layout

    def sizes(name: str, axes: str, *wanted: int | str) -> tuple[int, ...]:
        dtype = config.kv_dtype if name.endswith("cache") else config.dtype
        tensor = expect_tensor(arguments, name, dtype, arranged(axes, *wanted, config.columns(name[0])))
        return token_major(tensor, axes).shape[:3]

    batch, seqlen, kv_heads = sizes("k", new_axes, "batch", "tokens", "KV heads")
    sizes("v", new_axes, batch, seqlen, kv_heads)
    heads = {"q": sizes("q", new_axes, batch, seqlen, "heads")[2]} if "q" in arguments else {}
    sequences = batch
    if packed:
        sequences = expect_tensor(arguments, "cu_seqlens_q", INDEX, ["sequences + 1"]).shape[0] - 1
        if sequences < 0:
            raise InputError("cu_seqlens_q is empty; expected one more offset than there are sequences")
    outer: tuple[int | str, ...] = ("pages", "page size") if paged else (sequences, "room")
    pages, page_size, _ = sizes("k_cache", cache_axes, *outer, kv_heads)
    sizes("v_cache", cache_axes, pages, page_size, kv_heads)
    room = page_size
    if paged:
        room *= expect_tensor(arguments, "block_table", INDEX, [sequences, "pages per sequence"]).shape[1]
    if "seqlens_k" in arguments:
        expect_tensor(arguments, "seqlens_k", INDEX, [sequences])
    if not packed and seqlen > room:
        raise InputError(f"k has {seqlen} tokens; expected at most {room}, the room for keys in a sequence")
    if room >= POSITION_LIMIT:
        raise InputError(f"the cache has room for {room} keys in a sequence; expected fewer than 2^31")
    # Without `positions`, only `places_of` knows how many rows the tables need.
    angle_source(config, arguments, batch, seqlen if "positions" in arguments else min(seqlen, 1))
    check_scales(arguments, config.fp8_cache, kv_heads)
    heads |= {"k": kv_heads, "v": kv_heads}
    inplace = bool(arguments.get("inplace"))
    return AppendProblem(
        batch, seqlen, sequences, heads, pages, page_size, room, new_axes, cache_axes, inplace
    )


def _check_combination(config: KvAppendConfig, arguments: Mapping[str, Any]) -> None:
    for name in NEEDED:
        if name not in arguments:
            raise InputError(f"{name} is missing; kv_append expects q or None, then {', '.join(NEEDED)}")
    only_for_rope = ("q", "inv_freq", "cos", "sin", *(["positions"] if "seqlens_k" in arguments else []))
    for name in () if config.rope else only_for_rope:
        if name in arguments:
            raise InputError(
                f"{name} came, and the config has rope=False; expected only what the append needs"
            )
    inplace = arguments.get("inplace", False)
    if not isinstance(inplace, bool | np.bool_):
        raise InputError(f"inplace is {inplace!r:.60}; expected True or False")
    if inplace and "q" not in arguments:
        raise InputError("inplace came without q; expected q, since the caches are always written in place")
