"""Text that cannot steer a terminal."""

from __future__ import annotations


def printable(text: str, keep: str = "") -> str:
    """`text` with its control characters, but for those in `keep`, written as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)
