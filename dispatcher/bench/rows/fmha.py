"""Attention's rows, in bf16 unless they say otherwise."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from dispatcher import FmhaKernelConfig
from dispatcher.bench.row import Arguments, Ours, Peer, Row, Sweep, first_compile
from dispatcher.ops.fmha import tuning
from dispatcher.ops.fmha.variants.candidates import FLOAT32_CANDIDATES, HOPPER_CANDIDATES, PORTABLE_CANDIDATES
from dispatcher.ops.fmha.variants.hopper import HopperVariant
from dispatcher.ops.fmha.variants.portable import PortableVariant
from dispatcher.plugin import Architecture


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    keys: int
    hdim: int = 128
    causal: bool = False
    decode: bool = False
    bias: bool = False
    dropout: bool = False
    data_type: str = "bf16"
    fp8_cache: bool = False

    @property
    def name(self) -> str:
        heads = f"{self.heads}" if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        return f"B{self.batch} H{heads} S{self.keys} D{self.hdim}{' causal' if self.causal else ''}"

    def ours(self, **options: Any) -> Ours:
        mask = "causal" if self.causal else "no"
        options |= {"data_type": self.data_type, "dropout": self.dropout}
        options |= {"kv_data_type": "fp8" if self.fp8_cache else None}
        return Ours(FmhaKernelConfig(hdim_q=self.hdim, mask=mask, **options))

    def inputs(self) -> Arguments:
        def draw(heads: int, length: int) -> Any:
            dtype = torch.float32 if self.data_type == "fp32" else torch.bfloat16
            return torch.randn(self.batch, heads, length, self.hdim, dtype=dtype)

        q = draw(self.heads, 1 if self.decode else self.keys)
        inputs = {"q": q, "k": draw(self.kv_heads, self.keys), "v": draw(self.kv_heads, self.keys)}
        if self.bias:
            inputs["bias"] = torch.randn(self.heads, self.keys, self.keys, dtype=torch.bfloat16)
        return inputs | ({"dropout_p": _DROPOUT, "dropout_seed": 1} if self.dropout else {})

    def row(self, group: str, peers: Sequence[Peer | Ours], ours: Ours | None = None) -> Row:
        row = Row(group, self.name, ours or self.ours(), self.inputs, peers)
        if self.decode:
            cached = self.kv_heads * self.keys / (1 + self.fp8_cache)
            return replace(row, bytes=4 * self.batch * self.hdim * (cached + self.heads))
        return replace(
            row, flops=(2 if self.causal else 4) * self.batch * self.heads * self.keys**2 * self.hdim
        )

    def cudnn(self) -> Peer:
        return Peer("cuDNN", partial(self._forced, SDPBackend.CUDNN_ATTENTION))

    def flash(self) -> Peer:
        return Peer("FlashAttention-2", partial(self._forced, SDPBackend.FLASH_ATTENTION))

    def efficient(self) -> Peer:
        return Peer("PyTorch, efficient", partial(self._forced, SDPBackend.EFFICIENT_ATTENTION))

    def _forced(
        self, backend: Any, q: Any, k: Any, v: Any, dropout_p: float = 0, dropout_seed: int = 0
    ) -> Any:
        """PyTorch draws a mask of its own."""
        with sdpa_kernel(backend):
            grouped = self.heads != self.kv_heads
            return scaled_dot_product_attention(q, k, v, None, dropout_p, self.causal, enable_gqa=grouped)


def both(*sizes: int) -> list[Shape]:
    return [replace(Shape(*sizes), causal=causal) for causal in (False, True)]  # type: ignore[arg-type]


PREFILL = [
    *both(16, 16, 16, 1024, 128),
    *both(4, 16, 16, 4096, 128),
    *both(1, 16, 16, 16384, 128),
    Shape(1, 32, 8, 8192, 128, causal=True),
    *both(4, 32, 32, 4096, 64),
    *both(4, 8, 8, 4096, 256),
]
ODD_PREFILL = [
    *both(3, 20, 20, 3000, 128),
    Shape(1, 28, 4, 7001, 128, causal=True),
    Shape(7, 12, 12, 1500, 64),
    Shape(2, 32, 32, 2500, 96, causal=True),
    Shape(3, 8, 4, 3333, 256, causal=True),
]
DECODE = [Shape(batch, 32, 8, keys, decode=True) for batch, keys in ((1, 32768), (16, 4096), (64, 8192))]
ODD_DECODE = [
    Shape(3, 28, 4, 21001, decode=True),
    Shape(13, 40, 8, 3000, decode=True),
    Shape(5, 32, 32, 2500, decode=True),
    Shape(24, 9, 3, 5000, 64, decode=True),
]
COLUMN_V = [
    *both(4, 16, 16, 4096, 128),
    Shape(4, 32, 32, 4096, 64),
    Shape(4, 8, 8, 4096, 256),
    *ODD_PREFILL[1:3],
]
COLUMN_V_DECODE = [*DECODE[:2], *ODD_DECODE[:2]]
UNALIGNED = [ODD_PREFILL[2], Shape(3, 20, 20, 3001), ODD_PREFILL[3], ODD_PREFILL[5]]
"""The rows of their column-major V do not start on multiples of 16 bytes."""
UNALIGNED_DECODE = [ODD_DECODE[0], ODD_DECODE[2]]
PACKED = [*both(4, 16, 16, 4096, 128), Shape(16, 16, 16, 1024, causal=True)]
SMALL, ODD_SMALL = Shape(2, 8, 8, 128), Shape(3, 6, 2, 150, 64, causal=True)
MODIFIED = Shape(4, 16, 16, 4096, causal=True)
TRAINING = [
    *both(4, 16, 16, 4096, 128),
    Shape(4, 32, 32, 4096, 64, causal=True),
    Shape(4, 8, 8, 4096, 256, causal=True),
]
DROPOUT = [replace(shape, dropout=True) for shape in TRAINING]
FLOAT32 = [replace(shape, data_type="fp32") for shape in TRAINING]
_LENGTHS = [Shape(16, 16, 16, 1024), Shape(3, 20, 20, 3000), Shape(1, 32, 8, 8192)]
_FP8_DECODE = [replace(shape, fp8_cache=True) for shape in DECODE[:2]]
TUNING = {
    "prefill": ("dense", _LENGTHS),
    "causal": ("dense", [replace(shape, causal=True) for shape in _LENGTHS]),
    "bias": ("dense", [Shape(4, 16, 16, 2048, bias=True)]),
    "dropout": ("dense", DROPOUT[:2]),
    "decode": ("dense", [*DECODE[:2], *ODD_DECODE[:2]]),
    "paged_decode": ("paged", DECODE[:2]),
    "column_decode": ("column", COLUMN_V_DECODE),
    "fp8": ("dense", [replace(MODIFIED, fp8_cache=True)]),
    "fp8_decode": ("dense", _FP8_DECODE),
    "paged_fp8_decode": ("paged", _FP8_DECODE),
}
"""For each case of the tile tables, how K and V are stored, and the workloads."""

_PAGE = 16
_DROPOUT = 0.1
_SOFTCAP = 50.0
_WINDOW = 1024


def rows() -> Iterator[Row]:
    for group, shapes in (("prefill", PREFILL), ("prefill-odd", ODD_PREFILL)):
        yield from (shape.row(group, [shape.cudnn()]) for shape in shapes)
    for group, shapes in (("decode", DECODE), ("decode-odd", ODD_DECODE)):
        yield from (shape.row(group, [shape.cudnn(), shape.flash()]) for shape in shapes)
    yield from (shape.row("small", [shape.cudnn()]) for shape in (SMALL, ODD_SMALL))
    for group, shapes in (("portable", PREFILL), ("portable-odd", ODD_PREFILL[:4])):
        yield from (
            shape.row(group, [shape.flash()], replace(shape.ours(), variant="mma")) for shape in shapes
        )
    for group, shapes, storage in (
        ("column-v", COLUMN_V, "column"),
        ("column-v-decode", COLUMN_V_DECODE, "column"),
        ("column-v-unaligned", UNALIGNED, "unaligned"),
        ("column-v-unaligned-decode", UNALIGNED_DECODE, "unaligned"),
        ("packed", PACKED, "packed"),
        ("paged", DECODE, "paged"),
        ("paged-prefill", [MODIFIED], "paged"),
    ):
        peer = "ours, row-major" if group.startswith("column") else "ours, dense"
        for shape in shapes:
            yield shape.row(group, [replace(shape.ours(), name=peer)], _stored_as(storage, shape))
    for group, shapes, storage in (
        ("fp8-decode", DECODE, "dense"),
        ("fp8-decode-odd", ODD_DECODE, "dense"),
        ("fp8-paged", DECODE, "paged"),
        ("fp8-prefill", [MODIFIED], "paged"),
    ):
        for shape in shapes:
            narrow, wide = (
                replace(shape, fp8_cache=True),
                replace(_stored_as(storage, shape), name="ours, bf16"),
            )
            yield narrow.row(group, [wide], _stored_as(storage, narrow))
    yield from (shape.row("dropout", [shape.cudnn(), shape.flash()]) for shape in DROPOUT)
    yield from (shape.row("float32", [shape.efficient()]) for shape in FLOAT32)
    yield from _modified_rows()
    default = Peer("PyTorch", lambda q, k, v: scaled_dot_product_attention(q, k, v))
    yield Row("host", SMALL.name, SMALL.ours(), SMALL.inputs, [default], clock="host")
    for name, variant in (("routed", None), ("portable", "mma")):
        ours = replace(MODIFIED.ours(), variant=variant)
        yield first_compile(MODIFIED.row(name, [], ours))


def sweeps(arch: Architecture) -> Iterator[Sweep]:
    hopper = (tuning.HOPPER, HOPPER_CANDIDATES, HopperVariant)
    kernels: list[tuple[Any, Any, Any]] = [hopper] if "wgmma" in arch.features else []
    kernels.append((tuning.PORTABLE, PORTABLE_CANDIDATES, partial(PortableVariant, arch.matrix)))
    for (table, candidates, variant), case, hdim in product(kernels, TUNING, tuning.SIZE_CLASSES):
        if others := candidates.choices(arch, case=case, hdim=hdim):
            force = partial(_forced, variant, "decode" if case.endswith("decode") else "prefill")
            yield Sweep.of(table, arch, others, force, _tuning_rows(case, hdim), case=case, hdim=hdim)
    force = partial(_forced, partial(PortableVariant, arch.matrix), "prefill")
    for hdim in tuning.SIZE_CLASSES:
        if others := FLOAT32_CANDIDATES.choices(arch, hdim=hdim):
            workloads = [replace(shape, hdim=hdim).row("float32", []) for shape in FLOAT32[:2]]
            yield Sweep.of(tuning.FLOAT32, arch, others, force, workloads, case="prefill", hdim=hdim)


def _forced(variant: Any, shape: str, tile: Any) -> Any:
    return variant((shape, tile))


def _tuning_rows(case: str, hdim: int) -> list[Row]:
    storage, workloads = TUNING[case]
    shapes = [replace(shape, hdim=hdim) for shape in workloads]
    return [shape.row(case, [], _stored_as(storage, shape)) for shape in shapes]


def _stored_as(storage: str, shape: Shape) -> Ours:
    """Our call with K and V in that storage."""
    storages: dict[str, tuple[str, Callable[..., Arguments] | None]] = {
        "dense": ("r", None),
        "packed": ("r", _packed),
        "paged": ("r", _paged),
        "column": ("c", _padded_columns),
        "unaligned": ("c", _columns),
    }
    vlayout, prepare = storages[storage]
    return replace(
        shape.ours(vlayout=vlayout), prepare=partial(_in_fp8, prepare) if shape.fp8_cache else prepare
    )


def _in_fp8(store: Callable[..., Arguments] | None, **inputs: Any) -> Arguments:
    """With a scale for each head, which takes its largest value to 448."""
    scales = {name: inputs[name].abs().amax((0, 2, 3)).float() / 448 for name in "kv"}
    inputs |= {name: (inputs[name] / scale[:, None, None]).bfloat16() for name, scale in scales.items()}
    inputs = store(**inputs) if store else inputs
    inputs |= {name: inputs[name].to(torch.float8_e4m3fn) for name in scales}
    return inputs | {f"{name}_scale": scale for name, scale in scales.items()}


def _columns(q: Any, k: Any, v: Any) -> Arguments:
    return {"q": q, "k": k, "v": v.transpose(2, 3).contiguous()}


def _padded_columns(q: Any, k: Any, v: Any) -> Arguments:
    """The rows of V are a multiple of 16 bytes apart."""
    keys = v.shape[2]
    return {"q": q, "k": k, "v": pad(v.transpose(2, 3), (0, -keys % 8)).contiguous()[..., :keys]}


def _packed(**tensors: Any) -> Arguments:
    batch, _, length, _ = tensors["q"].shape
    starts = torch.arange(batch + 1, dtype=torch.int32) * length
    packed = {name: tensor.transpose(1, 2).flatten(0, 1).contiguous() for name, tensor in tensors.items()}
    return packed | {
        "cu_seqlens_q": starts,
        "cu_seqlens_k": starts,
        "max_seqlen_q": length,
        "max_seqlen_k": length,
    }


def _paged(q: Any, k: Any, v: Any) -> Arguments:
    """The pages lie in random order, as in a cache that has been in use."""
    batch, heads, length, hdim = k.shape
    table = torch.randperm(batch * length // _PAGE)

    def pages(tensor: Any) -> Any:
        return tensor.transpose(1, 2).reshape(-1, _PAGE, heads, hdim)[table.argsort()].contiguous()

    lengths = torch.full((batch,), length, dtype=torch.int32)
    return {
        "q": q,
        "k": pages(k),
        "v": pages(v),
        "block_table": table.int().view(batch, -1),
        "seqlens_k": lengths,
    }


def _modified_rows() -> Iterator[Row]:
    shape = MODIFIED

    def with_slopes() -> Arguments:
        return shape.inputs() | {
            "alibi_slopes": torch.exp2(-8 * torch.arange(1, shape.heads + 1) / shape.heads)
        }

    def row(name: str, call: Callable[..., Any], visible: Callable[..., Any], **options: Any) -> Row:
        def prepare(**inputs: Any) -> Arguments:
            from torch.nn.attention.flex_attention import create_block_mask

            length, device = inputs["q"].shape[2], inputs["q"].device
            return inputs | {
                "block_mask": create_block_mask(visible, None, None, length, length, device=device)
            }

        peer = Peer("FlexAttention", call, prepare, compiled=True)
        return replace(shape.row("modified", [peer], shape.ours(**options)), name=f"{name}, {shape.name}")

    yield row("softcap", _flex_softcap, _causal, softcap=_SOFTCAP)
    yield replace(row("ALiBi", _flex_alibi, _causal), inputs=with_slopes)
    window = row(f"window {_WINDOW}", _flex, _windowed, window_left=_WINDOW)
    yield replace(window, flops=window.flops * (1 - (1 - _WINDOW / shape.keys) ** 2))


def _causal(b: Any, h: Any, i: Any, j: Any) -> Any:
    return j <= i


def _windowed(b: Any, h: Any, i: Any, j: Any) -> Any:
    return (j <= i) & (i - j <= _WINDOW)


def _flex(q: Any, k: Any, v: Any, block_mask: Any, score_mod: Any = None) -> Any:
    from torch.nn.attention.flex_attention import flex_attention  # It takes seconds to import.

    return flex_attention(q, k, v, score_mod, block_mask)


def _flex_softcap(q: Any, k: Any, v: Any, block_mask: Any) -> Any:
    return _flex(q, k, v, block_mask, lambda s, b, h, i, j: _SOFTCAP * torch.tanh(s / _SOFTCAP))


def _flex_alibi(q: Any, k: Any, v: Any, alibi_slopes: Any, block_mask: Any) -> Any:
    return _flex(q, k, v, block_mask, lambda s, b, h, i, j: s + alibi_slopes[h] * (j - i))
