"""Turns the forms of an ALU instruction into steps of the definitions in arithmetic.txt."""

from __future__ import annotations

import re
from dataclasses import replace

from dispatcher.plugin import Architecture
from dispatcher_isa import operands
from dispatcher_isa.abi import INDEXED, Flag, Kind, Queue, Step, step
from dispatcher_isa.exchanges import apply_dpp, apply_swizzle
from dispatcher_isa.instruction_set import Definition, Slot, bits_of, definitions
from dispatcher_isa.syntax import Statement, Term, UnknownError

# SDWA's selections, as a first bit and a width.
_SELECTIONS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16)} | {
    f"BYTE_{index}": (8 * index, 8) for index in range(4)
}
_REGISTERS = ("scc", "vcc", "exec", "m0", "index_mode")
_FLOATS = ("f16", "f32")


def alu_steps(statement: Statement, arch: Architecture) -> list[Step]:
    name = statement.name
    flags = Flag(0)
    if "fp8" in name and arch.name == "gfx942":
        raise UnknownError(f"{name} on gfx942, whose fp8 is not OCP's")
    if name == "v_dual_cndmask_b32":
        statement.operands.append("vcc_lo")
    elif name == "v_writelane_b32":
        flags = Flag.ALL_LANES
    elif name.startswith("v_cmpx_") and arch.family == "rdna":
        statement.operands.insert(0, "exec_lo")
    elif name.startswith("v_cmpx_"):
        flags = Flag.SETS_EXEC
    elif name.startswith(("s_", "v_s_")):
        flags = Flag.UNIFORM

    is_packed = name.startswith("v_pk_")
    definition = _definition(statement, re.sub(r"^v_(pk|dual)_", "v_", name).replace("v_cmpx_", "v_cmp_"))
    if definition.results[0].format in _FLOATS and statement.flag("clamp"):
        flags |= Flag.CLAMP
    results, sources = _terms(statement, definition)
    if is_packed:
        steps = _packed(statement, definition, results[0], sources, arch)
    elif name.startswith("v_fma_mix"):
        steps = [_mixed(statement, definition, results[0], sources, arch)]
    else:
        steps = [_single(statement, definition, results, sources, arch)]
    for part in steps:
        part.function = definition.function
        part.flags |= flags
    if "_movrel" in name:
        steps[0].numbers[0] = INDEXED["SRC0" if "movrels" in name else "DST"]
    if name.startswith("ds_"):
        steps[0].queues = Queue.LDS
    (apply_swizzle if name == "ds_swizzle_b32" else apply_dpp)(statement, steps[0])
    return steps


def _definition(statement: Statement, name: str) -> Definition:
    if scalar := re.fullmatch(r"s_cmp(k?)_(\w+)", name):
        vector = _definition(statement, f"v_cmp_{scalar[2]}")
        first, second = vector.sources
        second = Slot(f"{second.format[0]}16", "") if scalar[1] else second
        return Definition(vector.function, (Slot("u32", "scc"),), (first, second))
    if f"{name}/clamp" in definitions() and statement.flag("clamp"):
        name += "/clamp"
    if name not in definitions():
        raise UnknownError(f"the instruction {statement.name}")
    definition = definitions()[name]
    if statement.name == "v_pk_mov_b32":  # Each half has a source of its own.
        return replace(definition, sources=definition.sources * 2)
    return definition


def _terms(statement: Statement, definition: Definition) -> tuple[list[Term], list[Term]]:
    slots, written = (*definition.results, *definition.sources), statement.operands
    if len(written) != sum(not slot.place for slot in slots):
        raise UnknownError(f"this form of {statement.name}")
    places = dict(zip(("d", "second"), written, strict=False)) | {name: name for name in _REGISTERS}
    rest = iter(written)
    terms = [
        Term.parse(places.get(slot.place) or str(statement.number(slot.place)) if slot.place else next(rest))
        for slot in slots
    ]
    return terms[: len(definition.results)], terms[len(definition.results) :]


