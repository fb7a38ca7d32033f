"""Reads a TOML or JSON file as editors save it, within limits."""

from __future__ import annotations

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from dispatcher.errors import InputError

MAX_FILE_BYTES = 2**20
MAX_NESTING = 32
_MAX_DIGITS = 1000

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "cp1252"),
    *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")),
)

# Closing quotes are optional so that a failed match is never tried again: the scan stays linear.
_TOKEN = re.compile(
    r'''(?P<text>"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?'''
    r"""|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|\#[^\n]*+|/\*.*?(?:\*/|\Z))"""
    r"|(?P<space>[^\S \t\n]|[\u200b\ufeff]|//[^\n]*+|,(?=\s*+[]}]))"
    r"|(?P<word>\w++)|(?P<mark>[][{}.,=\n])",
    re.DOTALL,
)
_POSITION = re.compile(r"line (\d+)")


def read_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's top-level table. Any fault is an `InputError` that names the file."""
    name = os.fspath(path)
    try:
        with Path(name).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(
            f"{name} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB for a config or suite"
        )
    import chardet  # Late, like json5: most programs give their configs as models.

    encoding = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=MAX_FILE_BYTES)["encoding"]
    if encoding is None or "\0" in (text := data.decode(encoding, errors="replace")):
        raise InputError(f"{name} is not a text file; expected TOML or JSON, best in UTF-8")
    return parse_document(text, name)


def parse_document(text: str, name: str) -> dict[str, Any]:
    text = _tidy(re.sub(r"\r\n?", "\n", text), name)
    is_json = text.lstrip().startswith(("{", "/*")) or name.lower().endswith(".json")
    if not text.strip():
        raise InputError(f"{name} is empty")
    try:
        document = _parse_json(text) if is_json else tomllib.loads(text)
    except ValueError as error:
        kind, cause = "JSON" if is_json else "TOML", str(error).replace("<string>:", "line ")
        raise InputError(f"{name} is not valid {kind}: {cause}{_culprit(text, cause)}") from None
    if not isinstance(document, dict):
        raise InputError(f"{name} holds a {type(document).__name__}; expected an object of fields")
    return document


def _parse_json(text: str) -> Any:
    import json5

    # The round trip joins the two escapes of a character such as an emoji, which json5 leaves apart.
    return json.loads(json.dumps(json5.loads(text, allow_duplicate_keys=False)))


def _tidy(text: str, name: str) -> str:
    """Measures the nesting before a parser recurses, and mends what can mean one thing only.

    That is `True` and pasted spaces, outside strings. It also lets TOML have `//` comments and a last comma.
    """
    depth = dots = 0

    def visit(token: re.Match[str]) -> str:
        nonlocal depth, dots
        found = token[0]
        if token.lastgroup == "space":
            return " "
        if token.lastgroup == "word" and found.lower() in ("true", "false", "null"):
            return found.lower()
        # Python limits the digits of a decimal number as it reads, and of others only as it prints.
        if token.lastgroup == "word" and found[:2] in ("0x", "0o", "0b") and len(found) > _MAX_DIGITS:
            raise InputError(f"{name} has a number of more than {_MAX_DIGITS} digits")
        if token.lastgroup == "mark":
            dots = dots + 1 if found == "." else 0
            depth = max(depth + (found in "[{") - (found in "]}"), 0)
            if depth + dots > MAX_NESTING:
                raise InputError(f"{name} is nested deeper than the limit of {MAX_NESTING} levels")
        return found

    return _TOKEN.sub(visit, text)


def _culprit(text: str, message: str) -> str:
    """The line that the parser's message points at, and the likely fix."""
    position = _POSITION.search(message)
    lines = text.rstrip().split("\n")
    line = lines[min(int(position[1]), len(lines)) - 1 if position else -1].strip()[:120]
    if not position and "end of document" not in message:
        return ""
    hint = ""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        hint = '\nUse straight quotes: "'
    elif re.search(r"=\s*(?!true|false|inf|nan)[A-Za-z]", line):
        hint = '\nText needs quotes, as in data_type = "fp16"'
    return f"\n    {line}{hint}"
