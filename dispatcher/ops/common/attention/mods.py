"""The user's `score_mod` and `mask_mod`, traced once for each config, and the tensors that they read."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.interface import Interface
from dispatcher.plugin import DATA_TYPES, Call, DType, cpp_type, expect_tensor

if TYPE_CHECKING:
    from dispatcher.ops.common.attention.config import AttentionConfig
    from dispatcher.tracing import ElementFunction

MAX_TENSORS = 6
_FIELDS = ("score_mod", "mask_mod")
_TAKEN = {
    "score", "b", "h", "i", "j", "q", "k", "v", "o", "lse", "out", "check", "seed", "problem", "scale",
    "bias", "alibi_slopes", "sinks", "seqlens_k", "cu_seqlens_q", "cu_seqlens_k", "block_table",
    "max_seqlen_q", "max_seqlen_k", "num_splits", "dropout_p", "dropout_seed", "k_scale", "v_scale",
    "dout", "dlse", "dq", "dk", "dv", "dbias", "dsinks",
}  # fmt: skip
_KINDS: dict[DType, Any] = {
    **{np.dtype(name): "int" for name in ("int32", "int64", "int16", "int8", "uint8")},
    np.dtype(bool): "bool",
    **{DATA_TYPES[name]: "float" for name in ("fp32", "fp16", "bf16")},
}


@dataclass(frozen=True)
class _Mod:
    """A call's dtypes decide what an operator means, and by then the function's captured values may differ.

    So it is traced at once for each choice of integers, conditions or floats in its tensors.
    """

    ranks: dict[str, int]
    traces: dict[tuple[str, ...], ElementFunction | str]
    """Or why it does not take those."""


def score_function(config: AttentionConfig, tensors: Mapping[str, Any]) -> ElementFunction | None:
    """For the dtypes of a call's arguments."""
    return _typed(config, "score_mod", tensors)


def mask_function(config: AttentionConfig, tensors: Mapping[str, Any]) -> ElementFunction | None:
    return _typed(config, "mask_mod", tensors)


def mod_tensors(config: AttentionConfig) -> dict[str, int]:
    """The names and ranks of those that either function reads."""
    ranks: dict[str, int] = {}
    if config.score_mod is None and config.mask_mod is None:
        return ranks
    for field in _FIELDS:
        for name, rank in mod.ranks.items() if (mod := _traced(config, field)) else ():
            if ranks.setdefault(name, rank) != rank:
                raise InputError(f"score_mod gives {name} {ranks[name]} indices, and mask_mod {rank}")
    return ranks


def check_mod_tensors(config: AttentionConfig, arguments: Mapping[str, Any], is_read: bool) -> None:
    for name, rank in (ranks := mod_tensors(config)).items():
        if name not in arguments:
            raise InputError(f"{name} is missing; the config's functions read {', '.join(ranks)}")
        tensor = expect_tensor(arguments, name, tuple(_KINDS))
        if tensor.ndim != rank or (is_read and not tensor.size):
            raise InputError(
                f"{name} has shape {tensor.shape}; expected {rank} axes, one for each index, none empty"
            )
    for field in _FIELDS if ranks else ():
        _typed(config, field, arguments)


def usual_dtypes(config: AttentionConfig) -> dict[str, DType]:
    """For sample inputs: integers for a mask and floats for scores, as far as the functions take them."""
    mods = [mod for field in _FIELDS if (mod := _traced(config, field))]
    of_mask = mask.ranks if (mask := _traced(config, "mask_mod")) else {}
    usual, names = [np.dtype(name) for name in ("int32", "bool", "float32")], mod_tensors(config)
    for dtypes in product(*(usual if name in of_mask else usual[2:] + usual[:2] for name in names)):
        chosen = dict(zip(names, dtypes, strict=True))
        if not any(isinstance(mod.traces[tuple(_KINDS[chosen[n]] for n in mod.ranks)], str) for mod in mods):
            return chosen
    raise InputError(f"no dtypes of {', '.join(names)} suit both score_mod and mask_mod")


def add_mods(interface: Interface, call: Call[Any, Any]) -> None:
    """`WithModTensors` and the two functions, for a kernel that includes them from fmha/common."""
    add_mod_tensors(interface, call)
    if interface.is_new:
        interface.headers |= _headers(call)


