"""What TMA can read, and how Q, K and V are described to it."""

from __future__ import annotations

import math

from dispatcher.ops.common.attention.operands import Operands, padded
from dispatcher.ops.common.attention.tma import NEEDS, PANEL, suits_tma
from dispatcher.ops.common.interface import Interface
from dispatcher.ops.fmha.tuning import HopperTile, PortableTile
from dispatcher.plugin import TensorMap, TensorSpec

_MIN_PIECE, _MAX_PIECE = 8, 32
"""Of a page, in keys. A lane looks up each piece of a tile, and a sequence's last goes row by row."""


def needs_copy(operands: Operands) -> bool:
    """TMA starts and ends a row of column-major V only on multiples of 16 bytes, or at the tensor's end."""
    return operands.column_major_v and ("seqlens_k" in operands.given or not suits_tma(operands.v_as_read))


def tma_refusal(operands: Operands) -> str | None:
    if 0 in operands.k.shape:
        return "TMA cannot describe an empty k"
    if operands.paged and operands.k.shape[2] % _MIN_PIECE:
        return f"TMA needs the pages of block_table to hold a multiple of {_MIN_PIECE} keys"
    for name, tensor in (("q", operands.q), ("k", operands.k), ("v", operands.v_as_read)):
        if not suits_tma(tensor):
            return f"TMA cannot read {name}, with strides {operands.given[name].strides}: it needs {NEEDS}"
    return None


def piece_keys(operands: Operands, tile: HopperTile | PortableTile) -> int:
    """See hopper_pages.h."""
    return math.gcd(operands.k.shape[2], tile.keys, _MAX_PIECE)


def add_maps(interface: Interface, operands: Operands, tile: HopperTile, with_q: bool) -> None:
    k, v = operands.k, operands.v_as_read
    if "cu_seqlens_k" in operands.given:
        k, v = map(_from_any_token, (k, v))
    keys = piece_keys(operands, tile) if operands.paged else tile.keys
    by_column = operands.column_major_v
    k_panel, columns = (
        tile.panel(k.shape[3], k.dtype.itemsize == 1),
        tile.panel(v.shape[3], v.dtype.itemsize == 1),
    )
    panel = math.gcd(tile.keys, PANEL) if by_column else columns
    v_rows = padded(operands.config.hdim_v) if by_column else keys
    interface.constants["kKeyPanel"], interface.constants["kValuePanel"] = k_panel, panel
    interface.add(
        "TensorMap",
        q_map=TensorMap(operands.q, (1, 1, tile.rows, PANEL)) if with_q else None,
        k_map=TensorMap(k, (1, 1, keys, k_panel), k.dtype.itemsize * k_panel),
        v_map=TensorMap(v, (1, 1, v_rows, panel), v.dtype.itemsize * panel),
        v_row_map=TensorMap(v, (1, 1, 1, columns)) if operands.paged and not tile.slices else None,
    )
    interface.add("i32", v_on_lines=math.gcd(*v.strides[:3]) % PANEL == 0, piece_keys=keys)


def _from_any_token(packed: TensorSpec) -> TensorSpec:
    """Batch b starts at token b. Tokens before a sequence then have negative indices, and read as 0."""
    return packed.view((packed.shape[2], *packed.shape[1:]), (packed.strides[2], *packed.strides[1:]))
