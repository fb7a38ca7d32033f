"""The axes of RoPE's outputs, and the usual faults of its kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.common.diagnosis import BATCH, COLUMN, HEAD, TOKEN, ignored
from dispatcher.ops.common.rotary.reference import frequencies
from dispatcher.ops.rope.problem import RopeCall
from dispatcher.plugin import Axis, Mistake


def axes(call: RopeCall) -> Mapping[str, tuple[Axis, ...]]:
    named = {"b": BATCH, "s": TOKEN, "h": HEAD, "d": COLUMN}
    return dict.fromkeys(call.outputs, tuple(named[letter] for letter in call.config.layout))


def mistakes(call: RopeCall, inputs: Mapping[str, Any]) -> Iterator[Mistake]:
    config, angles = call.config, call.problem.angles

    def changed(description: str, **fields: Any) -> Mistake:
        return Mistake(description, config=config.model_copy(update=fields))

    other = "half" if config.style == "interleaved" else "interleaved"
    yield changed(f"the columns have the other pairing, that of style {other}", style=other)
    positions = inputs.get("positions", np.arange(call.problem.seqlen)).astype(np.int64)
    backwards = {"sin": -inputs["sin"]} if angles == "tables" else {"positions": -positions}
    yield Mistake("the pairs turn backwards: the sine has the wrong sign", inputs=backwards)
    rows = len(inputs["cos"]) if angles == "tables" else np.inf
    if call.problem.seqlen <= rows:
        yield from ignored(inputs, "positions")
    for step, words in ((1, "high"), (-1, "low")):
        moved = (positions + step).clip(0, rows - 1) if angles == "tables" else positions + step
        yield Mistake(f"each position is too {words} by one", inputs={"positions": moved})
    if positions.ndim == 2 and len(positions) > 1:
        yield Mistake("every batch has the positions of the first", inputs={"positions": positions[0]})
    yield from ignored(inputs, "inv_freq")
    if angles == "base":
        if "base" in config.model_fields_set:
            yield changed("base is ignored, and its default is used", base=type(config)().base)
        if 2 * config.pairs < config.hdim:
            yield changed("rotary_dim is ignored", rotary_dim=config.hdim // 2 * 2)
            slower = frequencies(config) ** (2 * config.pairs / config.hdim)
            yield Mistake("the frequencies follow hdim, and not rotary_dim", inputs={"inv_freq": slower})
