"""Wait counters and barriers, in assembly: each rule with a program that keeps it and one that does not."""

from contextlib import nullcontext

import numpy as np
import pytest

from dispatcher import LaunchError
from tests.kernel_src.harness import run

# %0 is a global address, %1 the same in scalar registers, %2 the thread's word of LDS, %3 another wave's,
# and %4 the wave's first.
CDNA = {
    "load": "global_load_dword v{}, %0, off",
    "store": "global_store_dword %0, v{}, off",
    "read": "ds_read_b32 v{}, %2",
    "scalar": "s_load_dword s{}, %1, 0",
    "vm": "s_waitcnt vmcnt({})",
    "ds": "s_waitcnt lgkmcnt({})",
    "km": "s_waitcnt lgkmcnt({})",
    "barrier": "s_barrier",
    "write": "ds_write_b32 %2, v0",
    "peek": "ds_read_b32 v{}, %3",
    "poke": "ds_write_b32 %3, v0",
    "swizzle": "ds_swizzle_b32 v{}, v0 offset:swizzle(SWAP,1)",
    "use": "v_mov_b32 v49, v{}",
    "uses": "v_mov_b32 v49, s{}",
    "set": "v_mov_b32 v{}, 0",
}
SPELLINGS = {
    "gfx942": CDNA,
    "gfx950": CDNA | {"direct": "s_mov_b32 m0, %4\\n s_nop 0\\n global_load_lds_dword %0, off"},
    "gfx1100": CDNA,  # The assembler takes these names too.
    "gfx1201": CDNA
    | {
        "vm": "s_wait_loadcnt {}",
        "ds": "s_wait_dscnt {}",
        "km": "s_wait_kmcnt {}",
        "both": "s_wait_loadcnt_dscnt {}",
        "signal": "s_barrier_signal -1",
        "await": "s_barrier_wait -1",
        "barrier": "s_barrier_signal -1\\n s_barrier_wait -1",
    },
}
EARLY, RACE = "is touched before a wait", "a race at the LDS address"
RULES = [
    ("gfx", "load 40, load 41, vm 1, use 40", None),
    ("gfx", "load 40, load 41, vm 1, use 41", f"`v_mov_b32.* v41 {EARLY} has covered its load, `global_load"),
    ("gfx", "load 40, ds 0, set 40", EARLY),
    ("gfx", "load 40, load 40, vm 0, use 40", None),
    ("gfx", "load 40, read 40", EARLY),
    ("gfx942", "load 40, store 0, vm 1, use 40", None),
    ("gfx1", "load 40, store 0, vm 1, use 40", EARLY),  # RDNA counts stores apart.
    ("gfx", "read 40, swizzle 41, ds 1, use 40", None),
    ("gfx", "read 40, swizzle 41, ds 1, use 41", EARLY),
    ("gfx", "scalar 40, scalar 41, km 0, uses 40", None),
    ("gfx", "scalar 40, scalar 41, km 1, uses 40", f"s40 {EARLY}"),  # They return in any order.
    ("gfx942", "read 40, scalar 41, ds 1, use 40", EARLY),
    ("gfx1201", "scalar 40, ds 0, uses 40", EARLY),
    ("gfx1201", "load 40, load 41, read 42, both 256, use 40, use 42", None),
    ("gfx1201", "load 40, load 41, read 42, both 256, use 41", EARLY),
    ("gfx", "write, ds 0, barrier, peek 40", None),
    (
        "gfx",
        "write, barrier, ds 0, peek 40",
        rf"wave 0, lane 0, `ds_\w+ v40.*{RACE} 256 with wave [12]'s `ds_(write|store)",
    ),
    ("gfx", "write, ds 0, peek 40", RACE),
    ("gfx942", "write, barrier, ds 0, barrier, peek 40", None),
    ("gfx942", "write, read 40", None),  # A wave's own accesses keep their order.
    ("gfx942", "write, ds 0, poke", RACE),
    ("gfx942", "peek 40, ds 0, barrier, write", None),
    ("gfx942", "peek 40, barrier, write", RACE),
    ("gfx950", "direct, vm 0, barrier, peek 40", None),
    ("gfx950", "direct, ds 0, barrier, peek 40", RACE),
    ("gfx950", "direct, barrier, vm 0, peek 40", RACE),
    ("gfx950", "direct, load 40, vm 1, barrier, peek 41", None),
    ("gfx950", "peek 40, ds 0, direct", RACE),
    ("gfx1201", "write, signal, ds 0, await, peek 40", RACE),
    ("gfx1201", "signal, write, ds 0, await, peek 40", RACE),
    ("gfx1201", "write, ds 0, await", "has not signalled"),
]


def kernel(name):
    """One kernel for all the rules, since compiling takes longer than running."""
    cases = []
    for number, (archs, program, _) in enumerate(RULES):
        if name.startswith(archs):
            steps = (step.split() for step in f"{program}, vm 0, ds 0, km 0".split(", "))
            text = "\\n ".join(SPELLINGS[name][word].format(*numbers) for word, *numbers in steps)
            cases.append(
                f'if (p.rule == {number}) asm volatile("{text}" :: "v"(p.words), "s"(p.words), "v"(4 * t), '
                '"v"(4 * (t ^ 64)), "s"(uniform(4 * t)) : "v40", "v41", "v42", "v49", "s40", "s41");'
            )
    return "\n".join(cases)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_broken_rule_is_a_fault_and_a_kept_one_is_not(isa, name, subtests):
    target, body = isa(name), kernel(name)
    for number, (archs, program, report) in enumerate(RULES):
        if name.startswith(archs):
            with (
                subtests.test(program),
                pytest.raises(LaunchError, match=report) if report else nullcontext(),
            ):
                run(target, body, shared=512, words=np.zeros(1, np.uint32), rule=number)
