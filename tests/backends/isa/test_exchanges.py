"""Lane exchanges, against the manuals' accounts of where each lane reads."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.kernel_src.harness import arch_of, run

OLD, POISON = 999, 0xFFF5FFF5


def dpp(control, rows=15, banks=15, reads_zero=False):
    return f"@update_dpp({OLD}, x, {control}, {rows}, {banks}, {int(reads_zero)})"


def in_rows(x, change):
    return np.concatenate([change(row) for row in x.reshape(-1, 16)])


def everywhere(x):
    lane = np.arange(len(x))
    return {
        dpp(0b00_01_01_11): x.reshape(-1, 4)[:, [3, 1, 1, 0]],
        dpp(0x103): in_rows(x, lambda row: [*row[3:], OLD, OLD, OLD]),
        dpp(0x112): in_rows(x, lambda row: [OLD, OLD, *row[:-2]]),
        dpp(0x112, reads_zero=True): in_rows(x, lambda row: [0, 0, *row[:-2]]),
        dpp(0x125): in_rows(x, lambda row: np.roll(row, 5)),
        dpp(0x140): in_rows(x, np.flip),
        dpp(0x141): x.reshape(-1, 8)[:, ::-1],
        dpp(0x140, 0b0110, 0b0010): np.where(
            np.isin(lane // 16, (1, 2)) & (lane % 16 // 4 == 1), in_rows(x, np.flip), OLD
        ),
        dpp(0x153): in_rows(x, lambda row: np.full(16, row[3])),
        # The same register is the source and the result.
        'asm("s_nop 4\\n v_or_b32_dpp %0, %0, %1 row_ror:1" : "+v"(x) : "v"(0)); x': in_rows(
            x, lambda row: np.roll(row, 1)
        ),
        "@ds_swizzle(x, 0x8000 | 0b00011011)": x.reshape(-1, 4)[:, ::-1],
        **{
            f"@ds_swizzle(x, {keep | put << 5 | flip << 10})": x[lane & 32 | ((lane & keep | put) ^ flip)]
            for keep, put, flip in ((31, 0, 16), (31, 0, 7), (24, 5, 0), (22, 1, 18), (0, 0, 0))
        },
        "@ds_bpermute(4 * (t * 5 + 3), x)": x[(lane * 5 + 3) % len(x)],
        "@ds_permute(4 * (t + 3), x)": np.roll(x, 3),
        "@readlane(x, 19)": np.full_like(x, x[19]),
        "t > 6 ? @readfirstlane(x) : 0": np.where(lane > 6, x[7], 0),
        "@mbcnt_hi(0x55555555, @mbcnt_lo(0x55555555, 0))": (lane + 1) // 2,
        'asm("v_writelane_b32 %0, 55, 9" : "+v"(x)); x': np.where(lane == 9, 55, x),
        'u32 y = 7; asm("v_swap_b32 %0, %1" : "+v"(x), "+v"(y)); x * 1000 + y': 7000 + x,
        # Where a card would give zero or an old value.
        f"t % 2 ? {dpp(0b10_11_00_01, reads_zero=True)} : 0": np.where(lane % 2, POISON, 0),
        "t < 9 ? @ds_bpermute(4 * (t + 1), x) : 0": [*x[1:9], POISON, *[0] * (len(x) - 9)],
    }


def cdna(x):
    return {
        dpp(0x130): [*x[1:], OLD],
        dpp(0x138): [OLD, *x[:-1]],
        dpp(0x134): np.roll(x, -1),
        dpp(0x13C): np.roll(x, 1),
        dpp(0x142, rows=0b1010): np.repeat([OLD, x[15], OLD, x[47]], 16),
        dpp(0x143, rows=0b1100): np.repeat([OLD, x[31]], 32),
    }


def gfx950(x):
    rows, others = x.reshape(4, 16), x.reshape(4, 16) + 100
    return cdna(x) | {
        "@permlane32_swap(x, x + 100, false, false)[0]": [*rows[:2], *others[:2]],
        "@permlane32_swap(x, x + 100, false, false)[1]": [*rows[2:], *others[2:]],
        "@permlane16_swap(x, x + 100, false, false)[0]": [rows[0], others[0], rows[2], others[2]],
        "@permlane16_swap(x, x + 100, false, false)[1]": [rows[1], others[1], rows[3], others[3]],
    }


def rdna(x):
    order = [int(digit, 16) for digit in reversed("0a3b5c7d" + "e1f2468e")]
    return {
        dpp(0x165): x[np.arange(32) ^ 5],
        "@mov_dpp8(x, 076541230)": x.reshape(-1, 8)[:, [0, 3, 2, 1, 4, 5, 6, 7]],
        "@permlane16(x, x, 0xe1f2468e, 0x0a3b5c7d, false, false)": x.reshape(2, 16)[:, order],
        "@permlanex16(x, x, 0xe1f2468e, 0x0a3b5c7d, false, false)": x.reshape(2, 16)[::-1, order],
    }


@pytest.mark.parametrize(
    ("name", "own"), [("gfx90a", cdna), ("gfx950", gfx950), ("gfx1100", rdna), ("gfx1201", rdna)]
)
def test_each_lane_reads_where_the_manual_says(isa, name, own):
    target = isa(name)
    x = np.arange(arch_of(target).wave_size, dtype=np.uint32) * 3 + 11
    cases = everywhere(x) | own(x)
    out = np.zeros((len(cases), len(x)), np.uint32)
    body = "".join(
        f"{{ u32 x = p.x[t]; p.out[{row} * kThreads + t] = ({{ {text}; }}); }}\n"
        for row, text in enumerate(cases)
    )
    run(target, body.replace("@", "__builtin_amdgcn_"), threads=len(x), x=x, out=out)
    for got, (text, expected) in zip(out, cases.items(), strict=True):
        assert_array_equal(got, np.ravel(expected), err_msg=text)
