"""Turns a line of assembly into steps for the executor, and says which class of instruction it is."""

from __future__ import annotations

import re
from functools import lru_cache

from dispatcher.plugin import Architecture
from dispatcher_isa import operands
from dispatcher_isa.abi import CONSTANT, Flag, Kind, Operand, Step, step
from dispatcher_isa.alu import alu_steps
from dispatcher_isa.memory import memory_step
from dispatcher_isa.syntax import Statement, UnknownError

# Hints, cache control, and waits for what takes no time here: stores, and the results of the ALU.
_IDLE = re.compile(
    r"[sv]_nop|s_(delay_alu|clause|sleep|setprio|set_inst_prefetch_distance|inst_prefetch|[id]cache_inv)\b"
    r"|s_waitcnt_(depctr|vscnt null|expcnt null)|s_wait_(alu|storecnt|expcnt|samplecnt|bvhcnt)\b"
    r"|s_sendmsg sendmsg\(MSG_DEALLOC_VGPRS\)"
    r"|(buffer|global)_(gl[01]_inv|inv|invl2|wb|wbl2|wbinvl1|wbinvl1_vol)\b"
)
# On RDNA3 the compiler follows `s_trap` with code that stops the queue itself.
_AFTER_TRAP = re.compile(r"s_sethalt|s_sendmsg\w* .*MSG_(RTN_GET_DOORBELL|INTERRUPT)")
_MATRIX = re.compile(r"v_(?:mfma|wmma)_[fi]32_(32x32x(?:4|8|16)|16x16x(?:8|16|32))_?(f16|bf16|iu?8)(_1k)?")
_BRANCH = re.compile(r"s_cbranch_(scc|vcc|exec)(0|1|z|nz)")
_BARRIERS = {
    "s_barrier": Flag.SIGNAL | Flag.AWAIT,
    "s_barrier_signal -1": Flag.SIGNAL,
    "s_barrier_wait 0xffff": Flag.AWAIT,
}
# The first pattern that matches.
_CLASSES = {
    "matrix": r"v_(mfma|wmma)",
    "wait": r"s_wait|s_delay_alu|[sv]_nop",
    "barrier": r"s_barrier",
    "branch": r"s_c?branch|s_(set|swap)pc|s_endpgm",
    "scalar_memory": r"s_load",
    "scalar": r"s_",
    "vector": r"v_",
    "lds": r"ds_",
    "vector_memory": r"",
}


def instruction_class(text: str) -> str:
    return next(name for name, pattern in _CLASSES.items() if re.match(pattern, text))


@lru_cache(maxsize=2**15)
def decode(text: str, arch: Architecture) -> tuple[Step, ...]:
    """One step, or two that read before either writes. `UnknownError` for what has no meaning here."""
    if _IDLE.match(text):
        return (step(Kind.NOTHING),)
    if _AFTER_TRAP.match(text):
        return (step(Kind.TRAP),)
    if text in _BARRIERS:
        return (step(Kind.BARRIER, flags=_BARRIERS[text]),)
    if text.startswith("s_wait"):
        return (_wait(text),)
    steps = []
    for part in text.split(" :: "):
        statement = Statement.parse(part)
        steps += _steps(statement, arch)
        for name, value in statement.modifiers.items():
            raise UnknownError(f"the modifier {name}:{value}".rstrip(":"))
    if len(steps) == 2:
        steps[0].flags |= Flag.PAIRED
    return tuple(steps)


def _steps(statement: Statement, arch: Architecture) -> list[Step]:
    name, texts = statement.name, statement.operands
    if name in ("s_endpgm", "s_trap", "s_code_end"):
        return [step(Kind.END if name == "s_endpgm" else Kind.TRAP)]
    if name == "s_branch" or _BRANCH.fullmatch(name):
        return [_branch(name, int(texts[0]), arch)]
    if name in ("s_getpc_b64", "s_setpc_b64", "s_swappc_b64"):
        pairs = [operands.whole(text) for text in texts]
        return [step(Kind.CALL, pairs[: name != "s_setpc_b64"], pairs[name != "s_setpc_b64" :])]
    if matrix := _MATRIX.fullmatch(name):
        result, *sources = map(operands.whole, texts)
        size, _, depth = map(int, matrix[1].split("x"))
        if matrix[2] == "iu8" and statement.numbers("neg_lo") != [1, 1, 0]:
            raise UnknownError("a product of unsigned bytes")
        if matrix[2].endswith("8") and size != 16:
            raise UnknownError("a product of bytes of that size")
        flags = {"f16": 0, "bf16": Flag.BFLOAT}.get(matrix[2], Flag.SIGNED)
        return [step(Kind.MATRIX, [result], sources, numbers=(size, depth), flags=flags)]
    if re.match(r"s_load|(global|flat|scratch|buffer)_|ds_(?!b?permute|swizzle)", name):
        return [memory_step(statement, arch)]
    return alu_steps(statement, arch)


def _branch(name: str, distance: int, arch: Architecture) -> Step:
    tested, flags = Operand(1, index=CONSTANT), 0
    if condition := _BRANCH.fullmatch(name):
        tested, flags = operands.whole(condition[1]), Flag.IF_ZERO * (condition[2] in ("0", "z"))
        tested.words = min(tested.words, arch.wave_size // 32)
    return step(Kind.BRANCH, [], [tested], numbers=((distance + 2**15) % 2**16 - 2**15,), flags=flags)


def _wait(text: str) -> Step:
    """How many vector loads, LDS accesses and scalar loads may stay in flight; -1 for any number."""
    name, _, rest = text.partition(" ")
    if name == "s_waitcnt" and "(" in rest:
        counts = {counter: int(count) for counter, count in re.findall(r"(\w+)cnt\((\d+)\)", rest)}
    elif name in ("s_wait_loadcnt_dscnt", "s_wait_storecnt_dscnt"):
        counts = {name.split("_")[2].removesuffix("cnt"): int(rest, 0) >> 8 & 63, "ds": int(rest, 0) & 63}
    elif single := re.fullmatch(r"s_wait(?:cnt)?_(load|ds|km|vm|lgkm)cnt (?:null, )?(\w+)", text):
        counts = {single[1]: int(single[2], 0)}
    else:
        raise UnknownError(f"the instruction {name}")
    counters = (("vm", "load"), ("lgkm", "ds"), ("lgkm", "km"))
    return step(
        Kind.WAIT, numbers=tuple(counts.get(older, counts.get(newer, -1)) for older, newer in counters)
    )
