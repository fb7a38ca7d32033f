"""What TMA can read, and how Q, K and V are described to it."""

from __future__ import annotations

import math
from dataclasses import replace

from dispatcher.ops.common.attention.operands import Operands, padded
from dispatcher.ops.common.interface import Interface
from dispatcher.ops.fmha.tuning import HopperTile
from dispatcher.plugin import TensorMap, TensorSpec

_PANEL, _CLASSES = 64, 8
_MIN_PIECE, _MAX_PIECE = 8, 32
"""Of a page, in keys. A lane looks up each piece of a tile, and a sequence's last goes row by row."""
_MAX_STRIDE_BYTES = 2**40


def needs_staging(operands: Operands) -> bool:
    """TMA starts and ends a row of column-major V only on multiples of 16 bytes, or at the tensor's end."""
    return operands.column_major_v and ("seqlens_k" in operands.given or not _suits_tma(operands.v_as_read))


def tma_refusal(operands: Operands) -> str | None:
    if not operands.k.size:
        return "TMA cannot describe an empty k"
    if operands.paged and operands.k.shape[2] % _MIN_PIECE:
        return f"TMA needs the pages of block_table to hold a multiple of {_MIN_PIECE} keys"
    for name, tensor in (("q", operands.q), ("k", operands.k), ("v", operands.v_as_read)):
        if name == "v" and needs_staging(operands):
            suits = _has_classes(tensor)
            need = f"heads that start on multiples of 16 bytes, with contiguous rows in groups of {_CLASSES}"
        else:
            suits, need = _suits_tma(tensor), "contiguous rows that start on multiples of 16 bytes"
        if not suits:
            strides = operands.given[name].strides
            return f"TMA cannot read {name}, with strides {strides}: it needs {need}, and no negative stride"
    return None


def add_maps(interface: Interface, operands: Operands, tile: HopperTile, with_q: bool) -> None:
    k, v = operands.k, operands.v_as_read
    if "cu_seqlens_k" in operands.given:
        k, v = map(_from_any_token, (k, v))
    keys = math.gcd(k.shape[2], tile.keys, _MAX_PIECE) if operands.paged else tile.keys
    by_column = operands.column_major_v and not tile.staging_buffers
    panel = math.gcd(tile.keys, _PANEL) if by_column else _PANEL
    if tile.staging_buffers:
        panels = -(-operands.config.hdim_v // _PANEL)
        strips = 1 if 8 % panels else panels  # `kStripsInBox`
        v_map = TensorMap(_in_classes(v), (1, 1, 8 * strips, keys + 8), swizzle_bytes=0)
    else:
        v_map = TensorMap(v, (1, 1, padded(operands.config.hdim_v) if by_column else keys, panel), 2 * panel)
    interface.constants |= {"kColumnMajorV": by_column, "kValuePanel": panel}
    interface.add(
        "TensorMap",
        q_map=TensorMap(operands.q, (1, 1, tile.rows, _PANEL)) if with_q else None,
        k_map=TensorMap(k, (1, 1, keys, _PANEL)),
        v_map=v_map,
        v_row_map=TensorMap(v, (1, 1, 1, _PANEL)) if operands.paged else None,
    )
    interface.add("i32", v_on_lines=all(stride % _PANEL == 0 for stride in v.strides[:3]))
    interface.add("i32", piece_keys=keys, v_pitch=v.strides[2] if tile.staging_buffers else 0)


def _suits_tma(tensor: TensorSpec) -> bool:
    steps = (
        stride * tensor.dtype.itemsize
        for n, stride in zip(tensor.shape, tensor.strides, strict=True)
        if n > 1
    )
    return tensor.has_aligned_rows() and all(0 <= step < _MAX_STRIDE_BYTES for step in steps)


def _has_classes(v: TensorSpec) -> bool:
    classes = _in_classes(v)
    whole = v.shape[2] % _CLASSES == 0 and v.strides[2] >= 0 and classes.shape[3] < 2**31 - 1024
    return whole and _suits_tma(classes)


def _in_classes(v: TensorSpec) -> TensorSpec:
    """Column-major V with every 8 rows as one, the gaps between them included."""
    (batch, heads, rows, keys), pitch = v.shape, v.strides[2]
    return replace(
        v,
        shape=(batch, heads, rows // _CLASSES, (_CLASSES - 1) * pitch + keys),
        strides=(*v.strides[:2], _CLASSES * pitch, v.strides[3] if keys > 1 else 1),
    )


def _from_any_token(packed: TensorSpec) -> TensorSpec:
    """Batch b starts at token b. Tokens before a sequence then have negative indices, and read as 0."""
    return replace(
        packed, shape=(packed.shape[2], *packed.shape[1:]), strides=(packed.strides[2], *packed.strides[1:])
    )
