"""Which lane holds which element of AMD's matrix instructions, as AMD's own tables have it."""

import hashlib
import json

import numpy as np

from dispatcher.hardware.lanes import instructions
from dispatcher.plugin import get_architecture

# Taken from the output of AMD's Matrix Instruction Calculator 1.3.2, and never from our code:
# the start of the SHA-256 of [A, B, D] as JSON, each as [lane][element][row, column].
# fp16 and bf16 have the same tables, as have CDNA2 and CDNA3, whose instructions gfx950 runs.
DIGESTS = {
    ("cdna", "16x16x16"): "627dfbedcbfcc627203783f354f8d73f",
    ("cdna", "32x32x8"): "b92e3891bc054e3218b92ae60516d043",
    ("rdna3", "16x16x16"): "7d249692f371a531e52089aa6ef96360",
    ("rdna4", "16x16x16"): "63a171a6c4b8896482b39469b9408e11",
}


def amd_layouts(arch):
    """A, B and D of each instruction by its shape, as [lane, element, axis]. Fails unless they are AMD's."""
    family = "cdna" if arch.family == "cdna" else f"rdna{max(arch.generation, 3)}"  # RDNA2 mimics RDNA3.
    layouts = {}
    if (
        arch.name == "gfx950"
    ):  # That calculator lacks CDNA4's own, whose lanes hold eight values of k, not four.
        layouts = amd_layouts(get_architecture("gfx942"))
        for instruction in instructions(arch):
            own = [np.array(fragment.lanes) for fragment in instruction.plain.operands.values()]
            layouts.setdefault(instruction.shape, own)
        return layouts
    for instruction in instructions(arch):
        lanes = [fragment.lanes for fragment in instruction.plain.operands.values()]
        digest = hashlib.sha256(json.dumps(lanes).encode()).hexdigest()
        assert digest.startswith(DIGESTS[family, instruction.shape])
        layouts[instruction.shape] = [np.array(operand) for operand in lanes]
    assert {(family, shape) for shape in layouts} == {key for key in DIGESTS if key[0] == family}
    return layouts
