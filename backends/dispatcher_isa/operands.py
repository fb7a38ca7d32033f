"""An operand's text, format and selected bits, as the shifts and masks that native/operands.h applies."""

from __future__ import annotations

from dispatcher_isa.abi import ABSENT, CONSTANT, Conversion, Operand
from dispatcher_isa.instruction_set import bits_of
from dispatcher_isa.syntax import Term

_ALL = 2**32 - 1


def whole(text: str) -> Operand:
    """As many registers as it names."""
    term = Term.parse(text)
    if term.index != CONSTANT:
        return Operand(index=term.index, words=term.words)
    return (
        ABSENT if text in ("off", "null") else Operand(term.constant("b32") & _ALL, index=CONSTANT, words=1)
    )


def source(
    term: Term, format: str, wave_size: int, shift: int = 0, width: int = 32, negate: bool = False
) -> Operand:
    """Takes `width` bits from bit `shift` on, and of those the format's."""
    constant = term.constant(format) if term.index == CONSTANT else 0
    if format == "lanes":
        return Operand(constant, index=term.index, words=wave_size // 32, conversion=Conversion.LANE_MASK)
    words, bits = max(bits_of(format) // 32, 1), min(bits_of(format), 32)
    if words == 1 and term.index != CONSTANT:  # Half of a packed pair of float32 is a register.
        index, shift = term.index + shift // 32, shift % 32
    elif words == 1:
        index, constant, shift = CONSTANT, constant >> shift // 32 * 32 & _ALL, shift % 32
    else:
        index = term.index
    taken = min(width, bits)
    if taken < bits and not term.extends_sign:
        mask = 2**taken - 1
    else:
        mask = _ALL if format[0] == "i" else 2**bits - 1
    sign = 1 << bits - 1
    mask &= ~(sign * term.absolute)
    flip = sign * (term.negated != negate)
    plain = (taken, shift, mask, flip) == (32, 0, _ALL, 0)
    conversion = Conversion.HALF if format == "f16" else Conversion.WHOLE if plain else Conversion.FIELD
    left = max(32 - shift - taken, 0)
    return Operand(constant, mask, flip, 0, index, words, conversion, left, left + shift)


def result(
    term: Term, format: str, wave_size: int, shift: int = 0, width: int = 32, keeps_rest: bool = False
) -> Operand:
    """Fills `width` bits from bit `shift` on. The rest is kept, or becomes zero."""
    if term.text == "null":
        return ABSENT
    if format == "lanes":
        return Operand(index=term.index, words=wave_size // 32, conversion=Conversion.LANE_MASK)
    words, taken = max(bits_of(format) // 32, 1), min(bits_of(format), width, 32)
    index, shift = term.index + shift // 32, shift % 32
    conversion = Conversion.HALF if format == "f16" else Conversion.FIELD if taken < 32 else Conversion.WHOLE
    keep = ~(2**width - 1 << shift) & _ALL if keeps_rest else 0
    return Operand(0, 2**taken - 1 << shift, 0, keep, index, words, conversion, shift)
