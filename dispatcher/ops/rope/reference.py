"""RoPE in float64, some tokens at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.common.rotary.reference import rotations, turned
from dispatcher.ops.rope.problem import RopeCall, output_name, token_major
from dispatcher.plugin import Array, Expected, Sample

_PART_ELEMENTS = 2**18
_SAMPLED_TOKENS = 64


def expected(call: RopeCall, inputs: Mapping[str, Any], sample: Sample | None) -> Iterator[Expected]:
    config, problem = call.config, call.problem
    tensors = {name: token_major(config, inputs[name]) for name, heads in problem.heads.items() if heads}
    if not tensors:
        return
    count = problem.batch * problem.seqlen
    chosen = None if sample is None else _sampled_tokens(call, sample)
    step = max(_PART_ELEMENTS // (max(problem.heads.values()) * config.hdim), 1)
    for start in range(0, count if chosen is None else len(chosen), step):
        part = np.arange(start, min(start + step, count)) if chosen is None else chosen[start : start + step]
        batches, tokens = np.divmod(part, problem.seqlen)
        positions = tokens
        if "positions" in call.arguments:
            positions = np.broadcast_to(inputs["positions"], (problem.batch, problem.seqlen))[batches, tokens]
        cos, sin, slack = rotations(config, inputs, positions)
        angles = cos, -sin if config.inverse else sin, slack
        # With either layout, NumPy gives this index the shape [tokens, heads, hdim].
        index = (batches, tokens) if config.layout == "bshd" else (batches, slice(None), tokens)
        for name, tensor in tensors.items():
            yield Expected(output_name(name), index, *turned(config, tensor[batches, tokens], *angles))


def _sampled_tokens(call: RopeCall, sample: Sample) -> Array:
    """Indices into [batch * tokens]."""
    seqlen, axis = call.problem.seqlen, call.config.layout.index("s")
    suspects = [int(at[0] * seqlen + at[axis]) for found in sample.suspects.values() for at in found]
    batches = np.arange(0 if sample.screened else call.problem.batch)
    of_each = batches * seqlen + sample.rng.integers(0, max(seqlen, 1), batches.size)
    included = [seqlen - 1, seqlen, *suspects, *of_each]
    return sample.rows(call.problem.batch * seqlen, _SAMPLED_TOKENS, included)
