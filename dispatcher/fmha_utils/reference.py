"""The CPU reference and the fixed-tolerance comparison that scripts use."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dispatcher.errors import InputError
from dispatcher.fmha_utils.config import mask_name
from dispatcher.plugin import Array

_BLOCK_SCORES = 2**20
_RELATIVE_FLOOR = 1e-6


def cpu_attention_fwd(Q: Array, K: Array, V: Array, scale: float, mask_type: int = 0) -> Array:
    """Attention of arrays of any float type, computed in float64 and given as float32.

    V is [B, Hk, Sk, Dv]. Several query heads may share a KV head. A row that sees no key gives zeros.
    """
    mask = mask_name("mask_type", mask_type)
    q, k, v = map(np.asarray, (Q, K, V))
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and q.shape[::3] == k.shape[::3]
        and k.shape[:3] == v.shape[:3]
        and k.shape[1] > 0
        and q.shape[1] % k.shape[1] == 0
    ):
        raise InputError(
            f"Q, K and V have shapes {q.shape}, {k.shape} and {v.shape}; expected [B, Hq, Sq, D], "
            "[B, Hk, Sk, D] and [B, Hk, Sk, Dv], where Hk divides Hq"
        )
    seqlen_q, seqlen_k, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    reach = {"no": seqlen_k, "top_left": 0, "bottom_right": seqlen_k - seqlen_q}[mask]
    out = np.zeros((*q.shape[:3], v.shape[3]), np.float32)
    step = max(_BLOCK_SCORES // max(seqlen_k, 1), 1)
    for b, h in np.ndindex(q.shape[:2]) if seqlen_k else ():
        keys, values = (tensor[b, h // group].astype(np.float64) for tensor in (k, v))
        for start in range(max(-reach, 0), seqlen_q, step):
            rows = np.arange(start, min(start + step, seqlen_q))
            scores = q[b, h, rows].astype(np.float64) @ keys.T * scale
            scores[np.arange(seqlen_k) > rows[:, None] + reach] = -np.inf
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            out[b, h, rows] = weights @ values / weights.sum(axis=1, keepdims=True)
    return out


@dataclass
class FmhaValidator:
    """Holds an output to fixed tolerances."""

    rtol: float = 1e-2
    atol: float = 1e-2

    def check(self, output: Array, reference: Array) -> tuple[bool, float, float]:
        """Whether every |output - reference| <= atol + rtol |reference|, and the largest absolute and
        relative errors. A NaN fails, and so do unequal shapes."""
        got, wanted = (np.asarray(array, np.float64) for array in (output, reference))
        if got.shape != wanted.shape:
            return False, math.inf, math.inf
        with np.errstate(invalid="ignore"):
            error = np.where(got == wanted, 0.0, np.abs(got - wanted))
            relative = error / (np.abs(wanted) + _RELATIVE_FLOOR)
        ok = np.allclose(got, wanted, rtol=self.rtol, atol=self.atol)
        return bool(ok), float(error.max(initial=0)), float(relative.max(initial=0))
