"""Sequences that share a row of the batch, with their offsets in `cu_seq_lens_q` and `cu_seq_lens_k`."""

from __future__ import annotations

import inspect
import re
import threading
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from dispatcher.errors import InputError, UnsupportedError
from dispatcher.transformers.families import is_ours, own_attention

# `has_offsets` says whether `cu_seq_lens_q` has arrived at our attention in the model's current call.
_arrivals = threading.local()


def watch_offsets(model: Any) -> None:
    """Our attention keeps sequences apart. This sees to the rest of the model, or refuses the call."""
    names = list(inspect.signature(model.forward).parameters)
    if "input_ids" not in names:  # The offsets are not meant for a vision tower.
        return
    model.register_forward_hook(_after_call, with_kwargs=True)
    # Only the innermost model is judged, as a whole may hold an audio tower that packed text never meets.
    is_innermost = sum(isinstance(each, PreTrainedModel) for each in model.modules()) == 1
    facts = (tuple(names), _obstacle(model, names), _counts_from_zero(model)) if is_innermost else None
    model.register_forward_pre_hook(partial(_before_call, facts), with_kwargs=True)


def _obstacle(model: Any, names: list[str]) -> str | None:
    """What carries one sequence into the next, whatever the attention does."""
    for module in model.modules():
        name = type(module).__name__
        is_convolution = isinstance(module, torch.nn.Conv1d) or getattr(module, "trigram_input", False)
        if is_convolution or re.search("Mamba|Recurrent|DeltaNet|Ngram|NGram", name):
            return name
    if own := own_attention(model):
        return own[0]
    return None if "position_ids" in names else "count of positions"


def _counts_from_zero(model: Any) -> bool:
    """Models of RoBERTa's kind count their positions from the padding token's number."""
    return not any(
        name.startswith("create_position_ids") for each in model.modules() for name in vars(type(each))
    )


def _before_call(facts: Any, model: Any, arguments: Any, options: dict[str, Any]) -> Any:
    if options.get("cu_seq_lens_q") is None or not is_ours(model):
        return None
    _arrivals.has_offsets = False
    if facts is None:
        return None
    names, obstacle, counts_from_zero = facts
    if obstacle:
        raise UnsupportedError(
            f"{type(model).__name__}'s {obstacle} would run across the sequences of cu_seq_lens_q; "
            "pass a padded batch"
        )
    given = {names[index]: each for index, each in enumerate(arguments)} | options
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if tokens is None:
        return None
    # Llama 4 counts its chunks, and the temperature of its other layers, along the whole row.
    has_chunks = "chunked_attention" in (getattr(model.config, "layer_types", None) or ())
    if has_chunks and tokens.shape[1] > (chunk := model.config.attention_chunk_size):
        raise UnsupportedError(
            f"{type(model).__name__}'s chunks of {chunk} tokens would run across the sequences of "
            f"cu_seq_lens_q in a row of {tokens.shape[1]}; pack shorter rows, or pass a padded batch"
        )
    if given.get("position_ids") is not None:
        return None
    if not counts_from_zero:
        raise InputError(f"position_ids is missing; {type(model).__name__} needs it with cu_seq_lens_q")
    offsets, _ = _checked(options, tokens.device)
    places = torch.arange(tokens.shape[0] * tokens.shape[1], device=tokens.device)
    sequence = (torch.searchsorted(offsets.contiguous(), places, right=True) - 1).clamp(min=0)
    positions = (places - offsets[sequence]).clamp(min=0).view(tokens.shape[:2])
    return (), given | {"position_ids": positions}


def _after_call(model: Any, _arguments: Any, options: dict[str, Any], _output: Any) -> None:
    if options.get("cu_seq_lens_q") is not None and is_ours(model) and not _arrivals.has_offsets:
        raise UnsupportedError(
            f"{type(model).__name__} does not hand cu_seq_lens_q to its attention, so the sequences "
            "could see each other; pass a padded batch"
        )


def offsets_of(module: Any, options: dict[str, Any], device: Any) -> tuple[Any, Any]:
    """Both as the kernel takes them, or None twice."""
    if options.get("cu_seq_lens_q") is None and options.get("cu_seq_lens_k") is None:
        return None, None
    if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
        raise UnsupportedError(
            "one pair of cu_seq_lens cannot describe an encoder, a decoder and the attention between them; "
            "pass a padded batch"
        )
    _arrivals.has_offsets = True
    return _checked(options, device)


def _checked(options: dict[str, Any], device: Any) -> tuple[Any, Any]:
    offsets: dict[str, Any] = {name: options.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k")}
    for name, each in offsets.items():
        if not isinstance(each, torch.Tensor) or each.dtype not in (torch.int32, torch.int64):
            raise InputError(f"{name} is {each!r:.60}; expected a tensor of int32 or int64")
    q, k = offsets.values()
    if q.ndim != 1 or q.shape != k.shape or len(q) < 2:
        raise InputError(
            f"cu_seq_lens_q and cu_seq_lens_k have shapes {tuple(q.shape)} and {tuple(k.shape)}; "
            "expected [sequences + 1] for both"
        )
    # An offset beyond int32 must stay a bad one.
    q, k = (
        each.to(device).clamp(-1, 2**31 - 1).int() if each.itemsize == 8 else each.to(device)
        for each in (q, k)
    )
    return q, k


def sequence_numbers(offsets_q: Any, offsets_k: Any, batch: int, length: int) -> tuple[Any, Any, Any]:
    """Of the queries, where a spare one has -1, and of the keys; and whether the offsets are sound."""
    tokens = torch.arange(batch * length, device=offsets_q.device).view(batch, length)
    sequence = torch.searchsorted(offsets_q.contiguous(), tokens, right=True, out_int32=True)
    # In a batch of several rows, offsets that end early may have left the padding out of their count.
    ends_well = offsets_q[-1] <= length if batch == 1 else offsets_q[-1] == batch * length
    sound = (offsets_q[0] == 0) & (offsets_q.diff() >= 0).all() & (offsets_q == offsets_k).all() & ends_well
    if sound.is_cpu and not torch.compiler.is_compiling() and not sound:
        raise InputError(
            f"cu_seq_lens_q is {offsets_q.tolist()!r:.60} and cu_seq_lens_k {offsets_k.tolist()!r:.60}; "
            f"expected the same offsets, which rise from 0 to the {batch * length} tokens"
        )
    return torch.where(tokens < offsets_q[-1], sequence, -1), sequence, sound
