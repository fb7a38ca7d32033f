"""transformers' masks, with those that are only causal, padded, packed and windowed left unbuilt.

The kernel then skips the hidden tiles and reads one byte for each key. As under `eager`, causal attention
always gets a mask: its absence would leave the diagonal, and whether there is one, to a guess.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from transformers.masking_utils import (
    causal_mask_function,
    eager_mask,
    prepare_padding_mask,
    sdpa_mask,
    sliding_window_causal_mask_function,
)

from dispatcher.transformers.families import takes_boolean_masks
from dispatcher.transformers.lazy import LazyTensor, can_be_lazy, is_capturing


@dataclass(frozen=True)
class CausalForm:
    """A mask that equals `"bottom_right"` on the first `used_keys` keys, with this window and this bias."""

    queries: int
    keys: int
    used_keys: int
    """A static cache has unused keys after the last query's."""
    window_left: int | None
    visible_keys: Any
    """Boolean [batch, 1, 1, used keys], or None where nothing is padded."""
    build: Callable[[], Any]
    offsets: Any = None
    """Where positions that start anew have packed sequences into the rows: `cu_seqlens` of all tokens."""
    _agreeing: list[Any] = field(default_factory=list)

    def agrees_with(self, *given: Any) -> bool:
        """Whether each is None or says what `offsets` say. Only the first layer waits for the device."""
        for each in given:
            if self.offsets is None or each is None or any(each is known for known in self._agreeing):
                continue
            if each.tolist() != self.offsets.tolist():
                return False
            self._agreeing.append(each)
        return True


def make_mask(allow_is_causal_skip: bool = True, **options: Any) -> Any:
    is_boolean = takes_boolean_masks(type(options.get("config")))
    builder = sdpa_mask if is_boolean else eager_mask
    device = options.get("device", "cpu")
    # A caller that insists on a mask will read it, or hand it to a compiled step. Packing always insists.
    may_wait = can_be_lazy(device) and (
        allow_is_causal_skip or _without_packing(options.get("mask_function"))[1] is not None
    )
    if may_wait and (form := _form_of(builder, **options)):
        dtype = torch.bool if is_boolean else options.get("dtype", torch.float32)
        return LazyTensor(form, (options["batch_size"], 1, form.queries, form.keys), dtype, device)
    return builder(allow_is_causal_skip=False, **options)


def _form_of(
    builder: Any, q_offset: Any = 0, attention_mask: Any = None, **options: Any
) -> CausalForm | None:
    window, function = options.get("local_size"), options.get("mask_function", causal_mask_function)
    known = causal_mask_function if window is None else sliding_window_causal_mask_function(window)
    function, sequences = _without_packing(function)
    if not _is_same(function, known) or options.get("allow_is_bidirectional_skip"):
        return None
    if isinstance(q_offset, torch.Tensor) and is_capturing():
        return None
    # Copies, because a static cache advances its offset in place, and the caller may reuse the padding.
    q_offset, padding = int(q_offset), None if attention_mask is None else attention_mask.clone()
    queries, keys, first = options["q_length"], options["kv_length"], options.get("kv_offset", 0)
    used = q_offset + queries - first
    if not queries <= used <= keys or (window is not None and window < 1):
        return None
    visible = offsets = None
    if sequences is not None:
        whole = (options["batch_size"], keys)
        if padding is not None or q_offset or first or sequences.shape != whole or is_capturing():
            return None
        starts = sequences.diff(prepend=sequences[:, :1] - 1).flatten() != 0
        offsets = torch.cat((starts, starts.new_ones(1))).nonzero()[:, 0].int()
    if padding is not None:
        visible = prepare_padding_mask(padding, keys, first)[:, None, None, first : first + used].bool()
        if not is_capturing() and visible.all():
            visible = None

    def build() -> Any:
        return builder(q_offset=q_offset, attention_mask=padding, allow_is_causal_skip=False, **options)

    return CausalForm(queries, keys, used, None if window is None else window - 1, visible, build, offsets)


def _without_packing(function: Any) -> tuple[Any, Any]:
    """The mask function within each packed sequence, and the number of each token's sequence, or None."""
    *others, last = _arguments_of(function, "and_masks").get("mask_functions", [None])
    packing = _arguments_of(last, "packed_sequence_mask_function")
    if not packing or len(others) != 1:
        return function, None
    # Within a sequence positions rise by one, so they give the distances that indices give.
    remapped = _arguments_of(others[0], "remap_positions_for_packed_sequence")
    return remapped.get("mask_function", others[0]), packing["packed_sequence_mask"]


def _arguments_of(function: Any, maker: str) -> Mapping[str, Any]:
    """What transformers' function of that name was given, if it made this one."""
    name = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"
    made = name.startswith(f"transformers.masking_utils.{maker}.<locals>")
    return inspect.getclosurevars(function).nonlocals if made else {}


def _is_same(a: Any, b: Any) -> bool:
    """Whether two of transformers' mask functions are the same code around the same values."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        cells = [tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (a, b)]
        return a.__code__ is b.__code__ and _is_same(*cells)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return type(a) is type(b) is int and a == b
