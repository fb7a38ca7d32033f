"""Turns loads, stores and atomics into steps. Their names say what they do, in CDNA's words or in RDNA's."""

from __future__ import annotations

import re

from dispatcher.plugin import Architecture
from dispatcher_isa import operands
from dispatcher_isa.abi import ABSENT, Flag, Kind, Operand, Queue, Space, Step, step
from dispatcher_isa.instruction_set import bits_of, definitions
from dispatcher_isa.syntax import Statement, Term, UnknownError

_SPACES = {
    "s": Space.SCALAR,
    "ds": Space.LDS,
    "global": Space.GLOBAL,
    "flat": Space.FLAT,
    "scratch": Space.SCRATCH,
    "buffer": Space.BUFFER,
}
_OLDER_FORMATS = {
    "byte": "b8",
    "ubyte": "u8",
    "sbyte": "i8",
    "short": "b16",
    "ushort": "u16",
    "sshort": "i16",
}
_OLDER_FORMATS |= {"dword": "b32"} | {f"dwordx{words}": f"b{32 * words}" for words in (2, 3, 4, 8, 16)}
_OLDER_ATOMICS = {"smin": "min_i", "umin": "min_u", "smax": "max_i", "umax": "max_u"}
_OLDER_ATOMICS |= {name: f"{name}_u" for name in ("add", "sub", "inc", "dec")}
_OLDER_ATOMICS |= {name: f"{name}_b" for name in ("and", "or", "xor", "swap", "cmpswap")}
_LDS_ATOMICS = {"wrxchg": "swap", "storexchg": "swap", "cmpst": "cmpswap", "cmpstore": "cmpswap"}
_TRANSFER = re.compile(r"(load|read|store|write)(2|_2addr)?(st64|_stride64)?_(\w+)")
# They steer caches, which are not modelled.
_CACHE_POLICIES = ("glc", "slc", "dlc", "scc", "sc0", "sc1", "nt", "th", "scope")


def memory_step(statement: Statement, arch: Architecture) -> Step:
    prefix, _, rest = statement.name.partition("_")
    space = _SPACES[prefix]
    transfer = _TRANSFER.fullmatch(rest)
    made = _transfer(statement, space, transfer, arch) if transfer else _atomic(statement, space, rest)
    made.space = space
    if space == Space.SCALAR:
        made.queues = Queue.SCALAR
    if space in (Space.LDS, Space.FLAT):
        made.queues = Queue.LDS
    # RDNA counts what returns no data apart, and no register waits for that.
    if space not in (Space.SCALAR, Space.LDS) and (arch.family == "cdna" or made.results[0].words):
        made.queues |= Queue.VECTOR
    for policy in _CACHE_POLICIES:
        statement.flag(policy)
    return made


def _transfer(statement: Statement, space: Space, name: re.Match[str], arch: Architecture) -> Step:
    verb, is_double, is_strided, rest = name.groups()
    if statement.name in ("global_load_lds_dword", "global_load_lds_dwordx4"):
        size, offset = 16 if rest.endswith("x4") else 4, statement.number("offset")
        return step(Kind.LOAD_TO_LDS, [], _addresses(statement, space, []), bytes=size, numbers=(offset,))
    transposes = rest == "b64_tr_b16"
    format = "b64" if transposes else re.sub(r"_?d16(_hi)?_?", "", rest)
    format = _OLDER_FORMATS.get(format, format)
    if not re.fullmatch(r"[bui]\d+", format):
        raise UnknownError(f"the instruction {statement.name}")
    size, shift, texts = bits_of(format) // 8, 16 * ("_hi" in rest), statement.operands
    if verb in ("load", "read"):
        target = texts.pop(0)
        is_half = "d16" in rest
        result = (
            operands.result(Term.parse(target), "b16", 0, shift, 16, True)
            if is_half
            else operands.whole(target)
        )
        made = step(Kind.LOAD, [result], _addresses(statement, space, []))
    else:
        stored = [texts.pop(0 if space == Space.BUFFER else 1) for _ in range(2 if is_double else 1)]
        data = [
            operands.source(Term.parse(text), "b16", 0, 16) if shift else operands.whole(text)
            for text in stored
        ]
        made = step(Kind.STORE, [], _addresses(statement, space, data))
    made.bytes, made.flags = size, Flag.SIGNED * (format[0] == "i") | Flag.TWO_PIECES * bool(is_double)
    made.flags |= Flag.PERMUTED * transposes
    if is_double:
        unit = size * (64 if is_strided else 1)
        made.numbers = (unit * statement.number("offset0"), unit * statement.number("offset1"))
    else:
        made.numbers[0] = statement.number("offset")
    return made


def _atomic(statement: Statement, space: Space, name: str) -> Step:
    operation, _, format = name.removeprefix("atomic_").replace("_rtn", "").partition("_")
    if format in ("", "x2") and operation in _OLDER_ATOMICS:
        key = f"atomic_{_OLDER_ATOMICS[operation]}{64 if format else 32}"
    else:
        key = f"atomic_{_LDS_ATOMICS.get(operation, operation)}_{format}"
    if key not in definitions() or space in (Space.SCALAR, Space.BUFFER):
        raise UnknownError(f"the instruction {statement.name}")
    definition, texts = definitions()[key], statement.operands
    size, compares = bits_of(definition.results[0].format) // 8, len(definition.sources) == 3
    returns = "_rtn" in name if space == Space.LDS else len(texts) == (3 if space == Space.FLAT else 4)
    results = [operands.whole(texts.pop(0))] if returns else []
    data = [operands.whole(texts.pop(1))]
    if compares and space == Space.LDS:  # CDNA names the value to compare with first.
        data.insert(0 if operation == "cmpst" else 1, operands.whole(texts.pop(1)))
    elif compares:
        data = [Operand(index=data[0].index + half * size // 4, words=size // 4) for half in range(2)]
    made = step(Kind.ATOMIC, results, _addresses(statement, space, data), function=definition.function)
    made.bytes, made.numbers[0] = size, statement.number("offset")
    return made


def _addresses(statement: Statement, space: Space, data: list[Operand]) -> list[Operand]:
    """The sources of native/memory.h, once the data is taken out of the statement's operands."""
    first, second, third = (*map(operands.whole, statement.operands), ABSENT, ABSENT)[:3]
    if space == Space.SCALAR and statement.operands[1].startswith("-"):
        second.constant = int(statement.operands[1], 0) % 2**64
    if space == Space.BUFFER:
        statement.flag("offen")
        return [first, second, *(data or [ABSENT]), third]
    return [first, second, *data]
