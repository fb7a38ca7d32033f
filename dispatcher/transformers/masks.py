"""transformers' boolean masks, with a note on those that are only causal, padded and windowed.

With the note, the kernel skips the hidden tiles and reads one byte for each key. The mask itself stays
complete, so a model that copies or changes it, and thereby drops the note, still gets the right result.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.masking_utils import causal_mask_function, eager_mask, prepare_padding_mask, sdpa_mask

from dispatcher.errors import UnsupportedError


@dataclass(frozen=True)
class CausalForm:
    """A mask that equals `"bottom_right"` with this window and this bias."""

    window_left: int | None
    visible_keys: Any
    """Boolean [batch, 1, 1, keys], or None where nothing is padded."""


def make_mask(**options: Any) -> Any:
    if _knows_only_additive_masks(type(options.get("config"))):
        return eager_mask(**options)
    mask = sdpa_mask(**options)
    if mask is not None and not torch.compiler.is_compiling():
        mask._dispatcher_form = _form_of(**options)
    return mask


def causal_form(mask: Any, queries: int, keys: int) -> CausalForm | None:
    if torch.compiler.is_compiling() or mask.shape[-2:] != (queries, keys):
        return None
    return getattr(mask, "_dispatcher_form", None)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _knows_only_additive_masks(config_type: type) -> bool:
    """Such a model may add the mask to scores of its own, where a boolean or absent one would be wrong."""
    models = _model_classes(config_type.__module__.replace(".configuration_", ".modeling_"))
    # transformers loads any model with any registered name, even one that would never call it.
    if models and not any(model._can_set_attn_implementation() for model in models):
        raise UnsupportedError(
            f"models with a {config_type.__name__} have attention code of their own; "
            "use attn_implementation='eager'"
        )
    return bool(models) and not any(model._supports_sdpa or model._supports_flash_attn for model in models)


@cache
def _model_classes(module: str) -> list[Any]:
    members = vars(sys.modules[module]).values() if module in sys.modules else ()
    classes = [each for each in members if isinstance(each, type) and each.__module__ == module]
    return [each for each in classes if issubclass(each, PreTrainedModel)]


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
    ends_with_the_keys = isinstance(q_offset, int) and q_offset + q_length == kv_offset + kv_length
    if not (allow_is_causal_skip and ends_with_the_keys):
        return None
    if local_size is None:
        is_known = mask_function is causal_mask_function
    else:  # A window and a chunk both come as `local_size`.
        is_chunked = getattr(config, "attention_chunk_size", None)
        is_known = local_size == getattr(config, "sliding_window", None) and not is_chunked
    if not is_known:
        return None
    padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    visible = None if padding is None else padding[:, None, None, kv_offset : kv_offset + kv_length].bool()
    return CausalForm(None if local_size is None else local_size - 1, visible)
