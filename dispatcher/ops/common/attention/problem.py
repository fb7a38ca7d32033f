"""The sizes of an attention call."""

from __future__ import annotations

import math
from typing import Annotated, Self, TypeAlias

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from dispatcher.errors import InputError
from dispatcher.ops.common.attention.config import NOT_BOOL, AttentionConfig, Layout, VLayout
from dispatcher.plugin import Call

Count: TypeAlias = Annotated[int, Field(ge=0), NOT_BOOL]
Positive: TypeAlias = Annotated[int, Field(ge=1), NOT_BOOL]


@dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class FmhaProblem:
    """The sizes of a call. `run` infers them, or holds the tensors against the ones that it is given.

    With packed tensors, `batch` counts the sequences and a length counts the tokens of all of them. With a
    paged cache, `seqlen_k` is the room that `block_table` gives each sequence.
    """

    batch: Count = 2
    nhead_q: Count = 8
    nhead_k: Count = 8
    seqlen_q: Count = 128
    seqlen_k: Count = 128
    hdim_q: Positive = 128
    hdim_v: Positive = 128

    @classmethod
    def measured(cls, **sizes: int) -> Self:
        """From tensors' extents, which need no validation. That would take longer than measuring them."""
        problem = object.__new__(cls)
        problem.__dict__.update(sizes)
        return problem

    @property
    def scale(self) -> float:
        """The default factor on the scores."""
        return 1 / math.sqrt(self.hdim_q)

    @property
    def num_ops(self) -> int:
        """Floating-point operations of both matrix products, with no mask."""
        return 2 * self.batch * self.nhead_q * self.seqlen_q * self.seqlen_k * (self.hdim_q + self.hdim_v)

    def q_shape(self, layout: Layout = "bhsd") -> tuple[int, ...]:
        return self._shape(layout, self.nhead_q, self.seqlen_q, self.hdim_q)

    def k_shape(self, layout: Layout = "bhsd") -> tuple[int, ...]:
        return self._shape(layout, self.nhead_k, self.seqlen_k, self.hdim_q)

    def v_shape(self, layout: Layout = "bhsd", vlayout: VLayout = "r") -> tuple[int, ...]:
        if vlayout not in ("r", "c"):
            raise InputError(f"vlayout is {vlayout!r}; expected 'r' or 'c'")
        if vlayout == "c":
            return (self.batch, self.nhead_k, self.hdim_v, self.seqlen_k)
        return self._shape(layout, self.nhead_k, self.seqlen_k, self.hdim_v)

    def o_shape(self, layout: Layout = "bhsd") -> tuple[int, ...]:
        return self._shape(layout, self.nhead_q, self.seqlen_q, self.hdim_v)

    def lse_shape(self) -> tuple[int, ...]:
        return (self.batch, self.nhead_q, self.seqlen_q)

    def _shape(self, layout: Layout, heads: int, length: int, hdim: int) -> tuple[int, ...]:
        if layout not in ("bhsd", "bshd"):
            raise InputError(f"layout is {layout!r}; expected 'bhsd' or 'bshd'")
        return (self.batch, heads, length, hdim) if layout == "bhsd" else (self.batch, length, heads, hdim)


class PackedProblem(FmhaProblem):
    """The problem of a call with `cu_seqlens_q`."""

    def lse_shape(self) -> tuple[int, ...]:
        return (self.nhead_q, self.seqlen_q)

    def _shape(self, layout: Layout, heads: int, length: int, hdim: int) -> tuple[int, ...]:
        return (length, heads, hdim)


AttentionCall: TypeAlias = Call[AttentionConfig, FmhaProblem]
