"""A kernel's one parameter struct. Its C++ text and its bytes come from one list, so they cannot differ."""

from __future__ import annotations

import operator
import re
import struct
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from dispatcher.errors import CompileError, UnsupportedError

# The struct module's code and the alignment of each type.
_TYPES = {
    "i32": ("i", 4),
    "u32": ("I", 4),
    "i64": ("q", 8),
    "u64": ("Q", 8),
    "f32": ("f", 4),
    "f64": ("d", 8),
    "Divisor": ("iII", 4),
    "TensorMap": ("128s", 64),
}
_NUMBERS = {"Divisor": 3, "TensorMap": 16}
"""That initialise a field of these types."""
# A kernel may declare a `Params` of its own, which is held against this one: see arch/declare.h.
_DECLARATION = """struct Params {{
{members}}};
static_assert(sizeof(Params) == {size});
template <class Declared, class = void> constexpr bool kd_has_more = false;
template <class Declared>
constexpr bool kd_has_more<Declared, decltype(void(Declared{{{one_too_many}}}))> = true;
template <class Declared> KD_DEVICE constexpr bool kd_check_params() {{
  if constexpr (!kd::kSame<Declared, Params>) {{
{checks}    static_assert(!kd_has_more<Declared>, "Params has a field that the plan does not give");
  }}
  return true;
}}"""
_FIELD = re.compile(r"(?P<type>.+?)(\[(?P<count>\d+)\])?")


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    count: int | None
    offset: int
    packer: struct.Struct
    takes_tensor: bool

    @property
    def declaration(self) -> str:
        extent = "" if self.count is None else f"[{self.count}]"
        return f"{'' if self.type.endswith('*') else 'kd::'}{self.type} {self.name}{extent}"

    def write(self, block: bytearray, value: Any) -> None:
        """Stores a value that needs no address."""
        values = (value,) if self.count is None else value
        try:
            if self.type == "Divisor":
                values = [part for divisor in values for part in _divisor(divisor)]
            self.packer.pack_into(block, self.offset, *values)
        except (struct.error, ArithmeticError, TypeError) as error:
            raise UnsupportedError(
                f"{self.name} = {value!r} does not fit the kernel's {self.type}"
            ) from error


@dataclass(frozen=True)
class ParamsLayout:
    fields: tuple[Field, ...]
    size: int

    @cached_property
    def declaration(self) -> str:
        numbers = sum((f.count or 1) * _NUMBERS.get(f.type, 1) for f in self.fields)
        return _DECLARATION.format(
            members="".join(f"  {f.declaration};\n" for f in self.fields),
            size=self.size,
            one_too_many=", ".join("0" * (numbers + 1)),
            checks="".join(f"    KD_CHECK_FIELD({f.name}, {f.offset});\n" for f in self.fields),
        )


@cache
def params_layout(names: tuple[str, ...], types: tuple[str, ...]) -> ParamsLayout:
    fields = []
    end, widest = 0, 1
    for name, text in zip(names, types, strict=True):
        match = _FIELD.fullmatch(text)
        if not match or not (match["type"] in _TYPES or text.endswith("*")):
            raise CompileError(
                f"parameter {name} has type {text!r}; expected a pointer or {', '.join(_TYPES)}"
            )
        code, alignment = _TYPES.get(match["type"], _TYPES["u64"])
        count = int(match["count"]) if match["count"] else None
        packer = struct.Struct("<" + code * (count or 1))
        offset = end + -end % alignment
        fields.append(Field(name, match["type"], count, offset, packer, text.endswith(("*", "TensorMap"))))
        end, widest = offset + packer.size, max(widest, alignment)
    return ParamsLayout(tuple(fields), max(end + -end % widest, 1))


def _divisor(value: int) -> tuple[int, int, int]:
    """Granlund and Montgomery's round-up method, as `kd::Divisor` applies it."""
    value = operator.index(value)
    shift = (value - 1).bit_length()
    return value, (2**32 * (2**shift - value)) // value + 1, shift
