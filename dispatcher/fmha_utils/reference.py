"""The CPU references and the fixed-tolerance comparison that scripts use."""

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
    q, k, v = _checked(Q, K, V)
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


def cpu_attention_fwd_with_intermediates(Q: Array, K: Array, V: Array, scale: float) -> tuple[Array, Array]:
    """The output with no mask, and the softmax's weights as [B, Hq, Sq, Sk]. Both are float32."""
    q, k, v = _by_group(*_checked(Q, K, V))
    scores = q @ k.mT * scale
    weights = np.exp(scores - scores.max(axis=4, keepdims=True, initial=-np.inf))
    weights /= weights.sum(axis=4, keepdims=True)
    return _by_head(weights @ v), _by_head(weights)


def cpu_attention_bwd(
    Q: Array, K: Array, V: Array, out: Array, dO: Array, P: Array, scale: float
) -> tuple[Array, Array, Array]:
    """dQ, dK and dV as float32, in the shapes of Q, K and V. `P` carries any mask."""
    Q, K, V = _checked(Q, K, V)
    for name, tensor, width in (("out", out, V.shape[3]), ("dO", dO, V.shape[3]), ("P", P, K.shape[2])):
        if np.shape(tensor) != (*Q.shape[:3], width):
            raise InputError(f"{name} has shape {np.shape(tensor)}; expected {(*Q.shape[:3], width)}")
    q, k, v, o, do, p = _by_group(Q, K, V, out, dO, P)
    ds = p * (do @ v.mT - np.vecdot(do, o)[..., None]) * scale
    dk, dv = (each.sum(axis=2).astype(np.float32) for each in (ds.mT @ q, p.mT @ do))
    return _by_head(ds @ k), dk, dv


def _checked(Q: Array, K: Array, V: Array) -> tuple[Array, Array, Array]:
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
    return q, k, v


def _by_group(*tensors: Array) -> list[Array]:
    """In float64, as [B, Hk, heads of the group, rows, columns]. The second is K."""
    batch, groups = tensors[1].shape[:2]
    wide = (np.asarray(x, np.float64) for x in tensors)
    return [x.reshape(batch, groups, x.shape[1] // groups, *x.shape[2:]) for x in wide]


def _by_head(x: Array) -> Array:
    return x.reshape(len(x), x.shape[1] * x.shape[2], *x.shape[3:]).astype(np.float32)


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
