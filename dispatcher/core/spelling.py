"""Names as people type them, and help for a misspelt one."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

SYNONYMS = (
    {"fp16", "float16", "f16", "half"},
    {"bf16", "bfloat16"},
    {"fp32", "float32", "f32", "single"},
    {"int8", "i8"},
    {"uint8", "u8"},
    {"r", "row", "rowmajor"},
    {"c", "col", "column", "colmajor", "columnmajor"},
    {"no", "none", "nomask", "off", "false"},
)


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
    close = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f"; did you mean {close[0]!r}?" if close else ";"
    return f"{hint} expected one of: {', '.join(known)}"
