"""An append's options, each on inputs where ignoring it shows."""

from __future__ import annotations

from collections.abc import Iterator

from dispatcher.ops.common.options import wide_bf16
from dispatcher.plugin import Option

TYPICAL_SIZES: tuple[dict[str, int], ...] = (
    {},
    {"seqlen_q": 1, "page_size": 16},
    {"packed": True, "page_size": 16},
)


def options() -> Iterator[Option]:
    yield wide_bf16("v")
    yield Option("hdim=80", {"hdim": 80})
    yield Option("hdim_v", {"hdim_v": 32})
    yield Option("base", {"base": 500.0})
    for style in ("interleaved", "half"):
        yield Option(f"rotary_dim with {style}", {"style": style, "rotary_dim": 24})
    yield Option("no q", sizes={"nhead_q": 0})
    yield Option("block_table", sizes={"page_size": 16})
    yield Option("cu_seqlens_q", sizes={"packed": True})
    yield Option("positions", sizes={"placed_by": "positions"})
    yield Option("positions with seqlens_k", sizes={"placed_by": "both"})
    yield Option("an empty cache", sizes={"placed_by": "neither"})
    yield Option("inv_freq", sizes={"angles": "inv_freq"})
    yield Option("cos and sin", sizes={"angles": "tables"})
    for form in ("tensor", "number"):
        yield Option(f"k_scale and v_scale as {form}s", {"kv_data_type": "fp8"}, {"kv_scales": form})
    yield Option("inplace", sizes={"inplace": True})
