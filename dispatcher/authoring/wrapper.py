"""Generates the kernel that calls a user's `__global__` function. The compiler checks the types."""

# ruff: noqa: E501, SIM905

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from dispatcher.authoring.source import KernelSource
from dispatcher.errors import InputError
from dispatcher.plugin import Constant, Kernel, TensorSpec, cpp_type

# Under cuda/, so that the sanitizer leaves its lines out of a stack.
_FILE = "cuda/entry.cpp"
# What these declare, cuda/cuda.h has declared already.
_STANDARD_HEADERS = (
    "cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h device_functions.h vector_types.h "
    "vector_functions.h math_constants.h cuda_fp16.h cuda_bf16.h hip/hip_runtime.h hip/hip_fp16.h hip/hip_bf16.h "
    "assert.h float.h limits.h math.h stddef.h stdint.h stdio.h stdlib.h string.h algorithm cassert cfloat "
    "climits cmath cstddef cstdint cstdio cstdlib cstring limits type_traits"
).split()
# The global names of every translation unit.
_OUR_NAMES = ("Params", "kThreads", "kMinBlocks")
# The types that a template deduces, where they are not those of arch/.
_CUDA_TYPES = {"float16": "half", "bfloat16": "nv_bfloat16", "bool": "bool"}
# An integer travels as the first of these that holds it, and so the compiler knows what it fits.
_RANGES = {
    "i32": range(-(2**31), 2**31),
    "u32": range(2**32),
    "i64": range(-(2**63), 2**63),
    "u64": range(2**64),
}

_TEMPLATE = """\
KD_DEVICE void kd_enter(const Params& p);
KD_KERNEL({entry}) {{ kd_enter(p); }}
using kd_Params = Params;

#define KD_BLOCK_X {block[0]}
#define KD_BLOCK_Y {block[1]}
#define KD_BLOCK_Z {block[2]}
#include "cuda/cuda.h"
#include "cuda/arguments.h"
#if 0  // So that they are at hand.
{standard}
#endif
{types}
{before}
#include "{file}"
{after}

#if defined(__clang__)
#pragma clang diagnostic ignored "-Wbraced-scalar-init"
#endif
// Braces keep an argument out of the deduction of a template. First the tensors deduce it, then nothing does.
template <{classes}>
KD_DEVICE auto kd_call(int, int, {parameters}) -> decltype(::{name}({deducing})) {{ ::{name}({deducing}); }}
template <{classes}>
KD_DEVICE auto kd_call(int, long, {parameters}) -> decltype(::{name}({braced})) {{ ::{name}({braced}); }}
template <{classes}>
KD_DEVICE void kd_call(long, long, {parameters}) {{
  ::{name}({plain});  // @kernel passes: {listing}
}}
KD_DEVICE void kd_enter(const kd_Params& kd_p) {{ kd_call(0, 0, {values}); }}
"""


def wrap(
    name: str,
    source: KernelSource,
    arguments: Mapping[str, TensorSpec | float],
    block: tuple[int, int, int],
    shared_bytes: int,
    constants: Mapping[str, Constant],
) -> tuple[Kernel, dict[str, Any]]:
    """The kernel that calls the function `name` with these arguments in order, and its launch's arguments."""
    fields = {f"kd_{index}": item for index, item in enumerate(arguments.items())}
    params, types, values = {}, [], []
    for field, (label, value) in fields.items():
        params[field], declaration, cast = _argument(f"{field}_argument", name, label, value)
        types.append(declaration)
        values.append(f"{field}_argument{{{cast}kd_p.{field}}}")
    is_tensor = {field: isinstance(value, TensorSpec) for field, (_, value) in fields.items()}
    variables, before, after = _names(source, constants)
    text = _TEMPLATE.format(
        name=name,
        entry=f"kd_{name}",
        file=source.file,
        block=block,
        standard="\n".join(f'#include "{header}"' for header in _STANDARD_HEADERS),
        types="\n".join(types),
        before="\n".join(before),
        after="\n".join(after),
        classes=", ".join(f"class {field}_type" for field in fields),
        parameters=", ".join(f"{field}_type {field}" for field in fields),
        deducing=", ".join(f"{field}.value" if is_tensor[field] else f"{{{field}}}" for field in fields),
        braced=", ".join(f"{{{field}}}" for field in fields),
        plain=", ".join(f"{field}.value" for field in fields),
        listing=", ".join(arguments),
        values=", ".join(values),
    )
    headers = dict.fromkeys(_STANDARD_HEADERS, "") | {_FILE: text}
    if source.text is not None:
        headers[source.file] = source.text
    kernel = Kernel(
        _FILE,
        f"kd_{name}",
        math.prod(block),
        params,
        variables,
        shared_bytes,
        headers=headers,
        include_dirs=(source.folder,) if source.folder else (),
    )
    return kernel, {field: value for field, (_, value) in fields.items()}


def _argument(own_type: str, function: str, label: str, value: TensorSpec | float) -> tuple[str, str, str]:
    """Its type in `Params`, the declaration of its own type, and the cast from the one to the other."""
    if isinstance(value, TensorSpec):
        element = _CUDA_TYPES.get(value.dtype.name, cpp_type(value.dtype))
        problem = (
            f"{label} is a {value.dtype.name} tensor, but its parameter of {function} is no pointer to such"
        )
        return f"{cpp_type(value.dtype)}*", f'KD_TENSOR({own_type}, {element}, "{problem}")', f"({element}*)"
    if isinstance(value, float):
        kind, is_negative, what = "f64", False, "a float"
    elif kind := next((kind for kind, values in _RANGES.items() if int(value) in values), ""):
        is_negative, what = value < 0, "a negative integer" if value < 0 else "an integer"
    else:
        raise InputError(f"{label} is {value}; expected an integer of at most 64 bits")
    problem = f"{label} is {what} that does not fit its parameter of {function}"
    return kind, f'KD_NUMBER({own_type}, kd::{kind}, {int(is_negative)}, "{problem}")', ""


def _names(
    source: KernelSource, constants: Mapping[str, Constant]
) -> tuple[dict[str, Constant], list[str], list[str]]:
    """The constants under names that no header uses, and the lines to put before and after the user's file."""
    code = source.code()
    own = [name for name in _OUR_NAMES if name in constants or re.search(rf"\b{name}\s*[={{]", code)]
    before, after = [f"#define {name} {name}_" for name in own], []
    for name, value in constants.items():
        # A macro called N or T would break any header that the file includes, so it is one only if need be.
        if not isinstance(value, int | float):
            before.append(f"using {name} = {_CUDA_TYPES.get(value.name, f'kd_constant_{name}')};")
        elif re.search(rf"^\s*#\s*(el)?if.*\b{name}\b", code, re.MULTILINE):
            before.append(f"#define {name} {int(value) if isinstance(value, int) else f'kd_constant_{name}'}")
        else:
            before.append(f"constexpr auto {name} = kd_constant_{name};")
        if isinstance(value, int | float):
            problem = f"constants= gives {name}, but {source.file} defines it otherwise"
            after.append(f'static_assert({name} == kd_constant_{name}, "{problem}");')
    return {f"kd_constant_{name}": value for name, value in constants.items()}, before, after
