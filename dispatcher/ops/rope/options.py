"""RoPE's options, each on inputs where ignoring it shows."""

from __future__ import annotations

from collections.abc import Iterator

from dispatcher.ops.common.options import wide_bf16
from dispatcher.plugin import Option

_NEAR = {"max_position": 200}
_TABLES = {"angles": "tables"}

TYPICAL_SIZES = (
    {"max_position": 0},
    {"nhead_q": 2, "seqlen": 64, "max_position": 0},
    {"nhead_k": 0, "max_position": 0},
    _NEAR,
    _TABLES,
)


def options() -> Iterator[Option]:
    yield wide_bf16("q")
    for size in (64, 80, 128):
        yield Option(f"hdim={size}", {"hdim": size})
    yield Option("base", {"base": 500.0})
    for style in ("interleaved", "half"):
        yield Option(f"rotary_dim with {style}", {"style": style, "rotary_dim": 24})
    yield Option("k", sizes={"nhead_k": 2})
    yield Option("q alone", sizes={"nhead_k": 0})
    yield Option("positions", sizes=_NEAR)
    yield Option("far positions", sizes={"angles": "base", "max_position": 2**24 - 1})
    yield Option("shared positions", {}, _NEAR, lambda given: {"positions": given["positions"][0]})
    yield Option("int64 positions", {}, _NEAR, lambda given: {"positions": given["positions"].astype("i8")})
    yield Option("inv_freq", sizes={"angles": "inv_freq"})
    yield Option("cos and sin", sizes=_TABLES)
    yield Option("cos and sin by positions", sizes=_TABLES | _NEAR)
    yield Option("inplace", sizes={"inplace": True})
