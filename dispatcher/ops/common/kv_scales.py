"""An fp8 KV cache and its scales. The true value is the stored one times its scale."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import ModelWrapValidatorHandler, model_validator

from dispatcher.errors import InputError
from dispatcher.ops.common.interface import Interface
from dispatcher.plugin import DATA_TYPES, Array, Call, DType, OpConfig, Scalar, TensorSpec, expect_tensor

ScaleForm: TypeAlias = Literal["tensor", "number", "none"]
"""How sample inputs give the scales."""
FP8 = DATA_TYPES["fp8"]
SCALES = {"k_scale": Scalar(or_axes=True), "v_scale": Scalar(or_axes=True)}


class KvCacheConfig(OpConfig):
    """For a config that has a `data_type` too."""

    kv_data_type: Literal["fp8"] | None = None
    """`"fp8"` is a cache of `float8_e4m3fn`, with `k_scale` and `v_scale`. None is `data_type`."""

    @property
    def kv_dtype(self) -> DType:
        return DATA_TYPES[self.kv_data_type or vars(self)["data_type"]]

    @model_validator(mode="wrap")
    @classmethod
    def _accept_data_type(cls, given: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        repeats = isinstance(given, dict) and given.get("kv_data_type") == given.get("data_type", "fp16")
        return handler(given | {"kv_data_type": None} if repeats else given)

    @model_validator(mode="after")
    def _refuse_float32(self) -> Self:
        if self.kv_data_type and vars(self)["data_type"] == "fp32":
            raise ValueError("kv_data_type is 'fp8' and data_type is 'fp32'; expected 'fp16' or 'bf16' there")
        return self


def check_scales(arguments: Mapping[str, Any], is_fp8: bool, heads: int) -> None:
    for name in SCALES:
        if name in arguments and not is_fp8:
            raise InputError(
                f"{name} came, and the config has no fp8 cache; expected kv_data_type='fp8' there"
            )
        if isinstance(arguments.get(name), TensorSpec):
            shape = expect_tensor(arguments, name, DATA_TYPES["fp32"]).shape
            if shape not in ((), (1,), (heads,)):
                raise InputError(f"{name} has shape {shape}; expected [{heads}]: one for each KV head")


def add_scales(interface: Interface, call: Call[Any, Any], heads: int) -> None:
    """For K and V: a tensor that may be null, its stride, and the number that stands in for it."""
    given = {name: call.arguments.get(name) for name in SCALES}
    tensors = {
        name: x.broadcast_to((heads,)) if isinstance(x, TensorSpec) else None for name, x in given.items()
    }
    interface.add_tensors("const float*", 1, **{f"{name}s": tensor for name, tensor in tensors.items()})
    for name, tensor in tensors.items():
        interface.add("f32", **{name: 1.0 if tensor else call.computed(partial(_number, name))})


def _number(name: str, given: Mapping[str, Any]) -> float:
    return float(given.get(name, 1.0))


def scales_of(inputs: Mapping[str, Any], name: str, heads: Array) -> Array:
    """Those of these KV heads, in float64."""
    scales: Array = np.take(np.asarray(inputs.get(name, 1.0), np.float64), heads, mode="clip")
    return scales


def sample_scales(form: ScaleForm, heads: int) -> dict[str, Any]:
    """Each differs from the others, and is no power of two. Values up to 20 then fit fp8."""
    if form == "tensor":
        steps = np.arange(heads, dtype=np.float32) % 5
        return {"k_scale": np.float32(0.046875) * (1 + steps), "v_scale": np.float32(0.078125) * (5 - steps)}
    return {"k_scale": 0.046875, "v_scale": 0.078125} if form == "number" else {}
