"""Finds rows and keys in the tensors of a call, whatever their layout: dense, packed or paged."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.dropout import factor_of, kept
from dispatcher.ops.common.attention.mods import mod_tensors
from dispatcher.ops.common.attention.problem import AttentionCall
from dispatcher.ops.common.attention.sequences import lengths_of
from dispatcher.ops.common.kv_scales import scales_of
from dispatcher.plugin import Array


@dataclass(frozen=True)
class Heads:
    """Some KV heads whose sequences have the same lengths, so that one array operation serves them all."""

    b: Array
    """[heads, 1]: the sequence of each."""
    h: Array
    """[heads, 1]: its number among the KV heads."""
    seqlen_q: int
    seqlen_k: int


@dataclass(frozen=True)
class Rows:
    """Some queries of each of `heads`."""

    heads: Heads
    h: Array
    """[heads, rows]: the query head."""
    i: Array
    """[1, rows]: the position in the sequence."""


class ReferenceInputs:
    def __init__(self, call: AttentionCall, inputs: Mapping[str, Any]) -> None:
        self.call = call
        self.inputs = inputs
        self.lengths = lengths_of(call, inputs)
        self.of_mods = {name: inputs[name] for name in mod_tensors(call.config)}
        self.packed = "cu_seqlens_q" in call.arguments
        self.used_tokens = int(self.lengths.q.sum())
        self.group = call.problem.nhead_q // max(call.problem.nhead_k, 1)

    def row_index(self, rows: Rows) -> tuple[Array, ...]:
        """Picks [heads, rows, D] out of Q or the output."""
        if self.packed:
            return self.lse_index(rows)[::-1]
        b, h, i = self.lse_index(rows)
        return (b, h, i) if self.call.config.layout == "bhsd" else (b, i, h)

    def lse_index(self, rows: Rows) -> tuple[Array, ...]:
        b = rows.heads.b
        return (rows.h, self.lengths.q_starts[b] + rows.i) if self.packed else (b, rows.h, rows.i)

    def locate(self, output: str, indices: Array) -> tuple[Array, Array, Array]:
        """The sequence, query head and position of some elements of an output, but for the spare ones."""
        if self.packed:
            pairs = indices[:, :2] if output == "out" else indices[:, ::-1]
            token, h = pairs[pairs[:, 0] < self.used_tokens].T
            b = np.searchsorted(self.lengths.q_starts, token, side="right") - 1
            return b, h, token - self.lengths.q_starts[b]
        b, h, i = indices[:, :3].T
        return (b, i, h) if output == "out" and self.call.config.layout == "bshd" else (b, h, i)

    def queries(self, rows: Rows) -> Array:
        queries: Array = self.inputs["q"][self.row_index(rows)]
        return queries.astype(np.float64)

    def keys(self, name: str, heads: Heads) -> Array:
        """K or V as [heads, Sk, D]. What lies beyond a sequence's length is not read."""
        tensor: Array = self.inputs[name]
        config, j = self.call.config, np.arange(heads.seqlen_k)
        if "block_table" in self.call.arguments:
            slot, offset = np.divmod(j, tensor.shape[1])
            # A page that no query sees may have any number.
            pages = self.inputs["block_table"][heads.b, slot].clip(0, len(tensor) - 1)
            tensor = tensor[pages, offset, heads.h]
        elif self.packed:
            tensor = tensor[self.lengths.k_starts[heads.b] + j, heads.h]
        else:
            if name == "v" and config.vlayout == "c":
                tensor = tensor.swapaxes(2, 3)
            elif config.layout == "bshd":
                tensor = tensor.swapaxes(1, 2)
            tensor = tensor[heads.b[:, 0], heads.h[:, 0], : heads.seqlen_k]
        values = tensor.astype(np.float64)
        if config.fp8_cache:
            values *= scales_of(self.inputs, f"{name}_scale", heads.h)[..., None]
        return values

    def bias(self, rows: Rows, columns: slice) -> Array:
        """Broadcasts to [heads, rows, columns]."""
        bias: Array = self.inputs["bias"]
        bias = bias.reshape((1,) * (4 - bias.ndim) + bias.shape)
        index = (rows.heads.b, rows.h, rows.i)
        b, h, i = (axis * (size > 1) for axis, size in zip(index, bias.shape, strict=False))
        picked: Array = bias[b, h, i, slice(None) if bias.shape[3] == 1 else columns]
        return picked

    def dropout(self, rows: Rows, columns: slice) -> Array | float:
        """The factor on each weight, which broadcasts to [heads, rows, columns]."""
        if not self.call.config.dropout:
            return 1.0
        b, h, i = (index[..., None] for index in (rows.heads.b, rows.h, rows.i))
        return kept(self.inputs, b, h, i, np.arange(columns.start, columns.stop)) * factor_of(self.inputs)

    def of_heads(self, name: str, rows: Rows) -> Array:
        """[heads, rows], from an operand with a value for each query head, or for each sequence's."""
        values: Array = self.inputs[name].astype(np.float64)
        picked: Array = values[rows.h] if values.ndim == 1 else values[rows.heads.b, rows.h]
        return picked
