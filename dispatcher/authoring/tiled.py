"""`tiled=`: matrices that reach a user's function as the types of kernel_src/tile/tile.h."""

from __future__ import annotations

from typing import Any

from dispatcher.authoring.config import Definition
from dispatcher.authoring.wrapper import Argument
from dispatcher.errors import InputError
from dispatcher.plugin import Architecture, PlanBuilder, TensorMap, TensorSpec, cpp_type, nearest

_HEADER = '#include "tile/tile.h"'
_BOX = (1, 1, 64, 64)
"""`kBox` in tile/pipeline.h."""


def check_tiled(own: Definition) -> None:
    tensors = {**own.inputs, **own.outputs}
    for name in own.tiled:
        if name not in tensors:
            raise InputError(f"tiled has {name!r}{nearest(name, tensors)}")
        if len(tensors[name]) != 2 or name in (*own.in_place, *own.in_place.values()):
            raise InputError(f"tiled has {name}; expected a tensor of two axes that is not in_place")
    if any(_HEADER in text for text in own.source.read().code.files.values()) and not own.tiled:
        raise InputError(f"{own.name} includes tile/tile.h, so tiled= must name its matrices")


def as_tiled_input(tensor: TensorSpec, builder: PlanBuilder) -> TensorSpec:
    """Itself, or a copy that TMA and wide loads can read."""
    suits = tensor.has_aligned_rows() and tensor.strides[0] >= 0
    return tensor if suits else builder.staged_input(tensor, aligned_rows=True)


def matrix_argument(
    arch: Architecture, own: Definition, index: int, label: str, tensor: TensorSpec
) -> Argument:
    field, element = f"kd_{index}", cpp_type(tensor.dtype)
    members: dict[str, tuple[str, Any]] = {
        field: (f"{element}*", tensor),
        f"{field}_rows": ("i32", tensor.shape[0]),
        f"{field}_columns": ("i32", tensor.shape[1]),
    }
    if label in own.outputs:
        kind, given = f"kd::OutputMatrix<{element}>", [f"kd_p.{name}" for name in members]
    else:
        members[f"{field}_stride"] = ("i64", tensor.strides[0])
        kind, given = f"kd::InputMatrix<{element}>", [*(f"kd_p.{name}" for name in members), "nullptr"]
        if "wgmma" in arch.features and tensor.dtype.name in ("float16", "bfloat16"):
            boxes = TensorMap(tensor.broadcast_to((1, 1, *tensor.shape)), _BOX) if tensor.size else None
            members[f"{field}_map"], given[-1] = ("TensorMap", boxes), f"&kd_p.{field}_map"
    problem = f"{label} is a {kind}, but parameter {index + 1} is not"
    return Argument(
        field,
        params={name: member[0] for name, member in members.items()},
        values={name: member[1] for name, member in members.items()},
        declaration=f'{_HEADER}\nKD_MATRIX({field}_argument, {kind}, "@kernel: {problem}.")',
        expression=f"{field}_argument{{{{{', '.join(given)}}}}}",
        deduces=True,
        is_struct=True,
    )
