"""The sizes and features that `sample_inputs` can be asked for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.attention.sequences import Lengths
from dispatcher.ops.fmha.config import FmhaKernelConfig
from dispatcher.plugin import Array, expect_choice, expect_integer, expect_sizes

COUNTS = ("batch", "nhead_q", "nhead_k", "seqlen_q", "seqlen_k")
FLAGS = ("packed", "alibi_slopes", "sinks")
PASSED_ON = ("scale", "num_splits", "max_seqlen_q", "max_seqlen_k")
NAMES = (*COUNTS, "seqlens_q", "seqlens_k", "page_size", "bias", *FLAGS, *PASSED_ON)
BIAS_KINDS = ("additive", "float32", "bool")
MAX_BATCH = 2**24
"""The lengths are drawn before the memory of the call can be estimated."""


@dataclass(frozen=True)
class Sizes:
    """docs/attention.md describes each name."""

    nhead_q: int
    nhead_k: int
    lengths: Lengths
    room: int
    """Keys that each sequence has room for, unless they are packed."""
    seqlen_q: int
    packed: bool
    cached: bool
    """Whether the call has `seqlens_k`."""
    page_size: int | None
    bias: str | None
    alibi_slopes: bool
    sinks: bool


def read_sizes(config: FmhaKernelConfig, rng: np.random.Generator, given: Mapping[str, Any]) -> Sizes:
    expect_sizes("attention", given, NAMES)
    counts = {name: expect_integer(given, name, 0) for name in COUNTS if given.get(name) is not None}
    if "batch" in counts:
        expect_integer(counts, "batch", 0, MAX_BATCH)
    given = {name: bool(value) if isinstance(value, np.bool_) else value for name, value in given.items()}
    given = {name: value for name, value in given.items() if value is not None and value is not False}
    for name in FLAGS:
        if given.get(name, True) is not True:
            raise InputError(f"{name} is {given[name]!r:.60}; expected true or false")
    bias = "additive" if given.get("bias") is True else given.get("bias")
    if bias is not None:
        expect_choice({"bias": bias}, "bias", BIAS_KINDS)

    listed = {
        name: _listed(given, name) for name in ("seqlens_q", "seqlens_k") if given.get(name, True) is not True
    }
    for name, values in listed.items():
        longest = int(values.max(initial=0))
        if counts.setdefault("batch", values.size) != values.size:
            raise InputError(f"{name} lists {values.size} lengths; expected {counts['batch']}, the batch")
        if counts.setdefault(limit := name.replace("seqlens", "seqlen"), longest) < longest:
            raise InputError(f"{name} holds {longest}; expected at most {counts[limit]}, which is {limit}")
    batch = counts.get("batch", 2)
    nhead_k = counts.get("nhead_k", counts.get("nhead_q", 2))
    nhead_q = counts.get("nhead_q", 2 * nhead_k)
    if nhead_q % nhead_k if nhead_k else nhead_q:
        raise InputError(f"nhead_q is {nhead_q}; expected a multiple of nhead_k, which is {nhead_k}")
    square = config.mask == "causal"
    seqlen_q = counts.get("seqlen_q", counts.get("seqlen_k", 137))
    seqlen_k = counts.get("seqlen_k", counts.get("seqlen_q", 137 if square else 171))

    packed = "packed" in given or "seqlens_q" in given
    page_size = expect_integer(given, "page_size", 1) if "page_size" in given else None
    cached = page_size is not None or ("seqlens_k" in given and not packed)

    def lengths(name: str, longest: int, vary: bool) -> Array:
        if name in listed:
            return listed[name]
        return np.where((np.arange(batch) > 0) & vary, rng.integers(0, longest + 1, batch), longest)

    queries = lengths("seqlens_q", seqlen_q, packed)
    keys = lengths("seqlens_k", seqlen_k, packed or cached)
    if square and (packed or cached) and "seqlens_k" not in listed:
        keys = np.minimum(queries, seqlen_k)
    elif square and packed and "seqlens_q" not in listed:
        queries = keys
    room = seqlen_k + -seqlen_k % (page_size or 1)
    flags = ("alibi_slopes" in given, "sinks" in given)
    return Sizes(
        nhead_q, nhead_k, Lengths(queries, keys), room, seqlen_q, packed, cached, page_size, bias, *flags
    )


def _listed(given: Mapping[str, Any], name: str) -> Array:
    values = given[name]
    if not isinstance(values, list | tuple):
        raise InputError(f"{name} is {values!r:.60}; expected a list of lengths, or true for random ones")
    return np.array([expect_integer({name: value}, name, 0) for value in values], np.int64)
