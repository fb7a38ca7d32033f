"""The axes of an append's outputs, and the usual faults of its kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.common.diagnosis import BATCH, COLUMN, HEAD, ROW, TOKEN, ignored
from dispatcher.ops.kv_append.places import places_of
from dispatcher.ops.kv_append.problem import OUTPUTS, AppendCall, arranged
from dispatcher.plugin import Axis, Mistake


def axes(call: AppendCall) -> Mapping[str, tuple[Axis, ...]]:
    of_cache = (("page", "pages"), ROW) if "block_table" in call.arguments else (BATCH, TOKEN)
    return {
        OUTPUTS[name]: arranged(
            call.problem.axes_of(name), *((BATCH, TOKEN) if name == "q" else of_cache), HEAD, COLUMN
        )
        for name in call.problem.heads
    }


def mistakes(call: AppendCall, inputs: Mapping[str, Any]) -> Iterator[Mistake]:
    config, problem = call.config, call.problem
    if config.rope:
        other = "half" if config.style == "interleaved" else "interleaved"
        changed = config.model_copy(update={"style": other})
        yield Mistake(f"the columns have the other pairing, that of style {other}", config=changed)
    if config.rope and "seqlens_k" in inputs:
        yield from ignored(inputs, "positions")
        positions = np.resize(places_of(call, inputs).positions, (problem.batch, problem.seqlen))
        last = len(inputs["cos"]) - 1 if "cos" in inputs else None
        for step, words in ((1, "high"), (-1, "low")):
            moved = (positions + step).clip(None if last is None else 0, last)
            yield Mistake(f"each angle's position is too {words} by one", inputs={"positions": moved})
    yield from ignored(inputs, "inv_freq", "k_scale", "v_scale")
    if "k_scale" in inputs and "v_scale" in inputs:
        yield Mistake("each scale is ignored", inputs={"k_scale": None, "v_scale": None})
    for name in ("k_scale", "v_scale"):
        if name in inputs:
            yield Mistake(
                f"values are multiplied by {name}, and not divided", inputs={name: 1 / inputs[name]}
            )
    if "block_table" in inputs and (table := inputs["block_table"]).size <= problem.pages:
        in_order = np.arange(table.size).reshape(table.shape)
        yield Mistake(
            "block_table is ignored, and the pages are written in order", inputs={"block_table": in_order}
        )
