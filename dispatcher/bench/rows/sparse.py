"""Attention under sparse masks, in bf16. Our search is timed; FlexAttention's block mask is not."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from dispatcher import FmhaBackwardConfig, FmhaKernelConfig, setup_dispatcher
from dispatcher.bench.row import Arguments, Ours, Peer, Row

_LENGTH, _HEADS, _HDIM, _BLOCK, _PREFIX = 16384, 16, 128, 128, 2048
_EVEN = [1000] * 16 + [384]
_UNEVEN = [700, 5000, 90, 1300, 260, 3100, 40, 450, 2200, 130, 900, 1700, 514]


@dataclass(frozen=True)
class Mask:
    name: str
    mod: Callable[..., Any]
    tensors: Callable[[], Arguments]
    pairs: float
    causal: bool = False

    def inputs(self) -> Arguments:
        q, k, v = torch.randn(3, 1, _HEADS, _LENGTH, _HDIM, dtype=torch.bfloat16)
        return {"q": q, "k": k, "v": v} | self.tensors()

    def backward_inputs(self) -> Arguments:
        inputs = self.inputs()
        out, lse = setup_dispatcher(FmhaKernelConfig(**self.fields, lse=True))(**inputs)
        return {"dout": torch.randn_like(out), "o": out, "lse": lse} | inputs

    @property
    def fields(self) -> dict[str, Any]:
        mask = "causal" if self.causal else "no"
        return {"data_type": "bf16", "hdim_q": _HDIM, "mask": mask, "mask_mod": self.mod}

    def with_block_mask(self, q: Any, k: Any, v: Any, **tensors: Any) -> Arguments:
        from torch.nn.attention.flex_attention import create_block_mask

        def shown(b: Any, h: Any, i: Any, j: Any) -> Any:
            own = self.mod(b, h, i, j, **tensors)
            return own & (j <= i) if self.causal else own

        length = q.shape[2]
        return {
            "q": q,
            "k": k,
            "v": v,
            "block_mask": create_block_mask(shown, 1, None, length, length, q.device),
        }

    def recorded(self, dout: Any, o: Any, lse: Any, **inputs: Any) -> Arguments:
        from torch._functorch import config

        inputs |= {name: inputs[name].detach().requires_grad_() for name in "qkv"}
        with config.patch(donated_buffer=False):  # Else its node runs only once.
            out = _compiled_flex()(**self.with_block_mask(**inputs))
            _backward(dout, out)
        return {"dout": dout, "out": out}


def _same_document(b: Any, h: Any, i: Any, j: Any, doc: Any) -> Any:
    return doc[b, i] == doc[b, j]


def _prefix_or_causal(b: Any, h: Any, i: Any, j: Any, prefix: Any) -> Any:
    return (j < prefix[b]) | (j <= i)


def _chosen_blocks(b: Any, h: Any, i: Any, j: Any, chosen: Any) -> Any:
    return chosen[i // _BLOCK, j // _BLOCK]


def _documents(name: str, lengths: Sequence[int], causal: bool) -> Mask:
    def tensors() -> Arguments:
        return {"doc": torch.repeat_interleave(torch.tensor(lengths, dtype=torch.int32))[None]}

    return Mask(name, _same_document, tensors, sum(n * n for n in lengths) / (1 + causal), causal)


def _random_tenth() -> Arguments:
    side = _LENGTH // _BLOCK
    return {"chosen": (torch.randperm(side * side) % 10 == 0).view(side, side)}


MASKS = [
    _documents("causal documents of 1000", _EVEN, causal=True),
    _documents("documents of 1000", _EVEN, causal=False),
    _documents("causal documents, uneven", _UNEVEN, causal=True),
    Mask(
        f"prefix of {_PREFIX}",
        _prefix_or_causal,
        lambda: {"prefix": torch.tensor([_PREFIX], dtype=torch.int32)},
        (_LENGTH**2 + _PREFIX**2) / 2,
    ),
    Mask("a tenth of the blocks", _chosen_blocks, _random_tenth, _LENGTH**2 / 10),
]


def rows() -> Iterator[Row]:
    for mask in MASKS:
        flex = Peer("FlexAttention", _flex, mask.with_block_mask, compiled=True)
        ours = Ours(FmhaKernelConfig(**mask.fields))
        yield Row("sparse", mask.name, ours, mask.inputs, [flex], 4 * _HEADS * _HDIM * mask.pairs)
    for mask in MASKS:
        flex = Peer("FlexAttention", _backward, mask.recorded)
        ours = Ours(FmhaBackwardConfig(**mask.fields))
        yield Row(
            "sparse-backward", mask.name, ours, mask.backward_inputs, [flex], 10 * _HEADS * _HDIM * mask.pairs
        )


def _flex(q: Any, k: Any, v: Any, block_mask: Any) -> Any:
    from torch.nn.attention.flex_attention import flex_attention  # It takes seconds to import.

    return flex_attention(q, k, v, block_mask=block_mask)


@cache
def _compiled_flex() -> Any:
    return torch.compile(_flex, fullgraph=True, dynamic=False)


def _backward(dout: Any, out: Any) -> Any:
    """Calls autograd's node itself: the engine would move it off the stream that is being captured."""
    with torch.no_grad():
        return out.grad_fn.apply(dout)
