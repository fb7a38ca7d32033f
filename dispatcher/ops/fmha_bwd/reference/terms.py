"""P and dS of some rows and keys, and how far a kernel's may be from them before it rounds them.

P = exp(score - lse) and delta = sum(dO O) - dlse come from the LSE and the output that the call was given. So
any row or key can be checked without the forward pass.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dispatcher.ops.common.attention.mods import score_function
from dispatcher.ops.common.attention.reference import precision
from dispatcher.ops.common.attention.reference.scores import Keys, Stage, modified_scores
from dispatcher.ops.common.attention.reference.tensors import Heads, ReferenceInputs, Rows
from dispatcher.ops.common.attention.sequences import key_range
from dispatcher.ops.fmha_bwd.problem import BackwardCall, forward_call
from dispatcher.plugin import Array

_TIED_LSE = -(2.0**27)
"""At or below it float32 has lost a row's sum, and the keys in the row's window count as tied."""


class Inexact(NamedTuple):
    """Exact values, and the bound on a kernel's distance from each."""

    value: Array
    error: Array

    def times(self, other: Inexact) -> Inexact:
        value = self.value * other.value
        error = self.error * (np.abs(other.value) + other.error) + np.abs(self.value) * other.error
        return Inexact(value, error + precision.ADDITION * np.abs(value))

    def transposed(self) -> Inexact:
        return Inexact(self.value.mT, self.error.mT)


@dataclass(frozen=True)
class Terms:
    """As [heads, rows, columns]."""

    p: Inexact
    """After dropout, but without its factor."""
    of_bias: Inexact
    """The gradient of the score as it is where the bias is added."""
    of_product: Inexact
    """That of the scaled product of Q and K."""
    cancelled: Array
    """What float32 may leave of dS where dP and delta cancel, as they do in a row with one key."""


class BackwardInputs(ReferenceInputs):
    def __init__(self, call: BackwardCall, inputs: Mapping[str, Any]) -> None:
        super().__init__(forward_call(call), inputs)
        self.scale = float(inputs.get("scale", self.call.problem.scale))

    def of_rows(self, name: str, rows: Rows) -> Array:
        """[heads, rows, D] of O or dO, or [heads, rows, 1] of the LSE or its gradient."""
        tensor: Array = self.inputs[name]
        picked = tensor[self.lse_index(rows)][..., None] if "lse" in name else tensor[self.row_index(rows)]
        wide: Array = picked.astype(np.float64)
        return wide

    def delta(self, rows: Rows) -> Inexact:
        dout, out = self.of_rows("dout", rows), self.of_rows("o", rows)
        products = dout * out
        dlse = self.of_rows("dlse", rows) if "dlse" in self.inputs else 0.0
        size = np.abs(products).sum(axis=2, keepdims=True) + np.abs(dlse)
        error = (products.shape[2] + 4) * (precision.ADDITION * size + precision.FLUSHED_SUM)
        if self.call.config.dtype == np.float32:  # As a sum of bf16 terms, a value may lose subnormal ones.
            error += precision.FLUSHED_SUM * (np.abs(dout) + np.abs(out)).sum(axis=2, keepdims=True)
        live = self.of_rows("lse", rows) != -np.inf
        return Inexact(
            *(np.where(live, each, 0.0) for each in (products.sum(axis=2, keepdims=True) - dlse, error))
        )


class HeadKeys:
    """K and V of some KV heads."""

    def __init__(self, tensors: BackwardInputs, heads: Heads) -> None:
        self.tensors = tensors
        self.k, self.v = (Keys(tensors.keys(name, heads), tensors.call.config.dtype) for name in "kv")

    def terms(self, rows: Rows, columns: slice, delta: Inexact | None = None) -> Terms:
        tensors, config = self.tensors, self.tensors.call.config
        slopes: dict[Stage, Inexact] = {}

        def watch(stage: Stage, scores: Array, errors: Array) -> None:
            if stage == "after softcap" and config.softcap:
                tanh, error = scores / config.softcap, errors / config.softcap
                slopes[stage] = Inexact(1 - tanh**2, (2 * np.abs(tanh) + error) * error + precision.ADDITION)
            elif score_mod := score_function(config, tensors.of_mods):
                j = np.arange(columns.start, columns.stop)
                at = (scores, rows.heads.b[..., None], rows.h[..., None], rows.i[..., None], j)
                slopes[stage] = Inexact(
                    *map(np.array, score_mod.derivative.evaluate(at, (errors, 0, 0, 0, 0), tensors.of_mods))
                )

        scores = modified_scores(tensors, rows, self.k, columns, watch)
        lse = tensors.of_rows("lse", rows)
        hidden = (scores.values == -np.inf) | (lse == -np.inf)
        exponent = scores.values - (lse - scores.shift)
        spread = scores.errors + precision.FEW_ROUNDINGS * (
            np.abs(scores.values) + np.abs(lse - scores.shift)
        )
        spread = np.where(scores.in_doubt | scores.overflows, np.inf, spread)
        first, end = key_range(config, rows.i[..., None], rows.heads.seqlen_q, rows.heads.seqlen_k)
        ceiling = np.where(lse <= _TIED_LSE, -np.log(np.maximum(end - first, 1)), 0.0)
        low, exact, high = (np.exp(np.minimum(exponent + by, ceiling)) for by in (-spread, 0, spread))
        error = (
            np.maximum(high - exact, exact - low)
            + precision.exp_error(config.dtype) * high
            + precision.FLUSHED_SUM
        )
        p = Inexact(np.where(hidden, 0.0, exact), np.where(hidden, 0.0, error))
        np.copyto(p.error, np.inf, where=scores.in_doubt)

        dp, dp_error = self.v.products(tensors.of_rows("dout", rows), 1, columns)
        delta = delta or tensors.delta(rows)
        dropout = tensors.dropout(rows, columns)
        centred = Inexact(dropout * dp - delta.value, dropout * dp_error + delta.error)
        gradient = of_bias = p.times(centred)
        for stage, slope in reversed(slopes.items()):
            gradient = gradient.times(Inexact(*(np.where(hidden, 0.0, each) for each in slope)))
            of_bias = gradient if stage == "before score_mod" else of_bias
        kept = p if np.ndim(dropout) == 0 else Inexact(*(np.where(dropout, each, 0.0) for each in p))
        return Terms(kept, of_bias, gradient, p.value * centred.error)
