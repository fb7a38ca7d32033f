"""From global memory to shared memory and registers and back, with edges, and the alternating pipeline."""

from contextlib import nullcontext

import numpy as np
import pytest
from dispatcher_emu import sanitize

from tests.kernel_src.harness import arch_of, run

SOURCE = "global_tile<48>(EvenRows<const f16>{p.x + p.start, 56}, p.rows, p.columns, 1, p.start == 0)"
# Where the tile starts, and its rows and columns: whole, cut on either side, unaligned, and empty.
EDGES = [(0, 64, 48), (0, 37, 48), (0, 64, 21), (3, 63, 48), (0, -5, 48)]


def watched(target):
    return sanitize() if target.startswith("emu") else nullcontext()


def numbered(*shape):
    return (np.arange(np.prod(shape)) % 2039 + 1).reshape(shape).astype(np.float16)


def cut(x, start, rows, columns):
    tile = np.zeros((64, 64), np.float16)
    rows = max(rows, 0)
    tile[:rows, :columns] = x[:rows, start : start + columns]
    return tile


def test_a_shared_tile_is_zero_beyond_the_edges_in_both_layouts(target):
    body = f"""
      struct Shared {{
        SharedTile<f16, 64, 64> by_row;
        SharedTile<f16, 64, 64, ColumnMajor> by_column;
      }}& s = *reinterpret_cast<Shared*>(shared_memory());
      load_async(s.by_row, {SOURCE}), load_async(s.by_column, {SOURCE});
      commit_copies(), wait_copies<0>(), sync_block();
      for (int i = t; i < 4096; i += kThreads)
        p.out[i] = *s.by_row.at(i / 64, i % 64), p.out[4096 + i] = *s.by_column.at(i / 64, i % 64);"""
    x = numbered(64, 56)
    for start, rows, columns in EDGES:
        out, edges = np.ones((2, 64, 64), np.float16), {"start": start, "rows": rows, "columns": columns}
        with watched(target):
            run(target, body, shared=2**15, includes=["tile/copy.h"], x=x, out=out, **edges)
        np.testing.assert_array_equal(out, [cut(x, start, rows, columns)] * 2)


@pytest.mark.parametrize("wide", [True, False])
def test_a_tile_passes_through_registers_and_only_its_columns_are_stored(target, wide):
    body = f"""
      auto& identity = *reinterpret_cast<SharedTile<f16, 64, 64>*>(shared_memory());
      for (int i = t; i < 4096; i += kThreads) *identity.at(i / 64, i % 64) = from_float<f16>(i % 65 == 0);
      sync_block();
      RegisterTile<f16, 64, 64> tile;
      load(tile, {SOURCE}, 0);
      Accumulator<64, 64> sums = {{}};
      multiply_add(sums, tile, identity);
      for (int slot = 0; slot < sums.kSlots; ++slot)
        store_row<kWide>(p.out + sums.row(slot) * 64, 1, 56, sums.row(slot) != 9, sums, slot, 2.f);"""
    options = {"threads": arch_of(target).wave_size, "shared": 2**14, "constants": {"kWide": wide}}
    options["includes"] = ["tile/global.h", "tile/product.h"]
    x = numbered(64, 56)
    for start, rows, columns in EDGES:
        out, expected = np.ones((64, 64), np.float16), 2 * cut(x, start, rows, columns)
        run(target, body, **options, x=x, out=out, start=start, rows=rows, columns=columns)
        expected[9] = expected[:, 56:] = 1
        np.testing.assert_array_equal(out, expected)


def test_the_alternating_pipeline_gives_each_step_its_two_tiles(target):
    body = """
      constexpr int kStages = kHasAsyncCopy ? 3 : 1;
      using Tile = SharedTile<f16, 16, 32>;
      auto* buffers = reinterpret_cast<Tile(*)[kStages]>(shared_memory());
      const auto tile = [&](int n) {
        return global_tile<32>(EvenRows<const f16>{p.x + n * 512, 32}, 16, 32, 1, true);
      };
      const auto keep = [&](const Tile& from, int n) {
        for (int i = t; i < 512; i += kThreads) p.out[n * 512 + i] = from.values[from.offset(i / 32, i % 32)];
      };
      AlternatingPipeline pipeline(buffers[0], [&](int step) { return tile(2 * step); },
                                   buffers[1], [&](int step) { return tile(2 * step + 1); }, 1, p.end);
      for (; !pipeline.done(); pipeline.advance()) {
        keep(pipeline.first(), 2 * pipeline.step());
        keep(pipeline.second(), 2 * pipeline.step() + 1);
      }
      wait_copies<0>();"""
    x = numbered(8, 2, 16, 32)
    for end in (1, 2, 8):
        out, expected = np.zeros_like(x), np.zeros_like(x)
        with watched(target):
            run(target, body, shared=2**13, includes=["tile/alternating.h"], x=x, out=out, end=end)
        expected[1:end] = x[1:end]
        np.testing.assert_array_equal(out, expected)
