"""Generates the kernel that calls a user's `__global__` function. The compiler checks the types."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dispatcher.authoring.config import Definition
from dispatcher.authoring.device_code import without_comments
from dispatcher.authoring.diagnostics import explain
from dispatcher.authoring.source import Unit, bare_name
from dispatcher.errors import CompileError, DispatcherError, InputError
from dispatcher.plugin import Architecture, Constant, Kernel, Scalar, Source, TensorSpec, cpp_type

_FILE = "cuda/entry.cpp"
"""Under cuda/, so that the sanitizer leaves its lines out of a stack."""
_INCLUDER = "kd_user.h"
"""Outside it, where a header of ours would pass for the user's file of the same name."""
# The global names of every translation unit.
_OUR_NAMES = ("Params", "kThreads", "kMinBlocks", "kSharedBytes")
# The types that a template deduces, where they are not those of arch/.
_CUDA_TYPES = {"float16": "half", "bfloat16": "nv_bfloat16", "bool": "bool"}
# An integer travels as the first of these that holds it, and so the compiler knows what it fits.
_RANGES = {"i32": (-(2**31), 2**31), "u32": (0, 2**32), "i64": (-(2**63), 2**63), "u64": (0, 2**64)}
_STEPS = tuple(sorted({end for ends in _RANGES.values() for end in ends}))
NUMBER = Scalar(-sys.float_info.max, sys.float_info.max, steps=_STEPS, infinite=True, typed=True)

_TEMPLATE = """\
KD_DEVICE void kd_enter(const Params& p);
KD_KERNEL({entry}) {{ kd_enter(p); }}
using kd_Params = Params;

#define KD_BLOCK_X {block[0]}
#define KD_BLOCK_Y {block[1]}
#define KD_BLOCK_Z {block[2]}
#include "cuda/cuda.h"
#include "cuda/arguments.h"
{types}
#include "kd_user.h"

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
  ::{name}({plain});
}}
KD_DEVICE void kd_enter(const kd_Params& kd_p) {{ kd_call(0, 0, {values}); }}
"""


@dataclass(frozen=True)
class Argument:
    """One argument on its way through `Params` to the user's function."""

    field: str
    params: Mapping[str, str]
    """Its fields of `Params`, with their types."""
    values: Mapping[str, Any]
    """What the launch gives those fields."""
    declaration: str
    expression: str
    """An object with a `value`, which converts to the parameter's type or says why it cannot."""
    deduces: bool
    """Whether its type may decide a template's."""
    is_struct: bool = False
    """Braces around it would initialise a member."""


def argument(own: Definition, index: int, label: str, value: TensorSpec | float) -> Argument:
    field = f"kd_{index}"
    if isinstance(value, TensorSpec):
        element = _CUDA_TYPES.get(value.dtype.name, cpp_type(value.dtype))
        problem = (
            f"{label} has dtype {value.dtype.name}, but parameter {index + 1} points to no such elements"
        )
        problem += "; out_dtype= sets it" * (label in own.outputs)
        kind, macro, cast = (
            f"{cpp_type(value.dtype)}*",
            f"KD_TENSOR({field}_argument, {element}",
            f"({element}*)",
        )
    else:
        fitting = (kind for kind, (low, end) in _RANGES.items() if low <= value < end)
        kind, cast = "f64" if isinstance(value, float) else next(fitting, ""), ""
        if not kind:
            raise InputError(f"{label} is {value}; expected an integer of at most 64 bits")
        is_negative = kind != "f64" and value < 0
        what = "a float" if kind == "f64" else "a negative integer" if is_negative else "an integer"
        problem = f"{label} is {what} that does not fit parameter {index + 1}"
        macro = f"KD_NUMBER({field}_argument, kd::{kind}, {int(is_negative)}"
    declaration, expression = f'{macro}, "@kernel: {problem}.")', f"{field}_argument{{{cast}kd_p.{field}}}"
    return Argument(field, {field: kind}, {field: value}, declaration, expression, bool(cast))


def wrap(own: Definition, arguments: Sequence[Argument], block: tuple[int, int, int], shared: int) -> Kernel:
    entry, names = f"kd_{bare_name(own.source.function)}", [each.field for each in arguments]
    text = _TEMPLATE.format(
        name=own.source.function.removeprefix("::"),
        entry=entry,
        block=block,
        types="\n".join(each.declaration for each in arguments),
        classes=", ".join(f"class {name}_type" for name in names),
        parameters=", ".join(f"{name}_type {name}" for name in names),
        deducing=", ".join(f"{it.field}.value" if it.deduces else f"{{{it.field}}}" for it in arguments),
        braced=", ".join(it.field if it.is_struct else f"{{{it.field}}}" for it in arguments),
        plain=", ".join(f"{name}.value" for name in names),
        values=", ".join(each.expression for each in arguments),
    )
    params = {name: kind for each in arguments for name, kind in each.params.items()}
    # Under names that no header uses.
    constants = {f"kd_constant_{name}": value for name, value in own.constants.items()}
    constants |= {"kSharedBytes": shared} if own.tiled else {}
    return _Wrapped(_FILE, entry, math.prod(block), params, constants, shared, headers={_FILE: text}, own=own)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Wrapped(Kernel):
    """It reads the user's files whenever it is asked for its source, as any kernel does."""

    own: Definition

    @cached_property
    def key(self) -> object:
        return super().key, self.own.source

    def source(self, arch: Architecture) -> Source:
        unit = self.own.source.read()
        headers = {**unit.code.files, **self.headers, _INCLUDER: _includer(unit, self.own.constants)}
        plain = {field.name: getattr(self, field.name) for field in fields(Kernel)}
        return replace(Kernel(**plain), headers=headers).source(arch)

    def files(self, source: Source) -> Iterable[Path]:
        return self.own.source.read().paths

    def explained(self, error: CompileError) -> DispatcherError:
        return explain(self.own, str(error))


def _includer(unit: Unit, constants: Mapping[str, Constant]) -> str:
    """Includes the user's file after the constants, and renames those of its names that are ours too."""
    code = without_comments("\n".join(unit.code.files.values()))
    taken = [name for name in _OUR_NAMES if name in constants or re.search(rf"\b{name}\s*(=[^=]|{{)", code)]
    before, after = [f"#define {name} {name}_" for name in taken], []
    for name, value in constants.items():
        if not isinstance(value, int | float):
            before.append(f"using {name} = {_CUDA_TYPES.get(value.name, f'kd_constant_{name}')};")
            continue
        # A macro called N or T would break any header that the file includes, so it is one only if need be.
        if re.search(rf"^\s*#\s*(el)?if.*\b{name}\b", code, re.MULTILINE):
            before.append(f"#define {name} {int(value) if isinstance(value, int) else f'kd_constant_{name}'}")
        else:
            before.append(f"constexpr auto {name} = kd_constant_{name};")
        problem = f"@kernel: constants= gives {name}, but the source defines it otherwise."
        after.append(f'static_assert({name} == kd_constant_{name}, "{problem}");')
    return "\n".join([*before, f'#include "{unit.main}"', *after, "#undef value", ""])
