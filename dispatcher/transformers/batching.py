"""Continuous batching: `generate_batch`, and transformers' paged cache under it.

transformers treats us as it treats FlashAttention: it builds no masks, replays CUDA graphs, and decodes
straight from the pages. In a step with a prompt, it gathers each sequence's keys itself.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization
from transformers.generation.continuous_batching import cache as paged_cache

from dispatcher import KvAppendConfig
from dispatcher.errors import UnsupportedError
from dispatcher.torch.dispatchers import shared_dispatcher
from dispatcher.torch.fmha import target_of
from dispatcher.transformers.families import NAME, is_ours
from dispatcher.transformers.packed import offsets_of
from dispatcher.transformers.probing import data_type

REHEARSAL = "dispatcher_rehearsal"
"""A keyword with a list. Attention then only adds its module, whether its mask is known, the window, and
whether a query sees later keys."""
_NEW = "dispatcher_new_keys_and_values"


@cache
def allow_batching() -> None:
    """transformers has a fixed list of the implementations that can do this, so this wraps its questions."""
    _skip_for_ours(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _accepts)
    for name in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):
        _skip_for_ours(initialization, name, lambda config, _: config._attn_implementation == NAME)
    for module in (initialization, paged_cache):
        _skip_for_ours(module, "is_flash_attention_requested", _is_our_config, answer=True)
    _note_updates()
    for name in ("warmup", "_create_batch_processor", "_get_batch_processor"):  # As versions name it.
        _wait_after(name)


def _wait_after(name: str) -> None:
    """transformers 5.17 clears its inputs on the default stream, and copies the first batch in on another.

    On a busy GPU, the zeros could land last.
    """
    if (original := getattr(ContinuousBatchingManager, name, None)) is None:
        return

    @wraps(original)
    def waiting(manager: Any, *arguments: Any, **options: Any) -> Any:
        result = original(manager, *arguments, **options)
        if is_ours(manager.model):
            torch.get_device_module(manager.model.device).synchronize(manager.model.device)
        return result

    setattr(ContinuousBatchingManager, name, waiting)


def _accepts(_manager: Any, model: Any) -> bool:
    """Whether it is ours. transformers lays its cache out by the config, whatever the layers do."""
    if not is_ours(model):
        return False
    calls: list[tuple[Any, bool, int | None, bool]] = []
    with torch.no_grad():
        tokens = torch.zeros(1, 2, dtype=torch.long, device=model.device)
        model(input_ids=tokens, use_cache=False, **{REHEARSAL: calls})
    layers = [getattr(module, "layer_idx", None) for module, *_ in calls]
    updates_cache = "cache" in inspect.signature(type(model).forward).parameters
    for (module, is_known, window, looks_ahead), layer in zip(calls, layers, strict=True):
        if layer is None or (layers.count(layer) > 1 and not updates_cache):
            problem = "has no layer of the cache to itself, for each call of its attention"
        elif looks_ahead:
            problem = "is not causal"
        elif is_known and window != _window(module):
            problem = "has another window than the one that its config gives the cache"
        else:
            continue
        raise UnsupportedError(f"{type(module).__name__} {problem}, so it cannot be batched; use generate")
    return True


def _note_updates() -> None:
    """From the pages, a model gets back only its new keys and values. We must be handed just those."""
    original = paged_cache.PagedAttentionCache.update
    if "kwargs" not in inspect.signature(original).parameters:  # In 5.17 no model calls it.
        return

    @wraps(original)
    def update(paged: Any, key_states: Any, value_states: Any, layer_idx: int, kwargs: dict[str, Any]) -> Any:
        if _is_our_config(paged.config):
            kwargs[_NEW] = key_states, value_states
        return original(paged, key_states, value_states, layer_idx, kwargs)

    paged_cache.PagedAttentionCache.update = update


def _is_our_config(config: Any = None, _: Any = None) -> bool:
    return getattr(config, "_attn_implementation", None) == NAME


def _skip_for_ours(owner: Any, name: str, applies: Callable[..., bool], answer: Any = None) -> None:
    """`applies` gets the call's first two arguments. Not every version has every name."""
    if (original := getattr(owner, name, None)) is None:
        return

    @wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return answer if applies(*arguments[:2]) else original(*arguments, **options)

    setattr(owner, name, wrapper)


