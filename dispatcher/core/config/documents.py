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

# Closing quotes are optional so that a failed match is never tried again: the scan stays linear.
_TOKEN = re.compile(
    r'''(?P<text>"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?'''
    r"""|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|\#[^\n]*+)"""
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
    return parse_document(data, name)


def parse_document(data: bytes, name: str) -> dict[str, Any]:
    text = _tidy(_decode(data, name), name)
    is_json = text.lstrip().startswith("{") or name.lower().endswith(".json")
    if not text.strip():
        raise InputError(f"{name} is empty")
    try:
        document = json.loads(text, object_pairs_hook=_unique) if is_json else tomllib.loads(text)
    except ValueError as error:
        kind = "JSON" if is_json else "TOML"
        raise InputError(f"{name} is not valid {kind}: {error}{_culprit(text, str(error))}") from None
    if not isinstance(document, dict):
        raise InputError(f"{name} holds a {type(document).__name__}; expected an object of fields")
    return document


def _decode(data: bytes, name: str) -> str:
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, with or without a byte order mark.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8":
            raise InputError(
                f"{name} starts as {encoding.upper()} text, but is cut short or damaged"
            ) from None
        # Every field and choice is ASCII, so the code page can only show in comments and names.
        text = data.decode("cp1252", errors="replace")
    if re.search(r"[\x00-\x08\x0e-\x1f]", text):
        raise InputError(f"{name} is not a text file; expected TOML or JSON")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _tidy(text: str, name: str) -> str:
    """Measures the nesting before a parser recurses, and mends what can mean one thing only.

    That is `True`, pasted spaces, `//` comments and a last comma, outside strings.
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


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{key!r:.60} is given twice")
        table[key] = value
    return table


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
