"""Where in the cache the new tokens go, from the data of a call's index tensors, and that data's checks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.attention.sequences import packed_lengths, starts
from dispatcher.ops.common.kv_scales import SCALES
from dispatcher.ops.common.rotary.angles import check_angles
from dispatcher.ops.kv_append.problem import AppendCall
from dispatcher.plugin import Array, element_type, expect_within

_ROOM = "within the room for keys in a sequence"
_FLOAT32 = element_type(np.dtype(np.float32))
SCALE_RANGE = _FLOAT32.smallest_normal, _FLOAT32.largest


@dataclass(frozen=True)
class Places:
    """Of each new token but the spare ones."""

    slots: Array
    """Its row in the cache, counted through all pages."""
    positions: Array
    """For RoPE."""


def places_of(call: AppendCall, inputs: Mapping[str, Any]) -> Places:
    """Raises `InputError` for a token that has no place."""
    problem, given = call.problem, call.arguments
    counts = np.full(problem.sequences, problem.seqlen, np.int64)
    if "cu_seqlens_q" in given:
        counts = packed_lengths(inputs, "q", problem.seqlen)
    sequences = np.repeat(np.arange(problem.sequences), counts)
    keys = np.arange(sequences.size) - starts(counts)[sequences]
    if "positions" in given:
        stated = np.broadcast_to(inputs["positions"], (problem.batch, problem.seqlen))
        positions = stated.ravel()[: keys.size].astype(np.int64)

    if "seqlens_k" in given:
        lengths = inputs["seqlens_k"].astype(np.int64)
        for b in np.flatnonzero((lengths < counts) | (lengths > problem.room))[:1]:
            raise InputError(
                f"seqlens_k[{b}] is {lengths[b]}; expected {counts[b]} to {problem.room}: the length with "
                f"the new tokens, {_ROOM}"
            )
        keys += (lengths - counts)[sequences]
    elif "positions" in given:
        real = np.arange(problem.seqlen) < keys.size
        expect_within("positions", inputs["positions"], 0, problem.room - 1, _ROOM, where=real)
        keys = positions
    else:
        expect_within("the count of new tokens in sequence", counts, 0, problem.room, _ROOM)

    entries, rows = np.divmod(keys, max(problem.page_size, 1))
    pages = sequences
    if "block_table" in given:
        table = inputs["block_table"]
        used = np.zeros(table.shape, bool)
        used[sequences, entries] = True
        expect_within("block_table", table, 0, problem.pages - 1, "the pages of k_cache", where=used)
        pages = table[sequences, entries].astype(np.int64)
    return Places(pages * problem.page_size + rows, positions if "positions" in given else keys)


def check_values(call: AppendCall, inputs: Mapping[str, Any]) -> None:
    problem, given, places = call.problem, call.arguments, places_of(call, inputs)
    slots, counts = np.unique(places.slots, return_counts=True)
    for slot in slots[counts > 1][:1]:
        page, row = divmod(int(slot), problem.page_size)
        owner = "page" if "block_table" in given else "sequence"
        raise InputError(f"two new tokens go to row {row} of {owner} {page}; expected a place for each")
    last = places.positions.max(initial=-1)
    if "cos" in given and "positions" not in given and last >= (rows := given["cos"].shape[0]):
        raise InputError(f"cos and sin have {rows} rows; expected one for position {last}")
    # The positions of spare tokens are not read.
    real = {"positions": places.positions} if "cu_seqlens_q" in given else {}
    check_angles(given, {name: inputs[name] for name in ("positions", "inv_freq") if name in given} | real)
    for name in SCALES.keys() & given.keys():
        expect_within(name, np.asarray(inputs[name]), *SCALE_RANGE)
