"""Parses LLVM's assembly: instructions into operands and modifiers, operands into registers and values."""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass

from dispatcher_isa.abi import (
    ACCUMULATION,
    CONSTANT,
    EXEC,
    INDEX_MODE,
    INDEXED,
    LDS_APERTURE,
    M0,
    SCC,
    SCRATCH_APERTURE,
    TTMP,
    VCC,
    VECTOR,
)

_WORD = re.compile(r"((?:[^\s,\[(]|\[[^]]*\]|\([^)]*\))+)(,?)")
_REGISTER = re.compile(r"(s|v|a|ttmp)(?:(\d+)|\[(\d+):(\d+)\])")
_FILES = {"s": 0, "ttmp": TTMP, "v": VECTOR, "a": ACCUMULATION}
_PAIRS = {"vcc": VCC, "exec": EXEC, "flat_scratch": 102}
_NAMED = (
    {name: (index, 2) for name, index in _PAIRS.items()}
    | {
        f"{name}_{half}": (index + (half == "hi"), 1)
        for name, index in _PAIRS.items()
        for half in ("lo", "hi")
    }
    | {"m0": (M0, 1), "scc": (SCC, 1), "src_scc": (SCC, 1), "index_mode": (INDEX_MODE, 1)}
)
_VALUES = {"null": 0, "off": 0, "src_shared_base": LDS_APERTURE, "src_private_base": SCRATCH_APERTURE}


class UnknownError(Exception):
    """Says which part of an instruction the executor does not know."""


@dataclass
class Statement:
    """Whoever gives a modifier its meaning takes it out, so that none is left unnoticed."""

    name: str
    operands: list[str]
    modifiers: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> Statement:
        (name, _), *words = _WORD.findall(text)
        count = min(sum(bool(comma) for _, comma in words) + 1, len(words))
        modifiers = dict(word.partition(":")[::2] for word, _ in words[count:])
        return cls(
            re.sub(r"(_e32|_e64|_sdwa|_dpp)+$", "", name), [word for word, _ in words[:count]], modifiers
        )

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def number(self, name: str, default: int = 0) -> int:
        """A list of bits, such as `op_sel:[0,1]`, starts with the lowest."""
        if self.modifiers.get(name, "").startswith("["):
            return sum(bit << index for index, bit in enumerate(self.numbers(name)))
        return int(self.modifiers.pop(name, str(default)), 0)

    def numbers(self, name: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", self.modifiers.pop(name, ""))]


@dataclass(frozen=True)
class Term:
    """An operand as it is written."""

    index: int
    words: int
    text: str
    negated: bool
    absolute: bool
    extends_sign: bool
    half: int | None
    """Of `v1.l` and `v1.h`."""

    @classmethod
    def parse(cls, text: str) -> Term:
        negated = bool(re.match(r"-[^\d]|neg\(", text))
        bare = re.sub(r"^-(?!\d)|(neg|sext|lit)\(|[|)]|\.[lh]\b", "", text)
        if register := _REGISTER.fullmatch(bare):
            first = int(register[2] or register[3])
            index, words = _FILES[register[1]] + first, int(register[4] or first) - first + 1
        else:
            index, words = _NAMED.get(bare, (CONSTANT, 1))
        half = 1 if ".h" in text else 0 if ".l" in text else None
        return cls(index, words, bare, negated, "|" in text, "sext(" in text, half)

    def constant(self, format: str) -> int:
        """Its bits as an operand of that format."""
        text = self.text
        if text in _VALUES:
            return _VALUES[text]
        if text.startswith("gpr_idx("):
            return sum(bit for name, bit in INDEXED.items() if name in text)
        if re.fullmatch(r"-?\d+|-0x[0-9a-f]+", text):
            return int(text, 0) % 2**64
        if re.fullmatch(r"0x[0-9a-f]+", text):  # A literal has 32 bits.
            value = int(text, 16)
            if value < 2**32 and format == "f64":
                return value << 32
            return value | -(2**32) % 2**64 if format == "i64" and value >> 31 == 1 else value
        if re.fullmatch(r"-?\d\.\d+", text):
            code = "<d" if format.endswith("64") else "<e" if format[:3] in ("f16", "h16") else "<f"
            number = 1 / math.tau if text.startswith("0.159") else float(text)
            return int.from_bytes(struct.pack(code, number), "little")
        raise UnknownError(f"the operand {text}")


def register_name(index: int) -> str:
    named = {first: name for name, (first, words) in _NAMED.items() if words == 1}
    file = max((name for name in _FILES if _FILES[name] <= index), key=_FILES.__getitem__)
    return named.get(index, f"{file}{index - _FILES[file]}")
