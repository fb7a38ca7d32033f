"""The scales of an fp8 KV cache. The true value is the stored one times its scale."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.interface import Interface
from dispatcher.plugin import DATA_TYPES, Array, Call, Scalar, TensorSpec, expect_tensor

KvDataType: TypeAlias = Literal["fp16", "bf16", "fp32", "fp8"]
ScaleForm: TypeAlias = Literal["tensor", "number", "none"]
"""How sample inputs give the scales."""
FP8 = DATA_TYPES["fp8"]
SCALES = {"k_scale": Scalar(or_axes=True), "v_scale": Scalar(or_axes=True)}


def check_kv_data_type(data_type: str, kv_data_type: str | None) -> None:
    if kv_data_type not in (None, data_type) and (kv_data_type != "fp8" or data_type == "fp32"):
        raise ValueError(
            f"kv_data_type is {kv_data_type!r} and data_type is {data_type!r}; "
            "expected the same for both, or 'fp8' under 'fp16' or 'bf16'"
        )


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
