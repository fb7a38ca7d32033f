"""Names as people type them, and help for a misspelt one."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

SYNONYMS = (
    {"fp8", "float8e4m3fn", "e4m3"},
    {"fp16", "float16", "f16", "half"},
    {"bf16", "bfloat16"},
    {"fp32", "float32", "f32", "single"},
    {"int8", "i8"},
    {"uint8", "u8"},
    {"r", "row", "rowmajor"},
    {"c", "col", "column", "colmajor", "columnmajor"},
    {"no", "none", "nomask", "off", "false"},
)

# Folded names of things that exist. None is a slip for its neighbour, which would misread the data.
_REAL_NAMES = {
    "an architecture": (
        r"sm([1-7]\d|88|10[17]|110)[af]?|gfx([678]\d\d|90[0-9c]|94[01]|10[13]\d|11[57]\d|125\d)"
    ),
    "a weight format": r"[it]?q[1-8]([01k]|x{0,2}s|m|nl)|(mx|nv)fp[468]|nf4|awq|gptq",
    "a GGUF file's mix of weight formats": r"q[2-8]k(s|m|l|xl)",
    "a data type": (
        r"(f|fp|float|u?int|[iu])(4|8|16|32|64)|(f|fp|float)?[468]?e\dm\d[a-z]*|fp8(bf16|fp16|fp32)|fp6|bf8|bf16|bfloat16"
        r"|tf32|double|complex(32|64|128)"
    ),
    "a layout": r"[bhs]{3}d|thd",
}


def fold(name: object) -> str:
    """What is left of a name without its letter case, spaces, hyphens and underscores."""
    return _fold(str(name))


@lru_cache(maxsize=1024)  # A sweep asks for the same few names in every case.
def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name)).casefold()


def match(name: object, choices: Iterable[str]) -> str | None:
    """The one choice that `name` spells, if there is just one."""
    known = list(choices)
    if isinstance(name, str) and name in known:
        return name
    folded = fold(name)
    found = [choice for choice in known if fold(choice) == folded]
    if not found:
        group = next((group for group in SYNONYMS if folded in group), set())
        found = [choice for choice in known if fold(choice) in group]
    return found[0] if len(found) == 1 else None


def nearest(name: object, choices: Iterable[str]) -> str:
    """The end of an error message: the closest of `choices`, if one is close, and then all of them."""
    known = list(choices)
    if lack := _lack(name, known):
        return f", {lack}"
    meant = match(name, known)
    close = [meant] if meant else difflib.get_close_matches(str(name).lower(), known, n=1)
    # A shipped config's name ends in its format, and gemv_q5_k is no slip for gemv_q4_k.
    if close and _lack(str(name).partition("_")[2], [close[0].partition("_")[2]]):
        close = []
    hint = f"; did you mean {close[0]!r}?" if close else ";"
    return f"{hint} expected one of: {', '.join(known)}"


def lacking(name: object, choices: Iterable[str]) -> str | None:
    """A whole error message, if `name` is no misspelling but a real thing that is none of `choices`."""
    lack = _lack(name, list(choices))
    return lack and f"{name!r} is {lack}"


def _lack(name: object, choices: list[str]) -> str | None:
    for kind, pattern in _REAL_NAMES.items():
        if re.fullmatch(pattern, fold(name)) and match(name, choices) is None:
            return f"{kind} that is not supported here; expected one of: {', '.join(choices)}"
    return None
