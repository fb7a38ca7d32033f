"""Cuts a CUDA program down to one kernel and what it uses, so that a .cu file may keep its host code.

This reads no types and no statements. It splits a file at its outermost braces and semicolons, and looks at
the words of each piece. What it cannot split is left to the compiler. Every line keeps its number.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

_COMMENT_OR_STRING = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?\*/|\bR"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL
)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|.)*", re.MULTILINE)
_MACRO = re.compile(r"#\s*define\s+(\w+)((?:\\\n|.)*)")
_WORD = re.compile(r"[A-Za-z_]\w*")
_SCOPE = re.compile(r"\s*((inline\s+)?namespace\b[\w\s:]*|extern\s*)")
_FUNCTION_HEAD = re.compile(r"\)\s*(const\s*|noexcept\s*|try\s*)*(->[^;]*)?$")
_DECORATION = re.compile(
    r"\btemplate\s*<[^<>]*>|\b(__launch_bounds__|__attribute__|__align__|alignas|decltype)\s*\(\s*\)"
)
_NAME = re.compile(r"\b[A-Za-z_]\w*(?=\s*(?:[=\[({,;<]|:(?!:)|$))")
_KEYWORDS = {"struct", "class", "union", "enum", "typedef", "using", "namespace", "const", "constexpr"}
_DEVICE_WORDS = {"__global__", "__device__", "__shared__", "__constant__", "KD_DEVICE"}
_NAMESPACES = {"std", "kd", "cooperative_groups"}
# The compiler calls these where no word names them.
_IMPLICIT = {"operator", "begin", "end", "get", "static_assert"}


@dataclass(frozen=True)
class Piece:
    """A declaration outside any function or class."""

    file: str
    line: int
    start: int
    code: str
    """With no comments, strings or directives."""
    is_function: bool

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def is_closed(self) -> bool:
        return self.code.count("{") == self.code.count("}")

    @cached_property
    def outline(self) -> str:
        """With its parentheses and braces empty."""
        kept, depth = [], 0
        for part in re.split(r"([(){}])", self.code):
            depth -= part in (")", "}")
            kept += [] if depth else [part]
            depth += part in ("(", "{")
        return _DECORATION.sub(" ", "".join(kept))

    @property
    def names(self) -> set[str]:
        """What it may declare."""
        outline = self.outline
        if re.search(r"\benum\b", outline) and not self.is_function:
            return _words(self.code) - _KEYWORDS
        return (set(_NAME.findall(outline)) | (_words(outline) & {"operator"})) - _KEYWORDS


@dataclass(frozen=True)
class DeviceCode:
    files: Mapping[str, str]
    """By name, with all else blanked."""
    pieces: tuple[Piece, ...]
    kernels: tuple[str, ...]
    """The names of the `__global__` functions."""
    is_understood: bool
    """False where a macro or a brace without its fellow may hide a function."""


def device_code(files: Mapping[str, str], wanted: str) -> DeviceCode:
    """What `wanted` reaches. As in CUDA, a function or a variable with no qualifier is the host's."""
    codes = {name: without_comments(text) for name, text in files.items()}
    macros: dict[str, set[str]] = {}
    definitions = _MACRO.findall("\n".join(codes.values()))
    whole_macros = {name for name, body in definitions if body.rstrip().endswith(("}", ";"))}
    for name, body in definitions:
        macros.setdefault(name, set()).update(_words(body))

    def expanded(words: set[str]) -> set[str]:
        while more := {new for word in words & macros.keys() for new in macros[word]} - words:
            words = words | more
        return words

    codes = {name: _blanked(_DIRECTIVE, code) for name, code in codes.items()}
    pieces = [piece for name, code in codes.items() for piece in _split(name, code, whole_macros)]
    namespaces = _NAMESPACES | set(re.findall(r"\bnamespace\s+(\w+)[\w\s:]*[{=]", "\n".join(codes.values())))
    waiting, kept, kernels = {}, [], []
    for piece in pieces:
        words, names = expanded(_words(piece.outline)), piece.names
        if "__global__" in words:
            kernels += re.findall(r"(\w+)\s*\(", piece.outline)[-1:]
        if not piece.is_closed:  # A typing error, or a brace in each branch of an #if.
            kept.append(piece)
            continue
        if not words & (_DEVICE_WORDS | ({"constexpr"} if piece.is_function else _KEYWORDS | _IMPLICIT)):
            continue
        if opened := re.match(r"using\s+namespace\s+(?:::)?(std\s*::|\w+)", piece.code):
            kept += [piece] if opened[1] in namespaces else []
        elif expanded(names) & _DEVICE_WORDS:
            kept.append(piece)  # A macro may declare any name.
        else:
            waiting[piece] = expanded(names) | (_words(piece.code) if names & macros.keys() else set())
    is_understood = all(piece.is_closed and not expanded(piece.names) & _DEVICE_WORDS for piece in kept)
    reached, fresh = set(_IMPLICIT), _words(wanted).union(*(_words(piece.code) for piece in kept))
    while fresh:
        reached |= expanded(fresh)
        found = [piece for piece, names in waiting.items() if names & reached]
        waiting = {piece: names for piece, names in waiting.items() if not names & reached}
        kept += found
        fresh = {word for piece in found for word in _words(piece.code)}
    cut = dict(files)
    for piece in set(pieces) - set(kept):
        cut[piece.file] = _without(piece, cut[piece.file])
    in_order = tuple(piece for piece in pieces if piece in kept)
    return DeviceCode(cut, in_order, tuple(dict.fromkeys(kernels)), is_understood)


def without_comments(text: str) -> str:
    """And without strings. Every character keeps its place."""
    return _blanked(_COMMENT_OR_STRING, text)


def _split(file: str, code: str, whole_macros: Collection[str]) -> Iterator[Piece]:
    """A use of one of `whole_macros` needs no semicolon."""
    start = depth = 0
    is_function = False
    for mark in re.finditer(r"[;{}]|\)(?!\s*;)|\Z", code):
        sign, head = mark[0], "" if depth else code[start : mark.start()]
        if not depth and (sign == "}" or (sign == "{" and _SCOPE.fullmatch(head))):
            start = mark.end()
            continue
        if sign == "{" and not depth:
            is_function = bool(_FUNCTION_HEAD.search(head))
        depth += (sign == "{") - (sign == "}")
        if sign == ")":
            ends = head.partition("(")[0].strip() in whole_macros and head.count("(") == head.count(")") + 1
        else:
            ends = not sign or (not depth and (sign == ";" or is_function))
        if ends and (whole := code[start : mark.end()].lstrip()):
            start = mark.end() - len(whole)
            yield Piece(file, code.count("\n", 0, start) + 1, start, whole, is_function)
            start, is_function = mark.end(), False


def _without(piece: Piece, text: str) -> str:
    """Its directives stay, but for the pragmas of its loops."""
    end = piece.start + len(piece.code)
    inside = _COMMENT_OR_STRING.sub(
        lambda found: found[0] if found[0][0] in "'\"" else _spaces(found[0]), text[piece.start : end]
    )
    rest = re.sub(
        r"(^[ \t]*#(?!\s*pragma)(?:\\\n|.)*)|.+",
        lambda line: line[1] or _spaces(line[0]),
        inside,
        flags=re.MULTILINE,
    )
    return text[: piece.start] + rest + text[end:]


def _words(code: str) -> set[str]:
    return set(_WORD.findall(code))


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda found: _spaces(found[0]), text)


def _spaces(text: str) -> str:
    return "\n".join(" " * len(line) for line in text.split("\n"))
