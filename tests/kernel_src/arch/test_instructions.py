"""The raw matrix instructions against the vendors' own accounts of which lane holds which element."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.amd_layouts import amd_layouts
from tests.kernel_src.conversions import HALVES
from tests.kernel_src.harness import arch_of, assert_whole_numbers, run


def ptx_layout():
    """The PTX ISA's "Matrix Fragments for mma.m16n8k16", as [lane, element, axis]."""
    a, b, d = [], [], []
    for lane in range(32):
        group, pair = lane >> 2, lane % 4 * 2
        a.append([(group + 8 * (i not in (0, 1, 4, 5)), pair + (i & 1) + 8 * (i >= 4)) for i in range(8)])
        b.append([(pair + (i & 1) + 8 * (i >= 2), group) for i in range(4)])
        d.append([(group + 8 * (i >= 2), pair + (i & 1)) for i in range(4)])
    return [np.array(operand) for operand in (a, b, d)]


def multiply(target, a, b, d):
    """One instruction for each block, on registers given as [block, lane, element]."""
    call = {
        "mma": "mma_16x8x16<T>(d.values, a.values, b.values)",
        "mfma": "mfma<T>(d, a, b)",
        "wmma": "wmma<T>(d, a, b)",
        "dot": "wmma<T>(d, a, b)",
    }[arch_of(target).matrix]
    body = f"""
      const int i = block_x() * kThreads + t;
      const auto a = load<Vec<u32, kA / 2>>(p.a + i * kA);
      const auto b = load<Vec<u32, kB / 2>>(p.b + i * kB);
      auto d = load<Vec<float, kD>>(p.d + i * kD);
      {call};
      store(p.d + i * kD, d);"""
    a, b, d = (np.ascontiguousarray(registers) for registers in (a, b, d))
    constants = {"T": a.dtype, "kA": a.shape[2], "kB": b.shape[2], "kD": d.shape[2]}
    options = {"threads": a.shape[1], "grid": len(a), "constants": constants, "includes": ["arch/matrix.h"]}
    run(target, body, **options, a=a, b=b, d=d)
    return d


def probes(layout):
    """Each element of A alone against a B of distinct numbers, the reverse, and then dense matrices."""
    (m, k), (_, n) = (operand.max(axis=(0, 1)) + 1 for operand in layout[:2])
    rng = np.random.default_rng(0)
    numbers = np.arange(512) - 256 + (np.arange(512) > 255)  # bf16 holds these, and none is 0.
    a = [np.eye(m * k).reshape(-1, m, k), np.tile(numbers[: m * k].reshape(m, k), (k * n, 1, 1))]
    b = [np.tile(numbers[: k * n].reshape(k, n), (m * k, 1, 1)), np.eye(k * n).reshape(-1, k, n)]
    a, b = (
        np.concatenate([*a, rng.integers(-9, 9, (4, m, k))]),
        np.concatenate([*b, rng.integers(-9, 9, (4, k, n))]),
    )
    return a, b, rng.integers(-99, 99, (len(a), m, n))


def in_lanes(matrices, places):
    return matrices[:, places[..., 0], places[..., 1]]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_element_is_where_the_vendor_says(any_target, dtype):
    arch = arch_of(any_target)
    for layout in [ptx_layout()] if arch.vendor == "nvidia" else amd_layouts(arch).values():
        a, b, c = probes(layout)
        registers = map(in_lanes, (a.astype(dtype), b.astype(dtype), c.astype(np.float32)), layout)
        assert_whole_numbers(any_target, multiply(any_target, *registers), in_lanes(a @ b + c, layout[2]))


@pytest.mark.parametrize(("target", "flushes"), [("emu:gfx90a", True), ("emu:gfx942", False)])
@pytest.mark.parametrize(
    ("dtype", "a", "b", "c"),
    [
        (HALVES[0], 2.0**-15, 1, 0),
        (HALVES[0], 1, 2.0**-24, 0),
        (HALVES[1], 2.0**-127, 2.0**20, 0),
        (HALVES[1], 2.0**-70, 2.0**-70, 0),
        (HALVES[0], 0, 0, 2.0**-130),
    ],
)
def test_only_gfx90a_flushes_subnormals(target, flushes, dtype, a, b, c):
    shape = (1, 64, 4)
    d = multiply(target, np.full(shape, a, dtype), np.full(shape, b, dtype), np.full(shape, c, np.float32))
    assert_array_equal(d, 0 if flushes else 16 * a * b + c)


def test_gfx90a_keeps_the_smallest_normal_number():
    a = np.full((1, 64, 4), 2.0**-14, np.float16)
    assert_array_equal(multiply("emu:gfx90a", a, a, np.zeros(a.shape, np.float32)), 16 * 2.0**-28)


def test_rdna3_spoils_the_row_whose_two_copies_differ():
    a, b = np.ones((2, 1, 32, 16), np.float16)
    a[0, 16 + 5, 3] = 2
    d = multiply("emu:gfx1100", a, b, np.zeros((1, 32, 8), np.float32))
    rows = 2 * np.arange(8) + np.arange(32)[:, None] // 16
    assert_array_equal(d[0], np.where(rows == 5, np.nan, 16))


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_follows_the_ptx_isa(any_target, transposed):
    if arch_of(any_target).matrix != "mma":
        pytest.skip("only NVIDIA has ldmatrix")
    data = np.arange(256, dtype=np.uint16).reshape(32, 8)
    rows = np.random.default_rng(0).permutation(32).astype(np.int32)
    out = np.zeros((32, 4, 2), np.uint16)
    body = """
      store(shared_memory() + t * 16, load<Vec<u32, 4>>(p.data + t * 8));
      sync_wave();
      store(p.out + t * 8, load_matrices<kTransposed>(shared_memory() + p.rows[t] * 16));"""
    options = {"threads": 32, "shared": 512, "constants": {"kTransposed": transposed}}
    run(any_target, body, **options, includes=["arch/matrix.h"], data=data, rows=rows, out=out)
    tiles = data[rows].reshape(4, 8, 8)
    # Each four consecutive lanes receive one row of each matrix.
    assert_array_equal(out, (tiles.mT if transposed else tiles).reshape(4, 32, 2).transpose(1, 0, 2))
