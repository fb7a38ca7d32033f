"""Products with a packed GGUF weight, and its rows, as custom ops. The weight is flat bytes and a tag."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NoReturn

import torch

from dispatcher import DequantizeConfig, Dispatcher, GemvConfig, Packed
from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.ops.common.quantized.packing import Packing
from dispatcher.torch.autograd import no_gradient
from dispatcher.torch.custom_op import define, is_plain_eager, refuse_opaque
from dispatcher.torch.dispatchers import shared_dispatcher
from dispatcher.torch.fmha import DATA_TYPES, target_of

SLAB_WEIGHTS = 2**26
"""The most that a gradient holds decoded at a time."""


def dispatcher_for(config_type: Any, weight_format: str, dtype: Any, tensor: Any) -> Dispatcher:
    """For calls on that tensor."""
    return shared_dispatcher(
        config_type, target_of(tensor), weight_format=weight_format, data_type=DATA_TYPES[dtype]
    )


def as_packed(weight: Any, weight_format: str, tag: str) -> Packed:
    return Packed(weight.view(_packed_shape(weight_format, tag)), tag)


@lru_cache(maxsize=1024)
def _packed_shape(weight_format: str, tag: str) -> tuple[int, int]:
    return Packing.of(tag, FORMATS[weight_format]).shape


def product(x: Any, weight: Any, weight_format: str, tag: str, transposed: bool = False) -> Any:
    """`x @ W.T`, or transposed `x @ W`, in the dtype of `x`."""
    if not is_plain_eager(x):
        refuse_opaque({"x": x})
        return _PRODUCT(x, weight, weight_format, tag, transposed)
    call = _Product.apply if x.requires_grad and torch.is_grad_enabled() else _product
    return call(x, weight, weight_format, tag, transposed)


def rows(indices: Any, weight: Any, weight_format: str, tag: str, dtype: Any) -> Any:
    """`W[indices]`."""
    if not is_plain_eager(indices):
        refuse_opaque({"indices": indices})
        return _ROWS(indices, weight, weight_format, tag, dtype)
    return _rows(indices, weight, weight_format, tag, dtype)


def _product(x: Any, weight: Any, weight_format: str, tag: str, transposed: bool) -> Any:
    if transposed:
        return _by_slabs(x, weight, weight_format, tag)
    return dispatcher_for(GemvConfig, weight_format, x.dtype, x)(as_packed(weight, weight_format, tag), x)


def _by_slabs(x: Any, weight: Any, weight_format: str, tag: str) -> Any:
    _, count, length = Packing.of(tag, FORMATS[weight_format])
    slabs = torch.arange(count, device=x.device).split(max(SLAB_WEIGHTS // max(length, 1), 1))
    parts = (
        columns @ _rows(slab, weight, weight_format, tag, x.dtype)
        for slab, columns in zip(slabs, x.split([len(slab) for slab in slabs], -1), strict=True)
    )
    total = next(parts)
    for part in parts:
        total = total.float().add_(part)
    return total.to(x.dtype)


def _empty_product(x: Any, _weight: Any, weight_format: str, tag: str, transposed: bool) -> Any:
    _, count, length = Packing.of(tag, FORMATS[weight_format])
    return x.new_empty((*x.shape[:-1], length if transposed else count))


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """Each of the two products is the other's gradient. Only the packed weight is kept for it."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, weight_format: str, tag: str, transposed: bool) -> Any:
        ctx.save_for_backward(weight)
        ctx.others = (weight_format, tag, not transposed)
        return product(x, weight, weight_format, tag, transposed)

    @staticmethod
    def backward(ctx: Any, incoming: Any) -> tuple[Any, ...]:
        return product(incoming, *ctx.saved_tensors, *ctx.others), None, None, None, None


def _rows(indices: Any, weight: Any, weight_format: str, tag: str, dtype: Any) -> Any:
    dequantize = dispatcher_for(DequantizeConfig, weight_format, dtype, indices)
    return dequantize(as_packed(weight, weight_format, tag), indices)


def _empty_rows(indices: Any, _weight: Any, weight_format: str, tag: str, dtype: Any) -> Any:
    return indices.new_empty((*indices.shape, Packing.of(tag, FORMATS[weight_format]).length), dtype=dtype)


def _refuse_gradient(*_: Any) -> NoReturn:
    raise no_gradient("an input", "a quantized embedding")


_PRODUCT = define(
    "quantized_product(Tensor x, Tensor weight, str weight_format, str tag, bool transposed) -> Tensor",
    _product,
    _empty_product,
    _Product.apply,
)
_ROWS = define(
    "quantized_rows(Tensor indices, Tensor weight, str weight_format, str tag, ScalarType dtype) -> Tensor",
    _rows,
    _empty_rows,
    _refuse_gradient,
)
