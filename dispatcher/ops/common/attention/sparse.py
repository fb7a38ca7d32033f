"""The launches that find the tiles which `mask_mod` and a boolean bias leave: see tile_map.h."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.mods import mask_function, slots_of
from dispatcher.ops.common.attention.operands import Operands
from dispatcher.ops.common.interface import Interface
from dispatcher.plugin import Call, PlanBuilder, TensorSpec

_THREADS, _SHARED_BYTES = 512, 4096
_MAX_WORDS = 2**28
"""Of all lines together. A larger call visits every tile."""
_WORD = np.dtype(np.int32)
_COUNTS, _DIVISORS = (
    ("tiles", "whole_sections"),
    ("heads", "section_items", "section_heads", "last_section_heads"),
)
"""What `place_of` takes."""


@dataclass(slots=True)
class TileMap:
    """With no `lines`, that of a kernel which visits every tile."""

    lines: TensorSpec | None = None
    order: TensorSpec | None = None
    takers: TensorSpec | None = None
    line_length: int = 0
    batch_lines: int = 0
    head_lines: int = 0
    heads_in_line: int = 1
    counter: TensorSpec | None = None
    """Of items, which the launch that orders them has cleared."""

    @classmethod
    def reserve(
        cls, operands: Operands, tiles: int, across: int, grouped: bool, builder: PlanBuilder
    ) -> TileMap:
        """For `tiles` items of each head, a KV head if `grouped`, with up to `across` tiles each."""
        bias = None if operands.has_additive_bias else operands.bias
        mask = mask_function(operands.config, operands.given)
        if not (mask or bias):
            return cls()
        by_batch, by_head = (
            bool(mask and mask.depends_on(name)) or bool(bias and bias.strides[axis])
            for axis, name in enumerate("bh")
        )
        heads = (operands.k if grouped else operands.q).shape[1] if by_head else 1
        batch = operands.q.shape[0] if by_batch or "seqlens_k" in operands.given else 1
        count, length = batch * heads * tiles, across + 2
        if not 0 < count * length <= _MAX_WORDS or not operands.out.size:
            return cls()
        return cls(
            builder.scratch((count, length), _WORD),
            line_length=length,
            batch_lines=heads * tiles if batch > 1 else 0,
            head_lines=tiles if heads > 1 else 0,
            heads_in_line=operands.group if by_head and grouped else 1,
        )

    def add_to(self, interface: Interface) -> None:
        if self.lines or interface.is_new or interface.constants["kSparse"]:
            interface.constants["kSparse"] = self.lines is not None
            self.add_params(interface)

    def add_params(self, interface: Interface) -> None:
        interface.add("kd::i32*", lines=self.lines, order=self.order)
        interface.add("kd::u32*", takers=self.takers)
        interface.add(
            "i32",
            line_length=self.line_length,
            batch_lines=self.batch_lines,
            head_lines=self.head_lines,
            heads_in_line=self.heads_in_line,
        )

    def search(
        self,
        operands: Operands,
        interface: Interface,
        file: str,
        entry: str,
        items: int,
        slots: int,
        builder: PlanBuilder,
    ) -> None:
        """Adds the launches. `interface` is the search's, with the order of the main launch's items.

        Unless their number is given as 0, they are rearranged for so many `slots`.
        """
        assert self.lines
        places = {name: interface.arguments[name] for name in (*_COUNTS, *_DIVISORS)}
        heads = places["heads"] if self.head_lines else 1
        operands.add_sections(interface, places["tiles"], heads, heads * operands.q.shape[0])
        interface.arguments["bias_aligned"] = bool(operands.bias and operands.bias.has_aligned_rows())
        interface.headers |= operands.call.for_any_sizes(_bounds_header)
        builder.add(interface.launch(file, entry, self.lines.shape[0], _THREADS, _SHARED_BYTES))
        if not items:
            return
        self.order, self.counter = builder.scratch((items,), _WORD), builder.scratch((1,), _WORD)
        ordering = Interface()
        self.add_params(ordering)
        ordering.add("kd::i32*", item_counter=self.counter)
        ordering.add("i32", **{name: places[name] for name in _COUNTS})
        ordering.add("Divisor", **{name: places[name] for name in _DIVISORS})
        ordering.add("i32", items=items, slots=slots)
        builder.add(ordering.launch("fmha/common/order.cpp", "attention_order", 1, _THREADS, _SHARED_BYTES))


def _bounds_header(call: Call[Any, Any]) -> dict[str, str]:
    if not (mask := mask_function(call.config, call.arguments)):
        return {}
    slots = slots_of(call.config)
    text = mask.bounds_cpp("mask_bounds", slots, ("i", "j"))
    text += (
        mask.fault.bounds_cpp("fault_bounds", slots, ("i", "j"))
        if mask.fault
        else "#define fault_bounds(...) kd::point(false)\n"
    )
    return {"fmha/common/mask_bounds.h": text}
