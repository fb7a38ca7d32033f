"""The sizes and features of attention's sample inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, ModelWrapValidatorHandler, model_validator

from dispatcher.errors import InputError
from dispatcher.ops.common.attention.config import AttentionConfig
from dispatcher.ops.common.attention.mods import mask_function, mod_tensors, score_function, usual_dtypes
from dispatcher.ops.common.attention.problem import FmhaProblem, PackedProblem
from dispatcher.ops.common.attention.sequences import Lengths
from dispatcher.ops.common.kv_scales import ScaleForm
from dispatcher.plugin import DATA_TYPES, Array, DType, Extent, Sizes, TensorSpec

PASSED_ON = ("scale", "num_splits", "max_seqlen_q", "max_seqlen_k", "dropout_p", "dropout_seed")
MOD_VALUES = 4
"""The integers that a mod reads count up to this, as the numbers of documents would."""
MAX_BATCH = 2**24
"""The lengths are drawn before the memory of the call can be estimated."""


@dataclass(frozen=True)
class SampleShape:
    """`FmhaSizes` with the defaults filled in, and the lengths drawn."""

    nhead_q: int
    nhead_k: int
    lengths: Lengths
    room: int
    """Keys that each sequence has room for, unless they are packed."""
    seqlen_q: int
    packed: bool
    cached: bool
    """Whether the call has `seqlens_k`."""
    page_size: int | None
    bias: str | None
    alibi_slopes: bool
    sinks: bool

    def index_tensors(self) -> dict[str, Array]:
        tensors = {"cu_seqlens_k": _offsets(self.lengths.k)} if self.packed and not self.cached else {}
        tensors |= {"cu_seqlens_q": _offsets(self.lengths.q)} if self.packed else {}
        return tensors | ({"seqlens_k": self.lengths.k.astype(np.int32)} if self.cached else {})

    def mod_tensors(self, config: AttentionConfig) -> dict[str, tuple[tuple[int, ...], DType]]:
        """The shape and dtype of each. It reaches as far as its indices do."""
        if not (ranks := mod_tensors(config)):
            return {}
        specs = {name: TensorSpec.dense(name, (), dtype) for name, dtype in usual_dtypes(config).items()}
        counts = (self.lengths.q.size, self.nhead_q, self.seqlen_q, self.room)
        extents = {name: max(count, 1) for name, count in zip("bhij", counts, strict=True)}
        shapes = {name: [1] * rank for name, rank in ranks.items()}
        for function in filter(None, (score_function(config, specs), mask_function(config, specs))):
            for name, axis, _, high in function.index_ranges(
                extents, dict.fromkeys(ranks, (0, MOD_VALUES - 1))
            ):
                shapes[name][axis] = max(shapes[name][axis], high + 1)
        return {name: (tuple(shapes[name]), spec.dtype) for name, spec in specs.items()}


class FmhaSizes(Sizes):
    """docs/attention.md describes each name. A count that is left out follows the others."""

    batch: Annotated[int, Field(ge=0, le=MAX_BATCH)] | None = None
    nhead_q: Extent | None = None
    nhead_k: Extent | None = None
    seqlen_q: Extent | None = None
    seqlen_k: Extent | None = None
    seqlens_q: list[Extent] | bool | None = None
    seqlens_k: list[Extent] | bool | None = None
    page_size: Annotated[int, Field(ge=1, le=2**31 - 1)] | None = None
    bias: Literal["additive", "float32", "bool", True, False] | None = None
    packed: bool | None = None
    alibi_slopes: bool | None = None
    sinks: bool | None = None
    kv_scales: ScaleForm | None = None
    scale: int | float | None = None
    dropout_p: Annotated[float, Field(ge=0, le=1)] | None = None
    dropout_seed: int | None = None
    num_splits: Annotated[int, Field(ge=1, le=2**16 - 1)] | None = None
    max_seqlen_q: Extent | None = None
    max_seqlen_k: Extent | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _agree(cls, given: dict[str, Any], handler: ModelWrapValidatorHandler[Self]) -> Self:
        """False leaves a feature out, so that a sweep can say so in a file that has no null."""
        off = {name: None for name in ("page_size", *PASSED_ON) if given.get(name) is False}
        sizes = handler(given | off)
        sizes._counts()
        return sizes

    def _counts(self) -> dict[str, int]:
        """The heads, and those other counts that are given or follow from listed lengths."""
        counts = {name: value for name, value in self if type(value) is int}
        for name, values in self._listed().items():
            longest = int(values.max(initial=0))
            if counts.setdefault("batch", values.size) != values.size:
                raise ValueError(f"{name} lists {values.size} lengths; expected {counts['batch']}, the batch")
            if counts.setdefault(limit := name.replace("seqlens", "seqlen"), longest) < longest:
                raise ValueError(
                    f"{name} holds {longest}; expected at most {counts[limit]}, which is {limit}"
                )
        nhead_k = counts.setdefault("nhead_k", counts.get("nhead_q", 2))
        nhead_q = counts.setdefault("nhead_q", 2 * nhead_k)
        if nhead_q % nhead_k if nhead_k else nhead_q:
            raise ValueError(f"nhead_q is {nhead_q}; expected a multiple of nhead_k, which is {nhead_k}")
        return counts

    def _listed(self) -> dict[str, Array]:
        return {name: np.array(value, np.int64) for name, value in self if isinstance(value, list)}

    def extents(self, config: AttentionConfig) -> dict[str, int]:
        counts = self._counts()
        return {
            "batch": counts.get("batch", 2),
            "nhead_q": counts["nhead_q"],
            "nhead_k": counts["nhead_k"],
            "seqlen_q": counts.get("seqlen_q", counts.get("seqlen_k", 137)),
            "seqlen_k": counts.get(
                "seqlen_k", counts.get("seqlen_q", 137 if config.mask == "causal" else 171)
            ),
        }

    def shape(self, config: AttentionConfig, rng: np.random.Generator) -> SampleShape:
        counts, listed, square = self.extents(config), self._listed(), config.mask == "causal"
        batch, seqlen_q, seqlen_k = counts["batch"], counts["seqlen_q"], counts["seqlen_k"]
        page_size = self.page_size
        packed = bool(self.packed or self.seqlens_q or "seqlens_q" in listed)
        cached = bool(page_size or ((self.seqlens_k or "seqlens_k" in listed) and not packed))

        def lengths(name: str, longest: int, vary: bool) -> Array:
            if name in listed:
                return listed[name]
            return np.where((np.arange(batch) > 0) & vary, rng.integers(0, longest + 1, batch), longest)

        queries = lengths("seqlens_q", seqlen_q, packed)
        keys = lengths("seqlens_k", seqlen_k, packed or cached)
        if square and (packed or cached) and "seqlens_k" not in listed:
            keys = np.minimum(queries, seqlen_k)
        elif square and packed and "seqlens_q" not in listed:
            queries = keys
        room = seqlen_k + -seqlen_k % (page_size or 1)
        heads, drawn = (counts["nhead_q"], counts["nhead_k"]), Lengths(queries, keys)
        bias = "additive" if self.bias is True else self.bias or None
        flags = bool(self.alibi_slopes), bool(self.sinks)
        return SampleShape(*heads, drawn, room, seqlen_q, packed, cached, page_size, bias, *flags)

    def outline(self, config: AttentionConfig, rng: np.random.Generator) -> dict[str, Any]:
        shape, hdims = self.shape(config, rng), (config.hdim_q, config.hdim_v)
        lengths, counts = shape.lengths, (shape.lengths.q.size, shape.nhead_q, shape.nhead_k)
        dense = FmhaProblem(*counts, shape.seqlen_q, shape.room, *hdims)
        packed = PackedProblem(*counts, int(lengths.q.sum()), int(lengths.k.sum()), *hdims)
        keys = packed if shape.packed else dense
        q = keys.q_shape(config.layout)
        k, v = keys.k_shape(config.layout), keys.v_shape(config.layout, config.vlayout)
        tensors: dict[str, Any] = {}
        if page := shape.page_size:
            k, v = ((dense.batch * shape.room // page, page, shape.nhead_k, hdim) for hdim in hdims)
            tensors["block_table"] = (dense.batch, shape.room // page), np.dtype(np.int32)
        tensors |= {"q": (q, config.dtype), "k": (k, config.kv_dtype), "v": (v, config.kv_dtype)}
        if shape.bias is not None:
            dtype = {"bool": np.dtype(bool), "float32": DATA_TYPES["fp32"]}.get(shape.bias, config.dtype)
            tensors["bias"] = (*counts[:2], shape.seqlen_q, shape.room), dtype
        tensors |= shape.mod_tensors(config)
        specs = {name: TensorSpec.dense(name, *tensor) for name, tensor in tensors.items()}
        return specs | shape.index_tensors() | self.numbers(config, rng)

    def numbers(self, config: AttentionConfig, rng: np.random.Generator) -> dict[str, Any]:
        """The operands that are no tensors."""
        dropout = {"dropout_p": 0.2, "dropout_seed": int(rng.integers(2**63))} if config.dropout else {}
        return dropout | self.model_dump(include={*PASSED_ON}, exclude_none=True)


def _offsets(lengths: Array) -> Array:
    if (tokens := int(lengths.sum())) >= 2**31:
        raise InputError(f"these sizes pack {tokens} tokens; expected fewer than 2^31")
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
