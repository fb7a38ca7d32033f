"""The check that a config's functions stay within their tensors, for each key that a query sees."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.attention.mods import mask_function, mod_tensors, score_function
from dispatcher.ops.common.attention.problem import AttentionCall
from dispatcher.ops.common.attention.sequences import Lengths, check_lengths, key_range, lengths_of
from dispatcher.plugin import Array

if TYPE_CHECKING:
    from dispatcher.tracing import ElementFunction

_BLOCK_PAIRS = 2**22


def check_indices(call: AttentionCall, inputs: Mapping[str, Any]) -> None:
    """Every check that needs the data of a tensor."""
    check_lengths(call, inputs)
    if not (tensors := {name: inputs[name] for name in mod_tensors(call.config)}):
        return
    lengths, mask = lengths_of(call, inputs), mask_function(call.config, tensors)
    extents = (call.problem.batch, call.problem.nhead_q, lengths.q.max(initial=0), lengths.k.max(initial=0))
    if not all(extents):
        return
    values = {name: (int(x.min()), int(x.max())) for name, x in tensors.items() if x.dtype.kind in "iu"}
    for field, function in (("mask_mod", mask), ("score_mod", score_function(call.config, tensors))):
        ranges = function.index_ranges(dict(zip("bhij", extents, strict=True)), values) if function else ()
        if not function or all(low >= 0 and high < tensors[n].shape[axis] for n, axis, low, high in ranges):
            continue
        for at in _blocks(call, lengths):
            if function.strays(at, tensors):
                _check_block(call, inputs, lengths, field, function, at, tensors)


def _blocks(call: AttentionCall, lengths: Lengths) -> Iterator[dict[str, Any]]:
    """Indices that broadcast to [heads, queries, keys]."""
    h = np.arange(call.problem.nhead_q)[:, None, None]
    for b, (queries, keys) in enumerate(zip(lengths.q, lengths.k, strict=True)):
        step = max(_BLOCK_PAIRS // max(keys * h.size, 1), 1)
        for start in range(0, queries, step):
            i = np.arange(start, min(start + step, queries))[:, None]
            first, end = key_range(call.config, i, queries, keys)
            yield {"b": np.int64(b), "h": h, "i": i, "j": np.arange(first.min(), end.max())}


def _check_block(
    call: AttentionCall,
    inputs: Mapping[str, Any],
    lengths: Lengths,
    field: str,
    function: ElementFunction,
    at: Mapping[str, Any],
    tensors: Mapping[str, Array],
) -> None:
    b, h, i, j = at.values()
    first, end = key_range(call.config, i, lengths.q[b], lengths.k[b])
    assert function.fault
    wrong = function.fault.exact(at, tensors) & (first <= j) & (j < end)
    if wrong.any() and field == "score_mod" and (mask := mask_function(call.config, tensors)):
        wrong = wrong & mask.exact(at, tensors)
    if wrong.any() and "bias" in call.arguments and call.arguments["bias"].dtype == bool:
        bias = inputs["bias"].reshape((1, 1, 1, 1, *inputs["bias"].shape)[-4:])
        wrong = wrong & bias[tuple(x * (size > 1) for x, size in zip((b, h, i, j), bias.shape, strict=True))]
    if not wrong.any():
        return
    head, row, column = np.argwhere(wrong.reshape((1, *wrong.shape)[-3:]))[0]
    place = {"b": b, "h": head, "i": i[row, 0], "j": j[column]}
    name, axis, index = function.strays(place, tensors)[0]
    raise InputError(
        f"{field} reads {name} at index {index} of axis {axis}, for "
        f"{', '.join(f'{letter} = {value}' for letter, value in place.items())}; "
        f"expected 0 to {tensors[name].shape[axis] - 1}, since {name} has shape {tensors[name].shape}"
    )
