"""A kernel's one parameter struct. Its C++ text and its bytes come from one list, so they cannot differ."""

from __future__ import annotations

import operator
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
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
    "Divisor": ("12s", 4),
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
_MISFITS = (struct.error, ArithmeticError, TypeError)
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

    @cached_property
    def blank(self) -> Any:
        """A value that fits, until the real one is known."""
        value = b"" if self.type == "TensorMap" else int(self.type == "Divisor")
        return value if self.count is None else (value,) * self.count

    def encode(self, *values: Any) -> bytes:
        return self.packer.pack(*(map(_divisor, values) if self.type == "Divisor" else values))

    def write(self, block: bytearray, value: Any) -> None:
        """Stores a value that needs no address."""
        try:
            encoded = self.encode(value) if self.count is None else self.encode(*value)
        except _MISFITS as error:
            raise UnsupportedError(
                f"{self.name} = {value!r} does not fit the kernel's {self.type}"
            ) from error
        block[self.offset : self.offset + len(encoded)] = encoded


class ParamsLayout:
    def __init__(self, fields: Sequence[Field], size: int) -> None:
        self.fields, self.size = fields, size
        self.names = [field.name for field in fields]
        self.tensors = [
            (at, field.offset, field.blank) for at, field in enumerate(fields) if field.takes_tensor
        ]
        self.computed: frozenset[int] = frozenset()
        """The fields that have had a `Computed`. To search all each time would take as long as packing."""
        self._arrays: list[tuple[int, Callable[..., bytes]]] = []
        self._divisors: list[int] = []
        codes, end = "<", 0
        for index, field in enumerate(fields):
            code = field.packer.format[1:] if field.count is None else f"{field.packer.size}s"
            codes, end = f"{codes}{field.offset - end}x{code}", field.offset + field.packer.size
            if field.count is not None:
                self._arrays.append((index, field.encode if field.type == "Divisor" else field.packer.pack))
            elif field.type == "Divisor":
                self._divisors.append(index)
        self._packer = struct.Struct(f"{codes}{size - end}x")

    def pack(self, values: list[Any]) -> bytes:
        """Given a value for each field."""
        parts = values.copy()
        try:
            for index, encode in self._arrays:
                parts[index] = encode(*parts[index])
            for index in self._divisors:
                parts[index] = _divisor(parts[index])
            return self._packer.pack(*parts)
        except _MISFITS:
            for field, value in zip(self.fields, values, strict=True):
                field.write(bytearray(self.size), value)  # It names the one.
            raise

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
    return ParamsLayout(fields, max(end + -end % widest, 1))


@lru_cache(maxsize=1024, typed=True)
def _divisor(value: int) -> bytes:
    """Granlund and Montgomery's round-up method, as `kd::Divisor` applies it."""
    value = operator.index(value)
    shift = (value - 1).bit_length()
    return struct.pack("<iII", value, (((1 << shift) - value) << 32) // value + 1, shift)