def _headers(call: Call[Any, Any]) -> Iterator[tuple[str, str]]:
    slots = slots_of(call.config)
    if slots:
        yield "fmha/common/mod_tensors.h", f"#pragma once\n{declaration(call)}"
    if score := score_function(call.config, call.arguments):
        yield "fmha/common/score_mod.h", score.nan_on_fault.cpp("score_mod", slots)
    if mask := mask_function(call.config, call.arguments):
        fault = (
            mask.fault.cpp("mask_mod_fault", slots) if mask.fault else "#define mask_mod_fault(...) false\n"
        )
        yield "fmha/common/mask_mod.h", f"#pragma once\n{mask.cpp('mask_mod', slots)}{fault}"


def slots_of(config: AttentionConfig) -> dict[str, str]:
    """Each tensor's param. The user's names stay out of the C++."""
    return {name: f"mod{number}" for number, name in enumerate(mod_tensors(config))}


def add_mod_tensors(interface: Interface, call: Call[Any, Any]) -> None:
    for name, slot in slots_of(call.config).items():
        tensor = call.arguments[name]
        interface.add(f"const {cpp_type(tensor.dtype)}*", **{slot: tensor})
        layout = {f"{slot}_shape": tensor.shape or (1,), f"{slot}_strides": tensor.strides or (0,)}
        interface.add(f"i32[{tensor.ndim or 1}]", **layout)


def declaration(call: Call[Any, Any]) -> str:
    """Of the params that `add_mod_tensors` adds."""
    fields = ""
    for name, slot in slots_of(call.config).items():
        kind, rank = cpp_type(call.arguments[name].dtype), call.arguments[name].ndim or 1
        fields += f"  const {kind}* {slot};\n  int {slot}_shape[{rank}], {slot}_strides[{rank}];\n"
    return (
        f"constexpr bool kModsRead = {str(bool(fields)).lower()};\n\n"
        f"template <class Base>\nstruct WithModTensors : Base {{\n{fields}}};\n"
    )


def _typed(config: AttentionConfig, field: str, tensors: Mapping[str, Any]) -> ElementFunction | None:
    if (mod := _traced(config, field)) is None:
        return None
    found = mod.traces[tuple([_KINDS[tensors[name].dtype] for name in mod.ranks])]
    if isinstance(found, str):
        raise InputError(f"with {', '.join(f'{n} of {tensors[n].dtype}' for n in mod.ranks)}, {found}")
    return found


def _traced(config: AttentionConfig, field: str) -> _Mod | None:
    function = getattr(config, field)
    return None if function is None else config._traced(field, function, partial(_trace, field))


def _trace(field: str, function: Callable[..., Any]) -> _Mod:
    from dispatcher.tracing import trace_element_function

    parameters: dict[str, Literal["float", "int"]] = dict.fromkeys("bhij", "int")
    if field == "score_mod":
        parameters = {"score": "float", **parameters}
    names = _tensor_names(field, function, len(parameters))
    traces: dict[tuple[str, ...], ElementFunction | str] = {}
    errors, ranks = [], None
    for kinds in product(dict.fromkeys(_KINDS.values()), repeat=len(names)):
        try:
            result: Any = "float" if field == "score_mod" else "bool"
            found = trace_element_function(function, parameters, result, dict(zip(names, kinds, strict=True)))
            traces[kinds], ranks = found, dict(found.tensors)
        except InputError as error:
            traces[kinds] = f"{field}: {error}"
            errors.append(error)
    if ranks is None:
        raise InputError(f"{field}: {errors[0]}") from errors[0]
    return _Mod(ranks, traces)


def _tensor_names(field: str, function: Callable[..., Any], indices: int) -> list[str]:
    """A parameter with a default keeps it, as `lambda b, h, i, j, size=size` needs."""
    try:
        further = list(inspect.signature(function).parameters.values())[indices:]
    except (TypeError, ValueError):
        return []  # The trace says what is wrong.
    starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    names = [each.name for each in further if each.default is each.empty and each.kind not in starred]
    if len(names) > MAX_TENSORS:
        raise InputError(f"{field} takes {len(names)} tensors; the limit is {MAX_TENSORS}")
    for name in _TAKEN.intersection(names):
        raise InputError(f"{field} has a parameter {name!r}, a name that attention has a use for; rename it")
    return names
