"""The usual faults in the scores of any pass of attention."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from pydantic import BaseModel

from dispatcher.ops.common.attention.dropout import seed_of
from dispatcher.ops.common.attention.problem import AttentionCall
from dispatcher.ops.common.attention.sequences import Lengths
from dispatcher.ops.common.diagnosis import ignored
from dispatcher.plugin import Mistake


def changed_config(call: AttentionCall, description: str, **fields: Any) -> Mistake:
    """Without validation, which would refuse a window of -1."""
    return Mistake(description, config=BaseModel.model_copy(call.config, update=fields))


def of_the_mask(call: AttentionCall, lengths: Lengths) -> Iterator[Mistake]:
    config, changed = call.config, partial(changed_config, call)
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


def of_the_scores(call: AttentionCall, inputs: Mapping[str, Any]) -> Iterator[Mistake]:
    scale = float(inputs.get("scale", call.problem.scale))
    if scale != call.problem.scale:
        yield Mistake("scale is ignored, and its default is used", inputs={"scale": None})
    yield Mistake("scale is ignored: the scores are not scaled at all", inputs={"scale": 1.0})
    yield Mistake("scale lacks the factor log2(e) that exp2 needs", inputs={"scale": scale * math.log(2)})
    yield Mistake("Q and K are ignored: every product is 0", inputs={"scale": 0.0})
    yield from ignored(inputs, "bias", "alibi_slopes", "sinks", "k_scale", "v_scale")
    for field in ("softcap", "score_mod", "mask_mod"):
        if getattr(call.config, field) is not None:
            yield changed_config(call, f"{field} is ignored", **{field: None})


def of_dropout(call: AttentionCall, inputs: Mapping[str, Any]) -> Iterator[Mistake]:
    if not call.config.dropout:
        return
    yield Mistake("dropout is ignored", inputs={"dropout_p": 0})
    yield Mistake(
        "dropout_p is taken for the share that is kept", inputs={"dropout_p": 1 - inputs["dropout_p"]}
    )
    yield Mistake("dropout_seed is ignored, and 0 is used", inputs={"dropout_seed": 0})
    yield Mistake("dropout_seed is cut to 32 bits", inputs={"dropout_seed": seed_of(inputs) % 2**32})
