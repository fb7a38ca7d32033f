"""The axes of attention's outputs, and the usual faults of its kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.config import VLayout
from dispatcher.ops.common.attention.mistakes import changed_config, of_dropout, of_the_mask, of_the_scores
from dispatcher.ops.common.attention.reference import expected, expected_of
from dispatcher.ops.common.attention.reference.tensors import Heads, ReferenceInputs
from dispatcher.ops.common.attention.sequences import Lengths, lengths_of
from dispatcher.ops.common.diagnosis import BATCH, COLUMN, HEAD, TOKEN, ignored, ragged_tiles
from dispatcher.ops.fmha.problem import FmhaCall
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
    yield from of_the_mask(call, lengths)
    yield from of_the_scores(call, inputs)
    yield from _of_addresses(call, inputs)
    yield from _of_the_last_keys(call, inputs, lengths)
    yield from of_dropout(call, inputs)
    if call.config.dropout:
        unscaled = inputs["v"].astype(np.float64) * (1 - float(inputs["dropout_p"]))
        yield Mistake("the kept weights lack dropout's factor 1 / (1 - dropout_p)", inputs={"v": unscaled})
    if call.config.lse:
        yield Mistake("lse is in base 2", expected=_with_binary_lse)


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
        mistake = changed_config(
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
