"""The axes of the gradients, and the usual faults of backward kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.mistakes import of_dropout, of_the_mask, of_the_scores
from dispatcher.ops.common.attention.sequences import lengths_of
from dispatcher.ops.common.diagnosis import BATCH, COLUMN, HEAD, TOKEN, ignored
from dispatcher.ops.fmha_bwd.problem import BackwardCall, forward_call
from dispatcher.ops.fmha_bwd.reference import expected
from dispatcher.plugin import Axis, Expected, Mistake, Sample

_NAMES = {"b": BATCH, "h": HEAD, "q": ("query", "queries"), "k": ("key", "keys"), "t": TOKEN, "d": COLUMN}


def axes(call: BackwardCall) -> Mapping[str, tuple[Axis, ...]]:
    layout = "thd" if "cu_seqlens_q" in call.arguments else call.config.layout
    of_keys = layout.replace("s", "k")
    layouts = {"dq": layout.replace("s", "q"), "dk": of_keys, "dbias": "bhqk", "dsinks": "h"}
    layouts["dv"] = "bhdk" if call.config.vlayout == "c" else of_keys
    return {
        name: tuple(_NAMES[letter] for letter in layouts[name][len(layouts[name]) - output.ndim :])
        for name, output in call.outputs.items()
    }


def mistakes(call: BackwardCall, inputs: Mapping[str, Any]) -> Iterator[Mistake]:
    forward = forward_call(call)
    if scale := float(inputs.get("scale", forward.problem.scale)):
        for outputs in (("dq",), ("dk",), ("dq", "dk")):
            words = f"the factor scale is missing from {' and '.join(outputs)}"
            yield Mistake(words, expected=partial(_scaled, outputs, 1 / scale))
    yield Mistake(
        "the row sums of dout * o are not subtracted from dP", inputs={"o": np.zeros_like(inputs["o"])}
    )
    yield from ignored(inputs, "dlse")
    if "dlse" in inputs:
        yield Mistake("dlse has the wrong sign", inputs={"dlse": -inputs["dlse"]})
    yield Mistake(
        "lse is read as if it were in base 2", inputs={"lse": inputs["lse"] * np.float32(math.log(2))}
    )
    if forward.problem.nhead_q > forward.problem.nhead_k:
        yield Mistake("dk and dv take only the first query head of each group", expected=_of_first_heads)
    yield from of_the_mask(forward, lengths_of(forward, inputs))
    yield from of_dropout(forward, inputs)
    needed = {f"{name} is ignored" for name in call.config.differentiated}
    yield from (each for each in of_the_scores(forward, inputs) if each.description not in needed)


def _scaled(
    outputs: tuple[str, ...],
    factor: float,
    call: BackwardCall,
    inputs: Mapping[str, Any],
    sample: Sample | None,
) -> Iterator[Expected]:
    for part in expected(call, inputs, sample):
        scaled = replace(part, value=part.value * factor, bound=part.bound * abs(factor), rounding=None)
        yield scaled if part.output in outputs else part


def _of_first_heads(
    call: BackwardCall, inputs: Mapping[str, Any], sample: Sample | None
) -> Iterator[Expected]:
    sizes, dout = call.problem.sizes, inputs["dout"]
    first = np.arange(sizes.nhead_q)[:, None] % (sizes.nhead_q // sizes.nhead_k) == 0
    silenced = {"dout": dout * (first[..., None] if axes(call)["dq"][-3] == HEAD else first)}
    silenced |= {"dlse": inputs["dlse"] * first} if "dlse" in inputs else {}
    for given, of_keys in ((inputs, False), ({**inputs, **silenced}, True)):
        yield from (
            part for part in expected(call, given, sample) if (part.output in ("dk", "dv")) == of_keys
        )
