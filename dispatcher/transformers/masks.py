"""transformers' masks, with the causal ones left unbuilt: padded, packed, windowed, chunked or with a prefix.

The kernel then skips the hidden tiles and reads a few bytes for each key. As under `eager`, causal attention
always gets a mask: its absence would leave the diagonal, and whether there is one, to a guess.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

import torch
from transformers import masking_utils
from transformers.masking_utils import causal_mask_function, eager_mask, prepare_padding_mask, sdpa_mask

from dispatcher.transformers.families import takes_boolean_masks
from dispatcher.transformers.lazy import can_be_lazy, is_capturing, lazy

_MAKERS = (
    "and_masks",
    "blockwise_overlay",
    "chunked_causal_mask_function",
    "or_masks",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
    "sliding_window_causal_mask_function",
)


@dataclass(frozen=True)
class CausalForm:
    """A mask that equals `mask` on the keys in use, with this window, this bias and these groups."""

    queries: int
    keys: int
    used_keys: int
    """A static cache has unused keys after the last query's."""
    lengths: Any
    """In a step that may be replayed, `seqlens_k` says which those are. Otherwise None."""
    window_left: int | None
    visible: Any
    """Boolean [batch, 1, 1, used keys], or None where nothing is padded."""
    offsets: Any = None
    """Where the groups are packed sequences, and could be counted: `cu_seqlens` of all tokens."""
    groups: tuple[Any, ...] = ()
    """The tensors of one of `dispatcher.torch.mask_mods`."""
    mask: str = "bottom_right"
    _agreeing: list[Any] = field(default_factory=list)

    def fits(self, query: Any, key: Any) -> bool:
        """A mask of one row may serve a whole batch, but its groups do not."""
        has_every_row = len(self.groups) == 0 or self.groups[0].shape[0] == key.shape[0]
        return has_every_row and (self.queries, self.keys) == (query.shape[2], key.shape[2])

    def offsets_stand_for(self, *given: Any) -> bool:
        """Whether there are `offsets`, and each is None or says the same. Only the first layer waits."""
        if self.offsets is None:
            return False
        for each in given:
            if each is None:
                continue
            if torch.compiler.is_compiling():  # A layer that is compiled alone cannot compare them.
                return False
            if any(each is known for known in self._agreeing):
                continue
            if each.tolist() != self.offsets.tolist():
                return False
            self._agreeing.append(each)
        return True


def make_mask(allow_is_causal_skip: bool = True, **options: Any) -> Any:
    is_boolean = takes_boolean_masks(type(options.get("config")))
    builder = sdpa_mask if is_boolean else eager_mask
    device = options.get("device", "cpu")
    # `use_vmap` comes with a caller's own overlay, whose sequences, for one, need not lie in one piece each.
    if options.get("use_vmap") or not can_be_lazy(device):
        return builder(allow_is_causal_skip=False, **options)
    # Copies, because a static cache advances its offset in place, and the caller may reuse the rest.
    for name in ("q_offset", "attention_mask", "mask_function"):
        if name in options:
            options[name] = _copy_of(options[name])

    def build() -> Any:
        return builder(allow_is_causal_skip=False, **options)

    form = _form_of(allow_is_causal_skip, **options)
    if form is None:
        return build()
    dtype = torch.bool if is_boolean else options.get("dtype", torch.float32)
    return lazy(form, build, (options["batch_size"], 1, form.queries, form.keys), dtype, device)


