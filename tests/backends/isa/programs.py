"""Small C++ programs: those of programs.toml, and random ones."""

import random
import tomllib
from pathlib import Path

_LISTED = tomllib.loads(Path(__file__).with_name("programs.toml").read_text())
FAMILIES = {
    name: [expression.strip() for line in text.splitlines() for expression in line.split(";")]
    for name, text in _LISTED["families"].items()
}
_TYPES = ("u8", "i8", "u16", "i16", "u16", "i16", "u32", "i32", "u64", "i64")
_FORMS = (
    *(f"u64({{0}}) {operator} u64({{1}})" for operator in "+-*&|^"),
    "lesser<{T}>({0}, {1})",
    "greater<{T}>({0}, {1})",
    "{T}({0}) >> ({1} & 7)",
    "u64({0}) << ({1} & 15)",
    "{T}({0}) < {T}({1}) ? {2} : 77",
    "u64({0}) * u64({1}) + u64({2})",
    "u16({0}) | u32({1}) << 16",
)


def random_expressions(seed, count):
    """Integers of mixed widths, for which compilers choose SDWA, halves of registers and fused forms."""
    rng = random.Random(seed)

    def expression(depth):
        kind = rng.choice(_TYPES)
        if depth:
            parts = [expression(rng.randrange(depth)) for _ in range(3)]
            return f"{kind}({rng.choice(_FORMS).format(*parts, T=kind)})"
        leaves = [f"{name} >> {shift}" for name in "abcA" for shift in (0, 8, 16, 24)]
        return f"{kind}({rng.choice([*leaves, rng.randint(-16, 64), rng.getrandbits(32)])})"

    return [expression(4) for _ in range(count)]


def builtins(arch):
    """The expressions for the GPU, and those for the host."""
    rows = [
        line.replace("@", "__builtin_amdgcn_").split(" : ", 2) for line in _LISTED["builtins"].splitlines()
    ]
    return zip(*(row[1:] for row in rows if arch.startswith(tuple(row[0].split()))), strict=True)
