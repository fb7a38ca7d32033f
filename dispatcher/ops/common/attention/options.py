"""Attention's options, each on inputs where ignoring it shows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.problem import FmhaProblem
from dispatcher.ops.common.options import wide_bf16
from dispatcher.plugin import Option

_HEADS = {"batch": 2, "nhead_q": 4, "nhead_k": 2}
_SQUARE = {"seqlen_q": 64, "seqlen_k": 64}
_CACHED = {"seqlen_k": 256, "seqlens_k": True}
_PACKED = _SQUARE | {"packed": True}
_DIAGONAL = {"mask": "bottom_right"}

TYPICAL_SIZES = (
    _HEADS | {"seqlen_q": 37, "seqlen_k": 75},
    _HEADS | {"nhead_q": 2, "seqlen_q": 128, "seqlen_k": 128},
    _HEADS | {"seqlen_q": 1, "seqlen_k": 64},
    _HEADS | {"seqlen_q": 1, "seqlen_k": 64, "page_size": 16},
    _HEADS | _PACKED,
)


def options() -> Iterator[Option]:
    yield wide_bf16("v")
    yield Option("data_type=fp32", {"data_type": "fp32"})
    for size in (64, 72, 128):
        yield Option(f"hdim_q={size}", {"hdim_q": size, "hdim_v": size})
    yield Option("hdim_v", {"hdim_v": 32})
    yield from _masks()
    yield from _scores()
    yield from _sequences()
    yield from _dropout()


def fp8_cache_options() -> Iterator[Option]:
    fp8 = {"kv_data_type": "fp8"}
    for form in ("tensor", "number"):
        yield Option(f"k_scale and v_scale as {form}s", fp8, {"kv_scales": form})
    yield Option("fp8 pages", fp8, _CACHED | {"page_size": 16})


def _masks() -> Iterator[Option]:
    yield Option("mask=causal", {"mask": "causal"}, _SQUARE)
    yield Option("rows that see no key", _DIAGONAL, {"seqlen_q": 128, "seqlen_k": 64})
    for mask, sizes in (("top_left", {}), ("bottom_right", {}), ("causal", _SQUARE)):
        yield Option(f"window_left with {mask}", {"mask": mask, "window_left": 9}, sizes)
        yield Option(f"window_right with {mask}", {"mask": mask, "window_right": 3}, sizes)
    yield Option("mask_mod", {"mask_mod": _stripes})
    yield Option("mask_mod with a tensor", {"mask_mod": _same_document})


def _scores() -> Iterator[Option]:
    yield Option("scale", sizes={"scale": 0.3})
    yield Option("softcap", {"softcap": 2.0})
    yield Option("score_mod", {"score_mod": _ripples})
    yield Option("score_mod with a tensor", {"score_mod": _by_distance})
    for kind in ("additive", "float32", "bool"):
        yield Option(f"bias={kind}", sizes={"bias": kind})
    yield Option("broadcast bias", {}, {"bias": True}, lambda given: {"bias": given["bias"][0, 0]})
    slopes = {"alibi_slopes": True}
    yield Option("alibi_slopes", sizes=slopes)
    yield Option("alibi_slopes with top_left", {"mask": "top_left", "lse": True}, slopes)
    yield Option(
        "alibi_slopes by batch",
        sizes=slopes | {"batch": 2},
        operands=lambda given: {"alibi_slopes": np.stack([given["alibi_slopes"], given["alibi_slopes"] / 8])},
    )
    yield Option("sinks", sizes={"sinks": True})
    yield Option("sinks with lse", {"lse": True}, {"sinks": True})


def _sequences() -> Iterator[Option]:
    for heads in (4, 2, 1):
        yield Option(f"nhead_k={heads} of 4", sizes={"nhead_q": 4, "nhead_k": heads})
    for name, sizes in (
        ("seqlens_k", _CACHED),
        ("cu_seqlens", _PACKED),
        ("block_table", _CACHED | {"page_size": 16}),
    ):
        yield Option(name, sizes=sizes)
        yield Option(f"{name} with bottom_right", _DIAGONAL, sizes)
    yield Option("cu_seqlens_q with block_table", sizes=_PACKED | {"page_size": 16})
    # These change no result, so a backend may ignore them.
    yield Option("max_seqlen_q", sizes=_PACKED | {"max_seqlen_q": 64})
    yield Option("max_seqlen_k", sizes=_PACKED | {"max_seqlen_k": 64})
    yield Option("num_splits", sizes={"num_splits": 3})
    yield Option(
        "problem",
        {"hdim_q": 64, "hdim_v": 64},
        _HEADS | _SQUARE,
        lambda given: {"problem": FmhaProblem(**_HEADS, **_SQUARE, hdim_q=64, hdim_v=64)},
    )


def _dropout() -> Iterator[Option]:
    dropout = {"dropout": True}
    yield Option("dropout", dropout)
    yield Option("dropout_p", dropout, {"dropout_p": 0.7})
    yield Option("negative dropout_seed", dropout, {"dropout_seed": -3})
    yield Option("dropout with lse", dropout | {"lse": True})
    yield Option("dropout with cu_seqlens", dropout, _PACKED)


def _same_document(b: Any, h: Any, i: Any, j: Any, documents: Any) -> Any:
    return documents[b, i] == documents[b, j]


def _by_distance(score: Any, b: Any, h: Any, i: Any, j: Any, table: Any) -> Any:
    return score + table[h, abs(i - j)]


def _ripples(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return 0.5 * score + (b + 2 * h + 3 * i + j) % 5


def _stripes(b: Any, h: Any, i: Any, j: Any) -> Any:
    return (b + 2 * h + 3 * i + j) % 5 != 0
