"""transformers' boolean masks, with a note on those that are only causal, padded and windowed.

With the note, the kernel skips the hidden tiles and reads one byte for each key. The mask itself stays
complete, so a model that copies or changes it, and thereby drops the note, still gets the right result.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sdpa_mask


@dataclass(frozen=True)
class CausalForm:
    """A mask that equals `"bottom_right"` with this window and this bias."""

    window_left: int | None
    visible_keys: Any
    """Boolean [batch, 1, 1, keys], or None where nothing is padded."""


def make_mask(**options: Any) -> Any:
    mask = sdpa_mask(**options)
    if mask is not None and not torch.compiler.is_compiling():
        mask._dispatcher_form = _form_of(**options)
    return mask


def causal_form(mask: Any, queries: int, keys: int) -> CausalForm | None:
    if torch.compiler.is_compiling() or mask.shape[-2:] != (queries, keys):
        return None
    return getattr(mask, "_dispatcher_form", None)


def _form_of(
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = causal_mask_function,
    attention_mask: Any = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    config: Any = None,
    **_: Any,
) -> CausalForm | None:
    # A caller that allows no mask at all has laid no pattern of its own over it. A static cache keeps its
    # offset on the device, and has unused keys after the last query.
    if (
        not allow_is_causal_skip
        or not isinstance(q_offset, int)
        or q_offset + q_length != kv_offset + kv_length
    ):
        return None
    if local_size is None:
        if mask_function is not causal_mask_function:
            return None
    elif local_size != getattr(config, "sliding_window", None) or getattr(
        config, "attention_chunk_size", None
    ):
        return None
    padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    visible = None if padding is None else padding[:, None, None, kv_offset : kv_offset + kv_length].bool()
    return CausalForm(None if local_size is None else local_size - 1, visible)
