"""Modules whose weight stays in a GGUF format.

Users store their states: `weight`, which holds the packed bytes, and `packing`, which holds the text of their
tag. The tag has the version.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from dispatcher import DequantizeConfig, GemvConfig, Packed
from dispatcher.core.contract.expect import describe
from dispatcher.errors import InputError
from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.ops.common.quantized.packing import Packing
from dispatcher.torch.fmha import DATA_TYPES
from dispatcher.torch.quantized_ops import as_packed, dispatcher_for, product, rows


class _Quantized(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, weight: Any, weight_format: str, dtype: Any, device: Any) -> None:
        torch.nn.Module.__init__(self)  # Linear's own would allocate a float weight.
        self.dtype = expect_float(dtype)
        self.weight_format: str = DequantizeConfig(weight_format=weight_format).weight_format
        data, tag = (weight.data, weight.tag) if isinstance(weight, Packed) else (weight, None)
        data = _tensor("weight", data, device)
        gemv = dispatcher_for(GemvConfig, self.weight_format, dtype, data)
        packed = gemv.pack(data if tag is None else Packed(data, tag))
        self.tag: str = packed.tag
        if not isinstance(packed.data, torch.Tensor):  # Bytes on the host, which a GPU has packed.
            packed.data = torch.from_dlpack(packed.data, device="cpu")
        # Not a buffer: `to` would give each of two tied modules a copy of its own.
        # Flat, so that code which takes it for floats fails: its shape can never pass for [N, K].
        self.weight = torch.nn.Parameter(packed.data.reshape(-1), requires_grad=False)
        text = torch.tensor(list(self.tag.encode()), dtype=torch.uint8, device=data.device)
        self.register_buffer("packing", text)

    def packed(self) -> Packed:
        """The weight as a dispatcher takes it, in the same memory."""
        return as_packed(self.weight, self.weight_format, self.tag)

    def dequantize(self) -> Any:
        """The whole weight, [N, K], in the module's dtype."""
        indices = torch.arange(self._sizes()[0], device=self.weight.device)
        return rows(indices, self.weight, self.weight_format, self.tag, self.dtype)

    def _sizes(self) -> tuple[int, int]:
        return Packing.of(self.tag, FORMATS[self.weight_format])[1:]

    def _apply(self, convert: Callable[[Any], Any], *arguments: Any, **options: Any) -> Any:
        """So that `half` and `to` change the dtype, though there may be no float to convert."""
        self.dtype = expect_float(convert(self.weight.new_empty(0, dtype=self.dtype)).dtype)
        return super()._apply(convert, *arguments, **options)

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        """The weight's shape is not enough: q4_0, q4_k and iq4_nl have the same number of bytes."""
        text, errors = state.get(f"{prefix}packing"), rest[-1]
        if text is not None or f"{prefix}weight" in state:
            tag = None if text is None else bytes(text.byte().flatten().tolist()).decode(errors="replace")
            if tag != self.tag:
                found = f"has no {prefix}packing beside it" if tag is None else f"was packed as {tag!r:.60}"
                errors.append(f"{prefix}weight {found}; expected a weight packed as {self.tag!r}")
                return
        super()._load_from_state_dict(state, prefix, *rest)


class QuantizedLinear(_Quantized, torch.nn.Linear):  # type: ignore[misc]
    """A `torch.nn.Linear` whose frozen weight is a GGUF tensor's bytes: uint8 [N, bytes], or a `Packed`.

    Gradients flow to the input and the bias. With no `device`, a PyTorch weight stays where it is.
    """

    def __init__(
        self,
        weight: Any,
        weight_format: str,
        bias: Any = None,
        dtype: Any = torch.bfloat16,
        device: Any = None,
    ) -> None:
        super().__init__(weight, weight_format, dtype, device)
        self.out_features, self.in_features = self._sizes()
        if bias is not None:
            bias = _tensor("bias", bias, self.weight.device)
            if bias.shape != (self.out_features,) or not bias.is_floating_point():
                raise InputError(
                    f"bias is {bias.dtype} of shape {tuple(bias.shape)}; expected {self.out_features} floats"
                )
            bias = torch.nn.Parameter(bias.to(dtype, copy=True))
        self.register_parameter("bias", bias)

    def forward(self, x: Any) -> Any:
        bias, kind = self.bias, "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind) and x.dtype in DATA_TYPES:
            x = x.to(torch.get_autocast_dtype(kind))
        elif x.dtype != self.dtype:
            raise InputError(f"x has dtype {x.dtype}; expected the module's, {self.dtype}")
        y = product(x, self.weight, self.weight_format, self.tag)
        return y if bias is None else y + bias.to(y.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weight_format={self.weight_format}"


class QuantizedEmbedding(_Quantized):
    """A frozen table of embeddings that decodes only the rows asked for. See `QuantizedLinear`."""

    def __init__(
        self, weight: Any, weight_format: str, dtype: Any = torch.bfloat16, device: Any = None
    ) -> None:
        super().__init__(weight, weight_format, dtype, device)
        self.num_embeddings, self.embedding_dim = self._sizes()

    def forward(self, indices: Any) -> Any:
        return rows(indices, self.weight, self.weight_format, self.tag, self.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, weight_format={self.weight_format}"


def expect_float(dtype: Any) -> Any:
    if dtype not in DATA_TYPES:
        raise InputError(f"dtype is {dtype!r}; expected torch.float16, torch.bfloat16 or torch.float32")
    return dtype


def _tensor(name: str, value: Any, device: Any) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype.name == "bfloat16":  # PyTorch takes none from NumPy.
            value = value.astype(np.float32)
        return torch.tensor(np.ascontiguousarray(value), device=device)  # It may be a read-only mapping.
    if not hasattr(value, "__dlpack__"):
        raise InputError(f"{name} is {describe(value)}; expected a tensor")
    return (value.detach() if isinstance(value, torch.Tensor) else torch.from_dlpack(value)).to(device)