def is_batched(options: dict[str, Any]) -> bool:
    return "read_index" in options and "write_index" in options


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_in_cache(
    attend: Callable[..., Any], module: Any, query: Any, key: Any, value: Any, options: dict[str, Any]
) -> Any:
    """The new tokens of all sequences lie in one row. A compiled graph would copy the cache to update it."""
    kind = _layer_type(module)
    if isinstance(options.get("cache"), paged_cache.PagedAttentionCache):  # Or else the model has done this.
        key, value = _update(options["cache"], key, value, module.layer_idx, kind, options)
    window = _window(module)
    offsets_q, offsets_k = offsets_of(module, options, query.device)
    if (table := options.get("block_table")) is None:
        return attend(query, key, value, None, "bottom_right", window, offsets_q, offsets_k)
    new_key, new_value = options.get(_NEW, (key, value))
    if key is not new_key or value is not new_value:
        raise UnsupportedError(
            f"{type(module).__name__} changes the keys or values that its cache gives it, so it cannot "
            "decode from the pages; set max_blocks_per_request=0 in the ContinuousBatchingConfig"
        )
    # Each sequence has one token, but those that pad the batch for a graph have no keys and no pages.
    lengths, pools = offsets_k.diff(), (options["k_cache"], options["v_cache"])
    _append(key, value, *pools, table, lengths, offsets_q)
    pages = (pool.transpose(1, 2) for pool in pools)
    output = attend(query.transpose(0, 2), *pages, None, "bottom_right", window, None, None, lengths, table)
    return output.transpose(0, 1)


def _layer_type(module: Any) -> str:
    """By the rule of transformers' cache. Not every model tells its attention of the window."""
    if kinds := getattr(module.config, "layer_types", None):
        return str(kinds[module.layer_idx])
    return "full_attention" if getattr(module.config, "sliding_window", None) is None else "sliding_attention"


def _window(module: Any) -> int | None:
    return int(module.config.sliding_window) - 1 if _layer_type(module) == "sliding_attention" else None


def _update(paged: Any, key: Any, value: Any, layer: int, kind: str, options: dict[str, Any]) -> Any:
    """Gives the layer's keys and values, old and new, or puts its pages in `options`. So too its offsets."""
    if not hasattr(paged, "key_cache"):
        return paged.update(key, value, layer, options)
    # transformers 5.17 leaves that to the attention.
    if isinstance(options["cu_seq_lens_k"], dict):
        options["cu_seq_lens_k"] = options["cu_seq_lens_k"][kind]
    if options.get("block_table") is None:
        gathered = paged.update(key, value, layer, options["read_index"], options["write_index"])
        return (each.transpose(0, 1)[None] for each in gathered)
    group, place = paged.layer_index_to_group_indices[layer]
    options["block_table"] = options["block_table"][group]
    options["k_cache"] = paged.key_cache[place].unflatten(0, (-1, paged.block_size))
    options["v_cache"] = paged.value_cache[place].unflatten(0, (-1, paged.block_size))
    return key, value


def _append(key: Any, value: Any, k_pages: Any, v_pages: Any, table: Any, lengths: Any, offsets: Any) -> None:
    # In later versions V's pool is K's, one page on, and K has the even pages. Outputs must not overlap.
    if v_pages.data_ptr() == k_pages[1:].data_ptr():
        k_pages, v_pages, table = k_pages[::2], v_pages[::2], table // 2
    fields = {"data_type": data_type(k_pages.dtype), "hdim": key.shape[3], "hdim_v": value.shape[3]}
    append = shared_dispatcher(KvAppendConfig, target_of(key), rope=False, **fields)
    key, value = (each[0].transpose(0, 1) for each in (key, value))
    append(None, key, value, k_pages, v_pages, seqlens_k=lengths, block_table=table, cu_seqlens_q=offsets)
