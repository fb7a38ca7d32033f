"""The masks that drop-ins give as a few numbers for each token. The names of the tensors say which."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any


def same_group(b: Any, h: Any, i: Any, j: Any, q_groups: Any, k_groups: Any) -> Any:
    """Documents, or chunks."""
    return q_groups[b, i] == k_groups[b, j]


def band_or_group(b: Any, h: Any, i: Any, j: Any, q_groups: Any, k_groups: Any, band: Any) -> Any:
    """A causal mask, with the ends of `j - i` in `band`, and blocks, such as a prefix, seen whole."""
    return ((band[0] <= j - i) & (j - i <= band[1])) | same_group(b, h, i, j, q_groups, k_groups)


def mask_mod_for(names: Collection[str]) -> Any:
    return band_or_group if "band" in names else same_group if "q_groups" in names else None