def _single(
    statement: Statement, definition: Definition, results: list[Term], sources: list[Term], arch: Architecture
) -> Step:
    """16 bits are chosen by `.h`, `op_sel` or SDWA. The last bit of `op_sel` is the result's."""
    slots = (*definition.results, *definition.sources)
    op_sel = statement.numbers("op_sel") if any(bits_of(slot.format) == 16 for slot in slots) else []
    count = sum(not slot.place for slot in definition.sources)
    result_half = op_sel[-1] if len(op_sel) > count else 0

    read = []
    for index, (slot, term) in enumerate(zip(definition.sources, sources, strict=True)):
        chosen = result_half if slot.place == "d" else op_sel[index] if index < min(count, len(op_sel)) else 0
        half = chosen if term.half is None else term.half
        shift, width = _SELECTIONS[statement.modifiers.pop(f"src{index}_sel", "DWORD")]
        read.append(operands.source(term, slot.format, arch.wave_size, shift + 16 * half, width))

    written = []
    for slot, term in zip(definition.results, results, strict=True):
        shift, width, keeps_rest = 0, 32, False
        if "dst_sel" in statement.modifiers:
            shift, width = _SELECTIONS[statement.modifiers.pop("dst_sel")]
            if statement.modifiers["dst_unused"] != "UNUSED_SEXT":
                keeps_rest = statement.modifiers.pop("dst_unused") == "UNUSED_PRESERVE"
        elif bits_of(slot.format) == 16 and _keeps_other_half(statement.name, count, arch):
            shift, width, keeps_rest = 16 * (result_half if term.half is None else term.half), 16, True
        written.append(operands.result(term, slot.format, arch.wave_size, shift, width, keeps_rest))
    return step(Kind.ALU, written, read)


def _keeps_other_half(name: str, source_count: int, arch: Architecture) -> bool:
    """On CDNA, only the instructions that have `op_sel` do. The older ones clear the upper half."""
    if name.startswith(("s_", "v_s_")):
        return False
    has_op_sel = (source_count == 3 and "legacy" not in name) or name in ("v_add_i16", "v_sub_i16")
    return arch.family == "rdna" or has_op_sel


def _packed(
    statement: Statement, definition: Definition, result: Term, sources: list[Term], arch: Architecture
) -> list[Step]:
    format = definition.results[0].format
    width = bits_of(format)
    steps = []
    for half, (selects, negates) in enumerate((("op_sel", "neg_lo"), ("op_sel_hi", "neg_hi"))):
        selected = statement.number(selects, 7 * half) | 4 * half * (definition.sources[-1].place == "d")
        negated = statement.number(negates)
        read = [
            operands.source(
                term,
                slot.format,
                arch.wave_size,
                width * (selected >> index & 1),
                width,
                bool(negated >> index & 1),
            )
            for index, (slot, term) in enumerate(zip(definition.sources, sources, strict=True))
        ]
        written = operands.result(result, format, arch.wave_size, width * half, width, keeps_rest=True)
        steps.append(step(Kind.ALU, [written], read, flags=0 if half else Flag.PAIRED))
    if statement.name == "v_pk_mov_b32":
        steps[1].sources[0] = steps[0].sources[1]
        for part in steps:
            part.sources[1] = operands.whole("null")
    return steps


def _mixed(
    statement: Statement, definition: Definition, result: Term, sources: list[Term], arch: Architecture
) -> Step:
    """`op_sel_hi` makes a source float16, and `op_sel` then takes its upper half."""
    narrow, upper = statement.number("op_sel_hi"), statement.number("op_sel")
    read = [
        operands.source(term, "f16", arch.wave_size, 16 * (upper >> index & 1))
        if narrow >> index & 1
        else operands.source(term, "f32", arch.wave_size)
        for index, term in enumerate(sources)
    ]
    format, shift = definition.results[0].format, 16 * ("mixhi" in statement.name)
    written = operands.result(result, format, arch.wave_size, shift, bits_of(format), keeps_rest=True)
    return step(Kind.ALU, [written], read)
