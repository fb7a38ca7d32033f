"""Which lane each lane reads, under a DPP modifier or the pattern of a swizzle."""

from __future__ import annotations

from collections.abc import Callable

from dispatcher_isa.abi import Flag, Step
from dispatcher_isa.syntax import Statement, UnknownError

_NO_LANE = 255


def _within(size: int, lane: int, position: int) -> int | None:
    return lane - lane % size + position if 0 <= position < size else None


def _broadcast(lane: int, last: int) -> int | None:
    """Lane 15 of each row goes to the next row, or lane 31 to rows 2 and 3."""
    return lane - lane % (last + 1) - 1 if lane > last else None


# From a lane and the modifier's numbers. A row has 16 lanes.
_DPP: dict[str, Callable[..., int | None]] = {
    "quad_perm": lambda lane, *order: _within(4, lane, order[lane % 4]),
    "dpp8": lambda lane, *order: _within(8, lane, order[lane % 8]),
    "row_shl": lambda lane, n: _within(16, lane, lane % 16 + n),
    "row_shr": lambda lane, n: _within(16, lane, lane % 16 - n),
    "row_ror": lambda lane, n: _within(16, lane, (lane - n) % 16),
    "row_mirror": lambda lane: lane ^ 15,
    "row_half_mirror": lambda lane: lane ^ 7,
    "row_xmask": lambda lane, n: lane ^ n,
    "row_share": lambda lane, n: _within(16, lane, n),
    "row_newbcast": lambda lane, n: _within(16, lane, n),
    "row_bcast": _broadcast,
    "wave_shl": lambda lane, n: _within(64, lane, lane + n),
    "wave_shr": lambda lane, n: _within(64, lane, lane - n),
    "wave_rol": lambda lane, n: (lane + n) % 64,
    "wave_ror": lambda lane, n: (lane - n) % 64,
}


def apply_dpp(statement: Statement, step: Step) -> None:
    """A lane with no source is not written, or with `bound_ctrl` reads zero."""
    for name in _DPP.keys() & statement.modifiers.keys():
        numbers, reads_zero = statement.numbers(name), statement.number("bound_ctrl")
        rows, banks = statement.number("row_mask", 15), statement.number("bank_mask", 15)
        step.flags |= Flag.PERMUTED
        for lane in range(64):
            other = _DPP[name](lane, *numbers)
            step.from_lanes[lane] = _NO_LANE if other is None else other
            if not rows >> lane // 16 & banks >> lane // 4 % 4 & 1 or (other is None and not reads_zero):
                step.disabled |= 1 << lane


def apply_swizzle(statement: Statement, step: Step) -> None:
    pattern = statement.modifiers.pop("offset", "swizzle(BROADCAST,32,0)")
    mode, *words = pattern.removeprefix("swizzle(").removesuffix(")").split(",")
    step.flags |= Flag.PERMUTED
    for lane in range(64):
        if mode == "BITMASK_PERM":  # For each of five bits: set it to 0 or 1, preserve it, or invert it.
            bits = zip(words[0].strip('"'), f"{lane % 32:05b}", strict=True)
            choices = ({"p": bit, "i": "10"[int(bit)]}.get(rule, rule) for rule, bit in bits)
            other = lane & 32 | int("".join(choices), 2)
        elif mode == "QUAD_PERM":
            other = lane & ~3 | int(words[lane % 4])
        elif mode == "BROADCAST":
            other = lane - lane % int(words[0]) + int(words[1])
        elif mode in ("SWAP", "REVERSE"):
            other = lane ^ int(words[0]) - (mode == "REVERSE")
        else:
            raise UnknownError(f"the pattern {pattern}")
        step.from_lanes[lane] = other