def _form_of(
    may_skip: bool, q_offset: Any = 0, attention_mask: Any = None, **options: Any
) -> CausalForm | None:
    function, sequences = _without_packing(options.get("mask_function", causal_mask_function))
    function, blocks = _without(function, "or_masks", "blockwise_overlay")
    (window,) = _arguments_of(function, "sliding_window_causal_mask_function") or (None,)
    chunks = _arguments_of(function, "chunked_causal_mask_function")
    if window is None and not chunks and function is not causal_mask_function:
        return None
    if options.get("allow_is_bidirectional_skip") or (window is not None and window < 1):
        return None
    # The rest are read as a bias, as is the one row of a decode step.
    extras = (sequences is not None) + (blocks is not None) + (1 if chunks else 0)  # Dynamo has no bool(()).
    if extras > 1 or (extras and sequences is None and options["q_length"] == 1):
        return None
    batch, queries, keys = options["batch_size"], options["q_length"], options["kv_length"]
    first, padding = options.get("kv_offset", 0), attention_mask
    is_recorded = torch.compiler.is_compiling() or is_capturing()
    # A caller that insists on a mask may hand it to a compiled step, whose shapes must not follow the values.
    may_read = may_skip and not is_recorded

    used, lengths = q_offset + queries - first, None
    if blocks is not None:  # A query may see later keys.
        used = keys
    elif isinstance(used, torch.Tensor) and not may_read:
        used, lengths = keys, used.int().expand(batch)
    elif not queries <= (used := int(used) if may_read else used) <= keys:
        return None
    elif used < keys and not may_read:
        used, lengths = keys, torch.full((batch,), used, dtype=torch.int32, device=options.get("device"))

    visible = offsets = None
    groups: tuple[Any, ...] = ()
    if sequences is not None:
        is_square = lengths is None and queries == keys and sequences.shape == (batch, keys)
        if padding is not None or first or not is_square:
            return None
        groups = (sequences.int(),) * 2
        if not is_recorded:  # The number of sequences would be a shape.
            starts = sequences.diff(prepend=sequences[:, :1] - 1).flatten() != 0
            offsets = torch.cat((starts, starts.new_ones(1))).nonzero()[:, 0].int()
    if padding is not None:
        visible = prepare_padding_mask(padding, keys, first)[:, None, None, first : first + used].bool()
        if may_read and visible.all():
            visible = None
    if chunks or blocks is not None:
        device = options.get("device")
        places = torch.arange(queries, device=device) + q_offset, torch.arange(used, device=device) + first
    if blocks is not None:
        groups = _block_groups(blocks, places, window)
        return CausalForm(queries, keys, keys, None, None, visible, None, groups, "no")
    if chunks:
        size, left_padding = chunks
        groups = tuple(((each - left_padding[:, None]) // size).int() for each in places)
    left = None if window is None else window - 1
    return CausalForm(queries, keys, used, lengths, left, visible, offsets, groups)


def _block_groups(blocks: Any, places: tuple[Any, Any], window: int | None) -> tuple[Any, ...]:
    """A token with a negative number is in no block, so such a query and such a key get different ones."""
    q, k = (blocks.to(each.device)[:, each].int() for each in places)
    diagonal = places[0][0] - places[1][0]
    band = torch.stack((diagonal - (window or 2**30) + 1, diagonal)).int()
    return q.clamp(min=-1), torch.where(k < 0, -2, k), band


def _without_packing(function: Any) -> tuple[Any, Any]:
    """The mask function within each packed sequence, and the number of each token's sequence, or None."""
    function, sequences = _without(function, "and_masks", "packed_sequence_mask_function")
    # Within a sequence positions rise by one, so they give the distances that indices give.
    remapped = () if sequences is None else _arguments_of(function, "remap_positions_for_packed_sequence")
    return remapped[0] if remapped else function, sequences


def _without(function: Any, joiner: str, overlay: str) -> tuple[Any, Any]:
    """If it joins a function with that overlay, the function and the overlay's tensor. Else it, and None."""
    parts = _arguments_of(function, joiner)
    found = _arguments_of(parts[1], overlay) if len(parts) == 2 else ()
    return (parts[0], found[0]) if found else (function, None)


def _copy_of(value: Any) -> Any:
    """A tensor's, or a mask function that reads copies of its tensors."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    name, arguments = getattr(value, "_made_by", ("", ()))
    return getattr(masking_utils, name)(*[_copy_of(each) for each in arguments]) if name else value


def _arguments_of(function: Any, maker: str) -> tuple[Any, ...]:
    """What transformers' function of that name was given, if it made this one."""
    name, arguments = getattr(function, "_made_by", ("", ()))
    return arguments if name == maker else ()


@cache
def watch_mask_functions() -> None:
    """Has transformers' mask functions say what they were made of. Dynamo cannot look into a closure."""
    for name in _MAKERS:
        if hasattr(masking_utils, name):
            setattr(masking_utils, name, _labelling(name, getattr(masking_utils, name)))


def _labelling(name: str, maker: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(maker)
    def make(*arguments: Any, **options: Any) -> Any:
        function = maker(*arguments, **options)
        function._made_by = ("" if options else name, arguments)
        return function

    return make
