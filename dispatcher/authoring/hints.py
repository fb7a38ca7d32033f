"""Guesses from the words of a source, for sample inputs and for errors. No verdict rests on one."""

from __future__ import annotations

import re

import numpy as np

from dispatcher.authoring.config import Definition
from dispatcher.authoring.device_code import without_comments
from dispatcher.authoring.source import bare_name
from dispatcher.plugin import DATA_TYPES, DType

_WAVE_OPERATION = re.compile(r"\b__(shfl|ballot|any|all|activemask|syncwarp)")
_THIRTY_TWO = re.compile(
    r"[/%]\s*32u?\b|&\s*(31|0x1f)u?\b|>>\s*5\b|\bfor\s*\([^;]*=\s*16\s*;|warp_?size\s*=?\s*32\b",
    re.IGNORECASE,
)
_ALIASES = (
    r"\btypedef\s+(?P<type>[\w\s:]+)\s(?P<name>\w+)\s*;",
    r"\busing\s+(?P<name>\w+)\s*=(?P<type>[\w\s:]+);",
    r"#[ \t]*define[ \t]+(?P<name>\w+)[ \t]+(?P<type>[\w \t:]+)",
)
# The first that matches counts. A vector, such as float4, stands for its elements.
_TYPES: dict[str, DType | str] = {
    r"\w*bfloat162?|bf16": DATA_TYPES["bf16"],
    r"(__)?half2?|f16": "float16",
    r"fp8": DATA_TYPES["fp8"],
    r"float[1-4]?|f32": "float32",
    r"double[1-4]?|f64": "float64",
    r"bool": "bool",
    r"u?char[1-4]?|u?int8_t|[iu]8": "int8",
    r"u?short[1-4]?|u?int16_t|[iu]16": "int16",
    r"u?long(long)?[1-4]?|u?int64_t|[iu]64|size_t": "int64",
    r"u?int[1-4]?|u?int32_t|[iu]32|unsigned": "int32",
}


def declared_types(own: Definition) -> dict[str, DType]:
    """For those arguments whose parameters are plainly written, the type of the number or of the elements."""
    code = own.source.read().code
    head = re.compile(rf"\b{bare_name(own.source.function)}\s*\(([^()]*)\)\s*\{{")
    heads = [found[1] for piece in code.pieces if (found := head.search(piece.code))]
    parameters = heads[0].split(",") if len(heads) == 1 else []
    if len(parameters) != len(own.arguments):
        return {}
    text = without_comments("\n".join(code.files.values()))
    aliases = {found["name"]: found["type"] for pattern in _ALIASES for found in re.finditer(pattern, text)}
    types = {}
    for name, parameter in zip(own.arguments, parameters, strict=True):
        written = re.sub(r"(?<=[\s*&])\w+\s*(\[.*|=.*)?$", "", parameter.strip(), flags=re.DOTALL)
        words = re.sub(r"\w+", lambda word: aliases.get(word[0], word[0]), written)
        given = [own.constants[word] for word in re.findall(r"\w+", words) if word in own.constants]
        dtype = given[0] if given else _type_of(words)
        if isinstance(dtype, np.dtype):
            types[name] = dtype
    return types


def _type_of(words: str) -> DType | None:
    for pattern, kind in _TYPES.items():
        if found := re.search(rf"\b({pattern})\b", words):
            is_unsigned = re.search(r"\b(unsigned|size_t)\b", words) or found[0].startswith("u")
            return np.dtype(f"u{kind}" if is_unsigned and str(kind).startswith("int") else kind)
    return None


def lines_that_assume_32_lanes(own: Definition) -> list[str]:
    """Suspects, for a kernel that exchanges values between lanes and is wrong in a wave of 64."""
    codes = {file: without_comments(text) for file, text in own.source.read().code.files.items()}
    if not any(map(_WAVE_OPERATION.search, codes.values())):
        return []
    return [
        f"{file}:{number}: {line.strip()}"
        for file, code in codes.items()
        for number, line in enumerate(code.split("\n"), 1)
        if _THIRTY_TWO.search(line)
    ]
