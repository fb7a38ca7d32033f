"""The rows that a sample must hold: those with NaN or infinity, and those that a screen nominates."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from dispatcher.core.contract.dtypes import Array, is_float, is_poison

_OF_EACH_KIND = 16
_NOMINEES = 8


def suspects_of(outputs: Mapping[str, Array], distances: Mapping[str, Array]) -> dict[str, Array]:
    """For each output, [n, ndim] indices. `distances` are a screen's, of some outputs."""
    suspects = {}
    for name, array in outputs.items():
        flat = _not_finite(array)
        if name in distances and array.size:
            flat += (_furthest(distances[name].ravel()) * (array.size // distances[name].size)).tolist()
        unique = np.array(list(dict.fromkeys(flat)), np.int64)
        axes = np.unravel_index(unique, array.shape) if array.ndim else ()
        suspects[name] = np.array(axes, np.int64).reshape(array.ndim, len(unique)).T
    return suspects


def _furthest(distances: Array) -> Array:
    """The infinite ones apart: where float32 overflows, the screen is far from a right row too."""
    off = np.flatnonzero((distances > 0) & (distances < np.inf))
    if len(off) > _NOMINEES:
        off = off[np.argpartition(distances[off], -_NOMINEES)[-_NOMINEES:]]
    return np.concatenate([off, _some(np.flatnonzero(distances == np.inf))])


def _some(indices: Array) -> Array:
    return indices[:: max(len(indices) // _OF_EACH_KIND, 1)][:_OF_EACH_KIND]


def _not_finite(array: Array) -> list[int]:
    """Some flat indices that hold NaN or infinity; the unwritten ones first."""
    if is_float(array.dtype):
        words = array.view(f"u{array.dtype.itemsize}")
        exponent = np.array(np.inf, array.dtype).view(words.dtype)
        # In pieces that stay in the cache, since most outputs have none.
        pieces = np.nditer(words, ["external_loop", "buffered", "zerosize_ok"], buffersize=2**16)
        if not any((piece & exponent).max() == exponent for piece in pieces):
            return []
        odd = np.flatnonzero(words & exponent == exponent)
    else:
        odd = np.flatnonzero(is_poison(array))
    found = array.flat[odd]
    chosen: list[int] = []
    # Each kind apart, so that many rightful ones, such as the -inf of empty rows, hide no other kind.
    for kind in (odd[is_poison(found)], odd[found != found], odd[found == np.inf], odd):
        chosen += _some(kind).tolist()
    return chosen
