"""The axes of attention's outputs, and the usual faults of its kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel

from dispatcher.ops.common.attention.config import VLayout
from dispatcher.ops.common.attention.sequences import Lengths, lengths_of
from dispatcher.ops.common.diagnosis import BATCH, COLUMN, HEAD, TOKEN, ignored, ragged_tiles
from dispatcher.ops.fmha.problem import FmhaCall
from dispatcher.ops.fmha.reference import expected, expected_of
from dispatcher.ops.fmha.reference.tensors import Heads, ReferenceInputs
from dispatcher.plugin import Array, Axis, Expected, Mistake, Sample

_QUERY = ("query", "queries")
_TILES = (16, 32, 64, 128, 256)


def axes(call: FmhaCall) -> Mapping[str, tuple[Axis, ...]]:
    named = {"b": BATCH, "h": HEAD, "s": _QUERY, "t": TOKEN, "d": COLUMN}
    packed = "cu_seqlens_q" in call.arguments
    layouts = {"out": "thd", "lse": "ht"} if packed else {"out": call.config.layout, "lse": "bhs"}
    return {name: tuple(named[letter] for letter in layouts[name]) for name in call.outputs}


def mistakes(call: FmhaCall, inputs: Mapping[str, Any]) -> Iterator[Mistake]:
    lengths = lengths_of(call, inputs)
    yield from _of_the_mask(call, lengths)
    yield from _of_the_scores(call, inputs)
    yield from _of_addresses(call, inputs)
    yield from _of_the_last_keys(call, inputs, lengths)
    if call.config.lse:
        yield Mistake("lse is in base 2", expected=_with_binary_lse)


def _changed(call: FmhaCall, description: str, **fields: Any) -> Mistake:
    """Without validation, which would refuse a window of -1."""
    return Mistake(description, config=BaseModel.model_copy(call.config, update=fields))


def _of_the_mask(call: FmhaCall, lengths: Lengths) -> Iterator[Mistake]:
    config, changed = call.config, partial(_changed, call)
    if config.mask == "no":
        return
    left, right = config.window_left, config.window_right or 0
    edge = "window_right" if right else "the diagonal"
    yield changed(f"each query sees one key too many, past {edge}", window_right=right + 1)
    yield changed(f"each query sees one key too few, at {edge}", window_right=right - 1)
    if (lengths.q != lengths.k).any():
        other = "bottom_right" if config.mask == "top_left" else "top_left"
        yield changed(f"the mask has the other diagonal, that of {other}", mask=other)
    yield changed("mask is ignored", window_left=None, window_right=2**31)
    if left is not None:
        yield changed("each query sees one key too many, past window_left", window_left=left + 1)
        yield changed("each query sees one key too few, at window_left", window_left=left - 1)
        yield changed("window_left is ignored", window_left=None)
    if right > 1:
        yield changed("window_right is ignored", window_right=None)


def _of_the_scores(call: FmhaCall, inputs: Mapping[str, Any]) -> Iterator[Mistake]:
    scale = float(inputs.get("scale", call.problem.scale))
    if scale != call.problem.scale:
        yield Mistake("scale is ignored, and its default is used", inputs={"scale": None})
    yield Mistake("scale is ignored: the scores are not scaled at all", inputs={"scale": 1.0})
    yield Mistake("scale lacks the factor log2(e) that exp2 needs", inputs={"scale": scale * math.log(2)})
    yield Mistake("Q and K are ignored: every product is 0", inputs={"scale": 0.0})
    yield from ignored(inputs, "bias", "alibi_slopes", "sinks")
    for field in ("softcap", "score_mod", "mask_mod"):
        if getattr(call.config, field) is not None:
            yield _changed(call, f"{field} is ignored", **{field: None})


def _of_addresses(call: FmhaCall, inputs: Mapping[str, Any]) -> Iterator[Mistake]:
    count = call.problem.nhead_k
    group = call.problem.nhead_q // count
    choices: dict[str, Callable[[Array], Array]] = {
        "the first": np.zeros_like,
        "the next one": lambda h: (h // group + 1) % count,
        "its neighbour in a pair": lambda h: (h // group ^ 1) % count,
        "h % nhead_k": lambda h: h % count,
    }
    heads = np.arange(call.problem.nhead_q)
    tables = {tuple(choose(heads)): words for words, choose in reversed(choices.items())}
    for table, words in tables.items():
        if table != tuple(heads // group):
            description = f"a query head reads the wrong KV head: {words}"
            yield Mistake(description, expected=partial(_with_kv_heads, np.array(table)))
    if "block_table" in inputs:
        table = inputs["block_table"]
        in_order = np.arange(table.size).reshape(table.shape)
        yield Mistake(
            "block_table is ignored, and the pages are read in order", inputs={"block_table": in_order}
        )
    elif "cu_seqlens_q" not in inputs:
        v, config = inputs["v"], call.config
        other: VLayout = "c" if config.vlayout == "r" else "r"
        shape = call.problem.v_shape(config.layout, other)
        mistake = _changed(
            call, f'V is read in the other layout, as if vlayout were "{other}"', vlayout=other
        )
        yield replace(mistake, inputs={"v": v.reshape(shape)})


def _of_the_last_keys(call: FmhaCall, inputs: Mapping[str, Any], lengths: Lengths) -> Iterator[Mistake]:
    room, each_head = call.problem.seqlen_k, np.zeros(call.problem.nhead_q)
    sinks = inputs["sinks"].astype(np.float64) if "sinks" in inputs else -np.inf
    beyond = {"one key past the end is seen": np.ones_like(lengths.k)}
    for tile, lacking in ragged_tiles(lengths.k, _TILES, -1):
        beyond[f"keys past the end are seen, up to a multiple of {tile}"] = lacking
    for words, count in beyond.items():
        # Keys of zeros score 0 and add no value, so together they are a sink.
        as_sink = np.logaddexp(sinks, np.log(count)[:, None] + each_head)
        yield Mistake(f"{words}, as zeros", inputs={"sinks": as_sink})
        if "seqlens_k" in inputs:
            longer = np.minimum(lengths.k + count, room)
            yield Mistake(f"{words}, from the cache beyond seqlens_k", inputs={"seqlens_k": longer})
    yield from ignored(inputs, "seqlens_k")
    if "bias" not in inputs:
        lost = {"the last key is left out": np.ones_like(lengths.k)}
        for tile, rest in ragged_tiles(lengths.k, _TILES):
            lost[f"the keys after the last whole tile of {tile} are left out"] = rest
        for words, count in lost.items():
            seen = np.arange(lengths.k.max()) < (lengths.k - count)[:, None, None, None]
            yield Mistake(words, inputs={"bias": seen})


class _OtherKvHeads(ReferenceInputs):
    """Each query head has a KV head to itself, which stands for the one that `table` names."""

    def __init__(self, call: FmhaCall, inputs: Mapping[str, Any], table: Array) -> None:
        super().__init__(replace(call, problem=replace(call.problem, nhead_k=len(table))), inputs)
        self._table = table

    def keys(self, name: str, heads: Heads) -> Array:
        return super().keys(name, replace(heads, h=self._table[heads.h]))


def _with_kv_heads(
    table: Array, call: FmhaCall, inputs: Mapping[str, Any], sample: Sample | None
) -> Iterator[Expected]:
    return expected_of(_OtherKvHeads(call, inputs, table), sample)


def _with_binary_lse(call: FmhaCall, inputs: Mapping[str, Any], sample: Sample | None) -> Iterator[Expected]:
    for part in expected(call, inputs, sample):
        binary = replace(part, value=part.value / math.log(2), bound=part.bound / math.log(2))
        yield binary if part.output == "lse" else part
