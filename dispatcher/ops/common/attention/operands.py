"""A call in the terms of `kernel_src/fmha`: what all variants pass to the shared headers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.arguments import FOLDABLE
from dispatcher.ops.common.attention.dropout import add_dropout
from dispatcher.ops.common.attention.mods import mask_function, score_function
from dispatcher.ops.common.attention.problem import AttentionCall
from dispatcher.ops.common.interface import Interface
from dispatcher.ops.common.kv_scales import add_scales
from dispatcher.plugin import Architecture, PlanBuilder, TensorSpec, cpp_type

MAX_LENGTH = 2**29
"""Of the keys, and of the rows of one KV head: sums of a few such numbers must fit 32 bits."""

_LOG2E = math.log2(math.e)
_SECTION_BYTES = 16 * 2**20
_WIDE_SOFTCAP = 256
_RUNS = {"mma": 2, "mfma": 4, "wmma": 8}
"""The most consecutive keys that a lane holds: `Matrix::kRun`."""


def padded(head_size: int) -> int:
    return head_size + -head_size % 32


class Operands:
    """The tensors as [batch, head, token, column]. Packed, the batch is 1; paged, it is the pages."""

    def __init__(self, call: AttentionCall) -> None:
        self.config, self.problem, self.given = call.config, call.problem, call.arguments
        self._call, self._computed = call, call.computed
        self.packed = "cu_seqlens_q" in self.given
        self.paged = "block_table" in self.given
        self.q, self.out = self.by_head(self.given["q"]), self.by_head(call.outputs["out"])
        self.k = self.by_head(self.given["k"], self.paged)
        self.v, self.lse = self.values_by_head(self.given["v"]), self.rows_by_head(call.outputs.get("lse"))
        self.group = self.problem.nhead_q // max(self.problem.nhead_k, 1) or 1
        self.column_major_v = self._is_column_major()
        self.copied_v = False

    def copy_v(self, builder: PlanBuilder, column_major: bool) -> None:
        """From here on V is a copy in that order, with aligned rows."""
        self.column_major_v, self.copied_v = column_major, True
        self.v = builder.staged_input(self.v_as_read, aligned_rows=True)
        self.v = self.v_as_read

    def _is_column_major(self) -> bool:
        """The strides decide. Where an axis of one element lets both orders fit, the config does."""
        by_row, by_column = (self.v.shape[axis] <= 1 or self.v.strides[axis] == 1 for axis in (3, 2))
        if self.paged or "cu_seqlens_k" in self.given:
            return False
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

    @property
    def typical_queries(self) -> int:
        """Of one sequence, for heuristics alone."""
        return (
            -(-self.problem.seqlen_q // max(self.problem.batch, 1)) if self.packed else self.problem.seqlen_q
        )

    @property
    def typical_keys(self) -> int:
        """That a tile of queries sees, for heuristics alone."""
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
        if math.prod(self.out.shape[:3]) + problem.batch * problem.nhead_q >= 2**31:
            return "it takes fewer than 2^31 query rows in all"
        return None

    def tile_count(self, block_m: int, grouped: bool) -> int:
        """For each head; see `find_work`."""
        rows = self.problem.seqlen_q * (self.group if grouped else 1)
        return rows // block_m + self.problem.batch if self.packed else -(-rows // block_m)

    def item_count(self, block_m: int, grouped: bool) -> int:
        return self.tile_count(block_m, grouped) * self.q.shape[0] * (self.k if grouped else self.q).shape[1]

    def interface(self, arch: Architecture, block_m: int, block_n: int, grouped: bool) -> Interface:
        config, interface = self.config, Interface()
        interface.constants = {
            "kHeadQ": config.hdim_q,
            "kBlockM": block_m,
            "kBlockN": block_n,
            "kGroupedRows": grouped,
            "kPaged": self.paged,
            "kDropout": config.dropout,
            "kFp8Cache": config.fp8_cache,
            "kColumnMajorV": self.column_major_v,
        }
        self.add_outputs(interface)
        self.add_sequences(interface)
        if config.dropout:
            add_dropout(interface, self._call)
        if config.fp8_cache:
            add_scales(interface, self._call, self.problem.nhead_k)
        interface.add_tensors("const Element*", 4, q=self.q, k=self.k, v=self.v)
        interface.params |= dict.fromkeys("kv", f"const {cpp_type(config.kv_dtype)}*")
        as_read = {"q": self.q, "k": self.k, "v": self.v_as_read}
        interface.add("i32", **{f"{name}_aligned": x.has_aligned_rows() for name, x in as_read.items()})
        self._add_schedule(interface, block_m, grouped)
        self._add_scores(interface, _RUNS[arch.matrix])
        return interface

    def add_outputs(self, interface: Interface) -> None:
        hdim = self.config.hdim_v
        wide = self.out.has_aligned_rows() and hdim % 8 == 0
        interface.constants |= {"Element": self.config.dtype, "kHeadV": hdim, "kWideStores": wide}
        interface.add_tensors("Element*", 4, out=self.out)
        interface.add_tensors("float*", 3, lse=self.lse)

    def _add_schedule(self, interface: Interface, block_m: int, grouped: bool) -> None:
        heads = max((self.k if grouped else self.q).shape[1], 1)
        all_heads, tiles = max(heads * self.q.shape[0], 1), max(self.tile_count(block_m, grouped), 1)
        head_bytes = self.typical_keys * (self.config.hdim_q + self.config.hdim_v) * self.k.dtype.itemsize
        # With no mask all tiles take as long, and the fewest heads at a time use the cache best.
        kv_heads = 1 if self.config.mask == "no" else max(_SECTION_BYTES // max(head_bytes, 1), 1)
        self.add_sections(
            interface, tiles, heads, -(-all_heads // (kv_heads * (1 if grouped else self.group)))
        )

    def add_sections(self, interface: Interface, tiles: int, heads: int, sections: int) -> None:
        """The order of the work items, for `place_of`: `tiles` for each of the `heads` of each sequence."""
        all_heads = max(heads * self.q.shape[0], 1)
        section = -(-all_heads // sections)
        interface.add("i32", tiles=tiles, whole_sections=all_heads // section)
        interface.add("Divisor", heads=heads, group=self.group, section_items=section * tiles)
        interface.add("Divisor", section_heads=section, last_section_heads=all_heads % section or 1)

    def add_sequences(self, interface: Interface) -> None:
        config, problem, given = self.config, self.problem, self.given
        tables = {name: given.get(name) for name in ("cu_seqlens_q", "cu_seqlens_k", "seqlens_k")}
        interface.add_tensors("const kd::i32*", 1, **tables)
        interface.add_tensors("const kd::i32*", 2, block_table=given.get("block_table"))
        interface.add("i32", batch=problem.batch, seqlen_q=problem.seqlen_q, seqlen_k=problem.seqlen_k)
        interface.add("Divisor", page_size=self.k.shape[2] if self.paged else 1)
        interface.add("i32", last_page=self.k.shape[0] - 1)
        left = MAX_LENGTH if config.window_left is None else config.window_left
        right = MAX_LENGTH if config.mask == "no" else config.window_right or 0
        interface.add("i32", window_left=min(left, MAX_LENGTH), window_right=min(right, MAX_LENGTH))
        interface.add("i32", top_left=config.mask == "top_left", square_only=config.mask == "causal")
        rows, keys = (1, 1) if self.bias is None else self.bias.shape[2:]
        interface.add("i32", last_bias_row=rows - 1, last_bias_key=keys - 1)

    def _add_scores(self, interface: Interface, run: int) -> None:
        config, problem, given = self.config, self.problem, self.given
        bias, slopes, sinks = self.bias, given.get("alibi_slopes"), given.get("sinks")
        score, mask = score_function(config), mask_function(config)
        natural = self._add_factors(
            interface, self.has_additive_bias or score is not None or config.fp8_cache
        )
        interface.constants |= {
            "Bias": np.dtype(bool) if bias is None else bias.dtype,
            "kHasBias": bias is not None,
            "kSoftcap": config.softcap is not None,
            "kWideSoftcap": (config.softcap or 0) > (0 if config.data_type == "fp32" else _WIDE_SOFTCAP),
            "kAlibi": slopes is not None,
            "kNaturalUnits": natural,
        }
        for name, function in (("score_mod", score), ("mask_mod", mask)):
            if function:
                interface.headers[f"fmha/common/{name}.h"] = function.cpp(name)

        heads = (problem.batch, problem.nhead_q)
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
            to_logit=cap or self._computed(scale),
            to_exponent=0 if natural else self._computed(lambda given: (cap or scale(given)) * _LOG2E),
            softcap_exponent=self._computed(lambda given: 2 * _LOG2E * scale(given) / cap) if cap else 0,
            slope_factor=1 if natural else self._computed(lambda given: 1 / (cap or scale(given))),
        )
        return natural

    def values_by_head(self, v: TensorSpec) -> TensorSpec:
        return v.transpose(0, 1, 3, 2) if self.config.vlayout == "c" else self.by_head(v, self.paged)

    def rows_by_head(self, lse: TensorSpec | None) -> TensorSpec | None:
        return _with_batch(lse) if lse and self.packed else lse

    def by_head(self, tensor: TensorSpec, paged: bool = False) -> TensorSpec:
        if tensor.ndim == 3:
            return _with_batch(tensor.transpose(1, 0, 2))
        return tensor.transpose(0, 2, 1, 3) if paged or self.config.layout == "bshd" else tensor


def _with_batch(tensor: TensorSpec) -> TensorSpec:
    return replace(tensor, shape=(1, *tensor.shape), strides=(0, *tensor.strides))


def _is_float32(tensor: TensorSpec | None) -> bool:
    return tensor is not None and tensor.dtype == np.float32
