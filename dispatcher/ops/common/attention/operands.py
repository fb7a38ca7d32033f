"""A call in the terms of `kernel_src/fmha`: what all variants pass to the shared headers."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.arguments import FOLDABLE
from dispatcher.ops.common.attention.dropout import add_dropout
from dispatcher.ops.common.attention.mods import add_mods
from dispatcher.ops.common.attention.problem import AttentionCall
from dispatcher.ops.common.interface import Interface
from dispatcher.ops.common.kv_scales import add_scales
from dispatcher.plugin import Architecture, PlanBuilder, TensorSpec, cpp_type

MAX_LENGTH = 2**29
"""Of the keys, and of the rows of one KV head: sums of a few such numbers must fit 32 bits."""

_SWAPPED = itemgetter(0, 2, 1, 3)
_LOG2E = math.log2(math.e)
_SECTION_BYTES = 16 * 2**20
_WIDE_SOFTCAP = 256
_SCORE_TENSORS = frozenset(["bias", "alibi_slopes", "sinks"])
_RUNS = {"mma": 2, "mfma": 4, "wmma": 8, "dot": 8}
"""The most consecutive keys that a lane holds: `Matrix::kRun`."""


def padded(head_size: int) -> int:
    return head_size + -head_size % 32


class Operands:
    """The tensors as [batch, head, token, column]. Packed, the batch is 1; paged, it is the pages."""

    def __init__(self, call: AttentionCall) -> None:
        config, problem, given = self.config, self.problem, self.given = (
            call.config,
            call.problem,
            call.arguments,
        )
        self.call, self.packed, self.paged = call, "cu_seqlens_q" in given, "block_table" in given
        q, out, k, v = given["q"], call.outputs["out"], given["k"], given["v"]
        if self.packed or self.paged or config.layout != "bhsd" or config.vlayout != "r":
            q, out, k, v = (
                self.by_head(q),
                self.by_head(out),
                self.by_head(k, self.paged),
                self.values_by_head(v),
            )
        self.q: TensorSpec = q
        self.k: TensorSpec = k
        self.v: TensorSpec = v
        self.out, self.lse = out, self.rows_by_head(call.outputs.get("lse"))
        self.group = problem.nhead_q // (problem.nhead_k or 1) or 1
        self.column_major_v, self.copied_v = self._is_column_major(), False
        self.typical_queries = (
            -(-problem.seqlen_q // (problem.batch or 1)) if self.packed else problem.seqlen_q
        )
        """Of one sequence, for heuristics alone."""
        self.typical_keys = self._typical_keys()
        """That a tile of queries sees, for heuristics alone."""

    @staticmethod
    def of(call: AttentionCall) -> Operands:
        """One object for all variants that look at the call, so none may change it."""
        latest: list[Operands | None] = call.for_any_sizes(_none_yet)
        operands = latest[0]
        if operands is None or operands.call is not call:
            operands = latest[0] = Operands(call)
        return operands

    def with_copy_of_v(self, builder: PlanBuilder, column_major: bool) -> Operands:
        """V is then a copy in that order, with aligned rows."""
        other = Operands(self.call)
        other.column_major_v, other.copied_v = column_major, True
        other.v = builder.staged_input(other.v_as_read, aligned_rows=True)
        other.v = other.v_as_read
        return other

    def _is_column_major(self) -> bool:
        """The strides decide. Where an axis of one element lets both orders fit, the config does."""
        if self.paged or "cu_seqlens_k" in self.given:
            return False
        (_, _, keys, columns), (_, _, key_step, column_step) = self.v.shape, self.v.strides
        by_row, by_column = columns <= 1 or column_step == 1, keys <= 1 or key_step == 1
        return self.config.vlayout == "c" if by_row == by_column else by_column

    @property
    def v_as_read(self) -> TensorSpec:
        return self.v.transpose(0, 1, 3, 2) if self.column_major_v else self.v

    @property
    def bias(self) -> TensorSpec | None:
        """As [B, Hq, rows, keys]. None also where it is empty: there is no key, so nothing to add to."""
        bias: TensorSpec | None = self.given.get("bias")
        if bias is None or not bias.size:
            return None
        return bias.broadcast_to((self.problem.batch, self.problem.nhead_q, *(1, 1, *bias.shape)[-2:]))

    @property
    def has_additive_bias(self) -> bool:
        return "bias" in self.given and self.given["bias"].dtype != bool

    def _typical_keys(self) -> int:
        keys: int = self.problem.seqlen_k
        if "max_seqlen_k" in self.given:
            keys = min(keys, int(self.given["max_seqlen_k"]))
        elif "cu_seqlens_k" in self.given:
            keys = -(-keys // max(self.problem.batch, 1))
        if self.config.window_left is not None:
            keys = min(keys, self.config.window_left + (self.config.window_right or 0) + self.typical_queries)
        return keys

    def size_refusal(self) -> str | None:
        problem = self.problem
        if max(problem.seqlen_q * self.group, problem.seqlen_k, problem.batch) > MAX_LENGTH:
            return f"it takes at most {MAX_LENGTH} keys, sequences, and query rows for each KV head"
        if (self.q.shape[0] * problem.seqlen_q + problem.batch) * problem.nhead_q >= 2**31:
            return "it takes fewer than 2^31 query rows in all"
        return None

    def tile_count(self, block_m: int, grouped: bool) -> int:
        """For each head; see `find_work`."""
        rows = self.problem.seqlen_q * (self.group if grouped else 1)
        return rows // block_m + self.problem.batch if self.packed else -(-rows // block_m)

    def item_count(self, block_m: int, grouped: bool) -> int:
        return self.tile_count(block_m, grouped) * self.q.shape[0] * (self.k if grouped else self.q).shape[1]

    def interface(
        self, arch: Architecture, block_m: int, block_n: int, grouped: bool, tile: Hashable = None
    ) -> Interface:
        """With a `tile`, it may come filled in for other sizes."""
        config, call = self.config, self.call
        interface = Interface.of(call, arch, tile, grouped, self.column_major_v) if tile else Interface()
        is_new = interface.is_new
        if is_new:
            interface.constants = {
                "kHeadQ": config.hdim_q,
                "kBlockM": block_m,
                "kBlockN": block_n,
                "kGroupedRows": grouped,
                "kPaged": self.paged,
                "kDropout": config.dropout,
                "kFp8Cache": config.fp8_cache,
                "kColumnMajorV": self.column_major_v,
                "kCanSplit": False,
            }
        self.add_outputs(interface)
        self.add_sequences(interface)
        if is_new and config.dropout:
            add_dropout(interface, call)
        if self.k.dtype != self.q.dtype:
            add_scales(interface, call, self.problem.nhead_k)
        if config.score_mod or config.mask_mod:
            add_mods(interface, call)
        interface.add_tensors("const Element*", 4, q=self.q, k=self.k, v=self.v)
        if is_new:
            interface.params |= dict.fromkeys("kv", f"const {cpp_type(config.kv_dtype)}*")
        interface.add(
            "i32",
            q_aligned=self.q.has_aligned_rows(),
            k_aligned=self.k.has_aligned_rows(),
            v_aligned=self.v_as_read.has_aligned_rows(),
        )
        self._add_schedule(interface, block_m, grouped)
        if is_new:
            self._add_scores(interface)
        if is_new or not _SCORE_TENSORS.isdisjoint(self.given):
            self._add_score_tensors(interface, _RUNS[arch.matrix])
        if is_new:  # The keys are in one part, unless the caller splits them.
            interface.add("Divisor", splits=1)
            interface.add("float*", parts=None, denominators=None)
            interface.add("i64[3]", part_strides=(0, 0, 0))
        return interface

    def add_outputs(self, interface: Interface) -> None:
        hdim = self.problem.hdim_v
        if interface.is_new:
            interface.constants |= {"Element": self.config.dtype, "kHeadV": hdim}
        interface.constants["kWideStores"] = hdim % 8 == 0 and self.out.has_aligned_rows()
        interface.add_tensors("Element*", 4, out=self.out)
        if interface.is_new or self.lse:
            interface.add_tensors("float*", 3, lse=self.lse)

    def _add_schedule(self, interface: Interface, block_m: int, grouped: bool) -> None:
        problem, heads = self.problem, (self.k if grouped else self.q).shape[1] or 1
        all_heads, tiles = heads * self.q.shape[0] or 1, self.tile_count(block_m, grouped) or 1
        head_bytes = self.typical_keys * (problem.hdim_q + problem.hdim_v) * self.k.dtype.itemsize
        # With no mask all tiles take as long, and the fewest heads at a time use the cache best.
        kv_heads = 1 if self.config.mask == "no" else _SECTION_BYTES // (head_bytes or 1) or 1
        self.add_sections(
            interface, tiles, heads, -(-all_heads // (kv_heads * (1 if grouped else self.group)))
        )

    def add_sections(self, interface: Interface, tiles: int, heads: int, sections: int) -> None:
        """The order of the work items, for `place_of`: `tiles` for each of the `heads` of each sequence."""
        all_heads = heads * self.q.shape[0] or 1
        section = -(-all_heads // sections)
        interface.add("i32", tiles=tiles, whole_sections=all_heads // section)
        interface.add(
            "Divisor",
            heads=heads,
            group=self.group,
            section_items=section * tiles,
            section_heads=section,
            last_section_heads=all_heads % section or 1,
        )

    def add_sequences(self, interface: Interface) -> None:
        config, problem, given, is_new = self.config, self.problem, self.given, interface.is_new
        if is_new or self.packed or "seqlens_k" in given:
            q, k, lengths = given.get("cu_seqlens_q"), given.get("cu_seqlens_k"), given.get("seqlens_k")
            interface.add_tensors("const kd::i32*", 1, cu_seqlens_q=q, cu_seqlens_k=k, seqlens_k=lengths)
        if is_new or self.paged:
            interface.add_tensors("const kd::i32*", 2, block_table=given.get("block_table"))
        interface.add("i32", batch=problem.batch, seqlen_q=problem.seqlen_q, seqlen_k=problem.seqlen_k)
        if is_new or self.paged:
            interface.add("Divisor", page_size=self.k.shape[2] if self.paged else 1)
        interface.add("i32", last_page=self.k.shape[0] - 1)
        if is_new:
            interface.constants.setdefault("kReadsEarly", False)
            left = MAX_LENGTH if config.window_left is None else config.window_left
            right = MAX_LENGTH if config.mask == "no" else config.window_right or 0
            interface.add("i32", window_left=min(left, MAX_LENGTH), window_right=min(right, MAX_LENGTH))
            interface.add("i32", top_left=config.mask == "top_left", square_only=config.mask == "causal")
        if is_new or "bias" in given:
            rows, keys = (1, 1) if self.bias is None else self.bias.shape[2:]
            interface.add("i32", last_bias_row=rows - 1, last_bias_key=keys - 1)

    def _add_scores(self, interface: Interface) -> None:
        """What no size changes."""
        config = self.config
        natural = self._add_factors(
            interface, self.has_additive_bias or config.score_mod is not None or config.fp8_cache
        )
        interface.constants |= {
            "kSoftcap": config.softcap is not None,
            "kWideSoftcap": (config.softcap or 0) > (0 if config.data_type == "fp32" else _WIDE_SOFTCAP),
            "kAlibi": "alibi_slopes" in self.given,
            "kNaturalUnits": natural,
        }

    def _add_score_tensors(self, interface: Interface, run: int) -> None:
        bias, slopes, sinks = self.bias, self.given.get("alibi_slopes"), self.given.get("sinks")
        interface.constants |= {
            "Bias": np.dtype(bool) if bias is None else bias.dtype,
            "kHasBias": bias is not None,
        }
        heads = (self.problem.batch, self.problem.nhead_q)
        interface.add_tensors("const Bias*", 4, bias=bias)
        interface.add_tensors("const void*", 2, slopes=slopes and slopes.broadcast_to(heads))
        interface.add_tensors("const void*", 1, sinks=sinks)
        aligned = bias is not None and bias.has_aligned_rows(min(run * bias.dtype.itemsize, 16))
        interface.add(
            "i32", bias_aligned=aligned, float_slopes=_is_float32(slopes), float_sinks=_is_float32(sinks)
        )

    def _add_factors(self, interface: Interface, needs_logits: bool) -> bool:
        """Gives `kNaturalUnits`. A scale on the device counts as 1 here, and the kernel applies it."""
        cap, tensor = self.config.softcap, self.given.get("scale")
        tensor = tensor if isinstance(tensor, TensorSpec) else None

        def scale(given: Mapping[str, Any]) -> float:
            return 1.0 if tensor else float(given.get("scale", self.problem.scale))

        foldable = (cap or not tensor) and FOLDABLE[0] <= (cap or scale(self.given)) < FOLDABLE[1]
        natural = needs_logits or not foldable or self.config.data_type == "fp32"
        interface.constants |= {
            "kDeviceScale": tensor is not None,
            "Scale": tensor.dtype if tensor else np.dtype("f4"),
        }
        interface.add("const Scale*", scale=tensor)
        interface.add(
            "f32",
            to_logit=cap or self.call.computed(scale),
            to_exponent=0 if natural else self.call.computed(lambda given: (cap or scale(given)) * _LOG2E),
            softcap_exponent=self.call.computed(lambda given: 2 * _LOG2E * scale(given) / cap) if cap else 0,
            slope_factor=1 if natural else self.call.computed(lambda given: 1 / (cap or scale(given))),
        )
        return natural

    def values_by_head(self, v: TensorSpec) -> TensorSpec:
        return v.transpose(0, 1, 3, 2) if self.config.vlayout == "c" else self.by_head(v, self.paged)

    def rows_by_head(self, lse: TensorSpec | None) -> TensorSpec | None:
        return lse.view((1, *lse.shape), (0, *lse.strides)) if lse and self.packed else lse

    def by_head(self, tensor: TensorSpec, paged: bool = False) -> TensorSpec:
        shape, steps = tensor.shape, tensor.strides
        if len(shape) == 3:
            return tensor.view((1, shape[1], shape[0], shape[2]), (0, steps[1], steps[0], steps[2]))
        if paged or self.config.layout == "bshd":
            return tensor.view(_SWAPPED(shape), _SWAPPED(steps))
        return tensor


def _none_yet(call: AttentionCall) -> list[Any]:
    return [None]


def _is_float32(tensor: TensorSpec | None) -> bool:
    return tensor is not None and tensor.dtype == np.float32
