"""Rewrites each `__shared__` declaration as a reference into the block's shared memory, and each `__device__`
variable as a reference to itself.

No macro can: it sees no name. Nor would a plain variable do, since compilers leave out the sanitizer's hooks
where an access is sure to be inside one. Every line keeps its number.
"""

from __future__ import annotations

import re

_COMMENT_OR_STRING = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
_ALIGNMENT = r"(?:alignas|__align__)\s*\((?:[^()]|\([^()]*\))*\)"
_STORAGE = rf"\b(?:extern|static|__device__)\b|{_ALIGNMENT}"
_DECLARATION = re.compile(
    rf"(?:(?:\b(?:extern|static)(?:\s+\w+)*?\b|{_STORAGE}|\bvolatile\b)\s*)*\b__shared__\b"
    rf"[^;{{}}#]*(?:\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}[^;{{}}#]*)?;"
)
_DEVICE_VARIABLE = re.compile(
    r"(?:\btemplate\s*<[^;(){}]*>\s*)?(?:\b\w+[ \t]+)*\b__device__\b[^;(){}#=]*(?:=[^;#]*)?;"
)
_LEFT_ALONE = re.compile(r"\b(?:const|constexpr|extern|operator|template|__shared__|__constant__)\b")
_BRACKETS = re.compile(r"\[[^][]*\]|\([^()]*\)|\{[^{}]*\}")
_NAME = re.compile(r"\w+(?=\s*(?:__attribute__\s*)?[,;])")
_BRACE = re.compile(r"(\bnamespace\b[\w\s:]*|\bextern\s+)?\{|\}")


def rewrite(text: str) -> str:
    return _rewrite_shared(_rewrite_device(text))


def _rewrite_device(text: str) -> str:
    if "__device__" not in text:
        return text
    code = _blanked(_COMMENT_OR_STRING, text)
    for found in reversed(list(_DEVICE_VARIABLE.finditer(code))):
        before, declaration = code[: found.start()], text[found.start() : found.end()]
        if _LEFT_ALONE.search(found[0]) or not _is_outside_functions(before):
            continue
        for name in reversed(_names(found[0])):
            if re.search(rf"\b{name[0]}\b", found[0][name.end() :]):  # It is needed before its reference.
                continue
            declaration = f"{declaration[: name.start()]}kd_device_{declaration[name.start() :]}"
            declaration += f" auto [{name[0]}] = emu::Indirect{{kd_device_{name[0]}}};"
        text = text[: found.start()] + declaration + text[found.end() :]
    return text


def _rewrite_shared(text: str) -> str:
    if "__shared__" not in text:
        return text
    code = _blanked(_COMMENT_OR_STRING, text)
    for found in reversed(list(_DECLARATION.finditer(code))):
        before = code[: found.start()]
        if not re.search(r"#\s*(define|undef)\s+$", before):
            text = text[: found.start()] + _references(found[0], before) + text[found.end() :]
    return text


def _references(declaration: str, before: str) -> str:
    """The declaration becomes a typedef for each name, which spares us reading the type."""
    maker = "extern_shared" if re.search(r"\bextern\b", declaration) else "static_shared"
    typedef = _blanked(re.compile(_STORAGE), declaration).replace("__shared__", "typedef")
    has_macros, references = _is_outside_functions(before), ""
    for found in reversed(_names(typedef)):
        name, own_type = found[0], f"kd_shared_{len(before)}_{found[0]}"
        typedef = typedef[: found.start()] + own_type + typedef[found.end() :]
        place = f'emu::{maker}<{own_type}, {own_type}_key>("{name}")'
        references += f" struct {own_type}_key;"
        # Outside a function, a reference would be bound once, and not for each block.
        references += f"\n#define {name} {place}" if has_macros else f" auto& {name} = {place};"
    line = (before + declaration).count("\n") + 1
    return typedef + references + (f"\n#line {line}\n" if has_macros else "")


def _names(declaration: str) -> list[re.Match[str]]:
    flat = _flattened(_flattened(declaration, _BRACKETS), re.compile(r"<[^<>]*>"))
    return list(_NAME.finditer(_blanked(re.compile(r"=[^,;]*"), flat)))


def _is_outside_functions(before: str) -> bool:
    is_namespace: list[bool] = []
    for brace in _BRACE.finditer(before):
        is_namespace = is_namespace[:-1] if brace[0] == "}" else [*is_namespace, bool(brace[1])]
    is_in_macro = before.replace("\\\n", "").rpartition("\n")[2].lstrip().startswith("#")
    return all(is_namespace) and not is_in_macro


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)


def _flattened(text: str, brackets: re.Pattern[str]) -> str:
    while brackets.search(text):
        text = _blanked(brackets, text)
    return text
