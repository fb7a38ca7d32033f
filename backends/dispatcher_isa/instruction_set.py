"""Reads arithmetic.txt, and writes its expressions as C++ functions over a wave's lanes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_FORMAT = re.compile(r"_([biuf]\d+)(?=_|/|$)")
_FUNCTION = """
static void f{number}(const Wave& wave, u32 lanes, const u32* __restrict A, const u32* __restrict B,
    const u32* __restrict C, const u32* __restrict X, u32* __restrict results) {{
  FOR_LANES(lane, lanes) {{ {body} }}
}}"""


@dataclass(frozen=True)
class Slot:
    """An operand of a definition."""

    format: str
    place: str
    """Empty where the assembly gives it."""


@dataclass(frozen=True)
class Definition:
    function: int
    results: tuple[Slot, ...]
    sources: tuple[Slot, ...]


def definitions() -> dict[str, Definition]:
    return _table()[0]


def functions_cpp() -> str:
    bodies = _table()[1]
    functions = "".join(_FUNCTION.format(number=number, body=body) for body, number in bodies.items())
    names = ", ".join(f"f{number}" for number in bodies.values())
    return f"namespace isa {{{functions}\nconst Function kFunctions[] = {{{names}}};\n}}\n"


def bits_of(format: str) -> int:
    return 32 if format in ("lanes", "f16x2") else int(format[1:])


@cache
def _table() -> tuple[dict[str, Definition], dict[str, int]]:
    """Instructions whose C++ comes out the same share a function."""
    table, bodies = {}, dict[str, int]()
    for line in Path(__file__).with_name("arithmetic.txt").read_text(encoding="utf-8").splitlines():
        if not line or line.startswith("#"):
            continue
        names, signature, expressions = line.split(" : ", 2)
        for name in (name for pattern in names.split() for name in _expand(pattern)):
            formats = _FORMAT.findall(name) or ["b32"]
            words = signature.replace("D", formats[0]).replace("T", formats[-1])
            results, sources = (
                tuple(Slot(*word.partition("@")[::2]) for word in side.split()) for side in words.split("=")
            )
            body = _body(results, sources, expressions.replace("BITS", formats[-1][1:]))
            table[name] = Definition(bodies.setdefault(body, len(bodies)), results, sources)
    return table, bodies


def _expand(pattern: str) -> list[str]:
    if not (braces := re.search(r"\{(.*?)\}", pattern)):
        return [pattern]
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    return [name for choice in braces[1].split(",") for name in _expand(before + choice + after)]


def _body(results: tuple[Slot, ...], sources: tuple[Slot, ...], expressions: str) -> str:
    lines = [
        f"const auto {name} = get<{_type(slot.format)}>({name.upper()}, lane);"
        for name, slot in zip("abcx", sources, strict=False)
    ]
    for index, (slot, expression) in enumerate(zip(results, expressions.split(" ; "), strict=True)):
        name = "def"[index]
        lines.append(
            f"{_type(slot.format)} {name} = {expression}; put(results + {index} * 2 * kLanes, lane, {name});"
        )
    return " ".join(lines)


def _type(format: str) -> str:
    if format in ("f16", "f32", "f64"):
        return "double" if format == "f64" else "float"
    return f"{'i' if format[0] == 'i' else 'u'}{max(bits_of(format), 32)}"
