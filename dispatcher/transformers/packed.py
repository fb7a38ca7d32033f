"""Sequences that share a row of the batch, with their offsets in `cu_seq_lens_q` and `cu_seq_lens_k`."""

from __future__ import annotations

from typing import Any

import torch

from dispatcher.errors import InputError, UnsupportedError
from dispatcher.transformers.guards import arrivals


def offsets_of(module: Any, options: dict[str, Any], device: Any) -> tuple[Any, Any]:
    """Both as the kernel takes them, or None twice."""
    offsets: dict[str, Any] = {name: options.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k")}
    if all(each is None for each in offsets.values()):
        return None, None
    for name, each in offsets.items():
        if not isinstance(each, torch.Tensor) or each.dtype not in (torch.int32, torch.int64):
            raise InputError(f"{name} is {each!r:.60}; expected a tensor of int32 or int64")
    q, k = offsets.values()
    if q.ndim != 1 or q.shape != k.shape or len(q) < 2:
        raise InputError(
            f"cu_seq_lens_q and cu_seq_lens_k have shapes {tuple(q.shape)} and {tuple(k.shape)}; "
            "expected [sequences + 1] for both"
        )
    if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
        raise UnsupportedError(
            "one pair of cu_seq_lens cannot describe an encoder, a decoder and the attention between them; "
            "pass a padded batch"
        )
    arrivals.has_offsets = True
    # An offset beyond int32 must stay a bad one.
    q, k = (
        each.to(device).clamp(-1, 2**31 - 1).int() if each.itemsize == 8 else each.to(device)
        for each in (q, k)
    )
    return q, k


def same_sequence(offsets_q: Any, offsets_k: Any, batch: int, length: int) -> tuple[Any, Any]:
    """Boolean [batch, 1, length, length] to lay over another mask, and whether the offsets are sound."""
    tokens = torch.arange(batch * length, device=offsets_q.device).view(batch, 1, length)
    sequence = torch.searchsorted(offsets_q.contiguous(), tokens, right=True)
    visible = (sequence[..., None] == sequence[:, :, None]) & (tokens < offsets_q[-1])[..., None]
    # In a batch of several rows, offsets that end early may have left the padding out of their count.
    ends_well = offsets_q[-1] <= length if batch == 1 else offsets_q[-1] == batch * length
    sound = (offsets_q[0] == 0) & (offsets_q.diff() >= 0).all() & (offsets_q == offsets_k).all() & ends_well
    if sound.is_cpu and not sound:
        raise InputError(
            f"cu_seq_lens_q is {offsets_q.tolist()!r:.60} and cu_seq_lens_k {offsets_k.tolist()!r:.60}; "
            f"expected the same offsets, which rise from 0 to the {batch * length} tokens"
        )
    return visible, sound
