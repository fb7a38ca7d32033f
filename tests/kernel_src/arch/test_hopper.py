"""Hopper's primitives. The same expectations hold on a card and on the emulator, which ties the two."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dispatcher import LaunchError
from dispatcher.plugin import TensorMap, TensorSpec
from tests.conftest import GPU
from tests.kernel_src.harness import arch_of, run

INCLUDES = ["arch/cluster.h", "arch/matrix.h", "arch/pipeline.h", "arch/warpgroup_matrix.h"]
OPEN = """
  char* s = shared_memory() + 1024;
  Barrier& filled = *reinterpret_cast<Barrier*>(shared_memory());
  if (t == 0) { filled.init(1); publish_barriers(); }
  sync_block();"""


@pytest.fixture(params=["emu:sm_90", GPU])
def target(request, monkeypatch):
    if "wgmma" not in arch_of(request.param).features:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("DISPATCHER_EMU_SANITIZE", "1")
    return request.param


def boxes(name, array, box, swizzle, columns=None):
    spec = TensorSpec.dense(name, array.shape, array.dtype)
    spec = replace(spec, shape=(*array.shape[:3], columns or array.shape[3]))
    return "TensorMap", TensorMap(spec, box, swizzle)


def move_box(target, x, box, swizzle, source, goal, offset=0, columns=None):
    """Gives shared memory after a load of the box at `source`, and a tensor with that stored at `goal`."""
    body = f"""{OPEN}
      if (t == 0) {{
        filled.arrive_and_expect(p.bytes);
        copy_box(s + p.offset, p.from, filled, p.source[0], p.source[1], p.source[2], p.source[3]);
      }}
      filled.wait(0);
      for (int i = t; i < p.bytes; i += kThreads) p.seen[i] = s[p.offset + i];
      if (t == 37) {{
        store_box(s + p.offset, p.to, p.goal[0], p.goal[1], p.goal[2], p.goal[3]);
        commit_stores();
        wait_stores<0>();
      }}"""
    y, seen = np.full_like(x, 7), np.zeros(np.prod(box) * x.itemsize, np.uint8)
    maps = {"from": boxes("x", x, box, swizzle, columns), "to": boxes("y", y, box, swizzle, columns)}
    places = {"source": ("i32[4]", source), "goal": ("i32[4]", goal), "offset": offset, "bytes": seen.size}
    arrays = {"x": x.view(np.uint8), "y": y.view(np.uint8), "seen": seen}
    run(target, body, threads=64, shared=16384, includes=INCLUDES, **maps, **places, **arrays)
    return seen, y


def window(corner, box):
    return tuple(slice(at, at + size) for at, size in zip(corner, box, strict=True))


@pytest.mark.parametrize(
    ("swizzle", "row_bytes", "dtype"),
    [(128, 128, np.uint16), (64, 64, np.uint32), (32, 32, np.uint8), (0, 48, np.uint16), (0, 16, np.uint32)],
)
@pytest.mark.parametrize(
    ("source", "goal", "offset"),
    [
        ((1, 0, 2, 0), (0, 1, 0, 16), 0),
        ((0, -1, -3, -16), (1, 2, 15, 144), 1024 + 384),
        ((1, 2, 14, 144), (0, 0, 1, 0), 128),
        ((-1, 0, 0, 0), (2, 0, 0, 0), 0),
    ],
    ids=["inside", "before", "beyond", "outside"],
)
def test_tma_swizzles_by_address_and_keeps_to_the_tensor(
    target, swizzle, row_bytes, dtype, source, goal, offset
):
    size = np.dtype(dtype).itemsize
    x = np.random.default_rng(0).integers(8, 256, (2, 3, 20, 176), np.uint8).view(dtype)
    box, columns = (1, 2, 12, row_bytes // size), 160 // size
    source, goal = ((*corner[:3], corner[3] // size) for corner in (source, goal))
    seen, y = move_box(target, x, box, swizzle, source, goal, offset, columns)

    tile = np.pad(x[..., :columns], [(n, n) for n in box])[window(np.add(source, box), box)]
    address = offset + np.arange(seen.size)
    line = address // 128 % max(swizzle // 16, 1)
    assert_array_equal(seen[(address ^ line * 16) - offset], tile.ravel().view(np.uint8))
    expected = np.full(np.add(x.shape, box), 7, dtype)
    expected[window(goal, box)] = tile
    expected[..., columns:] = 7
    assert_array_equal(y, expected[window((0,) * 4, x.shape)])


def test_a_load_ends_with_its_row_and_a_store_at_the_next_16_bytes(target):
    x = np.arange(100, 164, dtype=np.uint16).reshape(1, 1, 2, 32)
    seen, y = move_box(target, x, (1, 1, 2, 16), 0, (0, 0, 0, 8), (0, 0, 0, 16), columns=19)
    assert_array_equal(seen.view(np.uint16).reshape(2, 16), np.pad(x[0, 0, :, 8:19], [(0, 0), (0, 5)]))
    assert_array_equal(y[0, 0], np.pad(x[0, 0, :, 8:16], [(0, 0), (16, 8)], constant_values=7))


@pytest.mark.parametrize(
    ("shape", "box", "swizzle"),
    [((4, 12), (1, 8), 0), ((4, 64), (1, 12), 0), ((4, 64), (1, 64), 64), ((4, 64), (257, 8), 0)],
    ids=["stride", "row", "swizzle", "extent"],
)
def test_a_tensor_map_that_tma_cannot_follow_is_refused(target, shape, box, swizzle):
    with pytest.raises(LaunchError):
        move_box(target, np.zeros((1, 1, *shape), np.uint16), (1, 1, *box), swizzle, (0,) * 4, (0,) * 4)


PRODUCTS = """
  constexpr int kN = 16 * kTiles, kPanel = kRowBytes / 2, kPanelsOfN = (kN + kPanel - 1) / kPanel;
  char *a = s, *at = a + 8192, *b = at + 8192, *bt = b + 32768;
  if (t == 0) {
    filled.arrive_and_expect(2 * 8192 + kN * 128 + kPanelsOfN * 64 * kRowBytes);
    for (int i = 0; i < 64 / kPanel; ++i) {
      copy_box(a + i * 64 * kRowBytes, p.a_map, filled, 0, 0, 0, i * kPanel);
      copy_box(at + i * 64 * kRowBytes, p.at_map, filled, 0, 0, 0, i * kPanel);
      copy_box(b + i * kN * kRowBytes, p.b_map, filled, 0, 0, 0, i * kPanel);
    }
    for (int i = 0; i < kPanelsOfN; ++i)
      copy_box(bt + i * 64 * kRowBytes, p.bt_map, filled, 0, 0, 0, i * kPanel);
  }
  filled.wait(0);
  const auto across = [](char* tile, int rows, int k) {
    const int offset = k / kPanel * rows * kRowBytes + k % kPanel * 2;
    return describe_matrix<kRowBytes>(shared_address(tile), offset, rows * kRowBytes);
  };
  const auto down = [](char* tile, int k) {
    return describe_matrix<kRowBytes, true>(shared_address(tile), k * kRowBytes, 64 * kRowBytes);
  };
  const int row = t / 32 * 16 + t % 32 / 4, column = t % 4 * 2;
  Vec<u32, 4> own[4];
  for (int i = 0; i < 16; ++i)
    own[i / 4][i % 4] = load<u32>(p.a + (row + i % 2 * 8) * 64 + i / 2 * 8 + column);

  using Unit = WarpgroupMatrix<kTiles>;
  Vec<float, 8> sums[kTiles];
  for (int i = 0; i < 8 * kTiles; ++i) sums[i / 8][i % 8] = 1000;
  pin(sums);
  pin(own);
  begin_products();
  Unit::multiply<T, false, false>(sums, across(a, 64, 0), across(b, kN, 0));
  Unit::multiply<T, true, true>(sums, across(a, 64, 16), down(bt, 16));
  commit_products();
  Unit::multiply<T, false, true, true>(sums, down(at, 32), across(b, kN, 32));
  Unit::multiply<T, true, true, true>(sums, down(at, 48), down(bt, 48));
  Unit::multiply<T, false, true>(sums, own[1], across(b, kN, 16));
  Unit::multiply<T, true, true>(sums, own[2], down(bt, 32));
  commit_products();
  wait_products<0>(sums);
  for (int i = 0; i < 8 * kTiles; ++i)
    p.d[(row + i / 2 % 2 * 8) * kN + i / 4 * 8 + column + i % 2] = sums[i / 8][i % 8];"""


@pytest.mark.parametrize(
    ("row_bytes", "n", "dtype"),
    [
        (128, 256, np.float16),
        (64, 80, ml_dtypes.bfloat16),
        (32, 16, np.float16),
        (16, 48, ml_dtypes.bfloat16),
    ],
)
def test_wgmma_with_either_operand_in_either_order(target, row_bytes, n, dtype):
    a, b = (np.random.default_rng(rows).integers(-9, 10, (rows, 64)) for rows in (64, n))
    tensors = {"a": a, "at": a.T, "b": b, "bt": b.T}
    tensors = {name: np.ascontiguousarray(x[None, None], dtype) for name, x in tensors.items()}
    maps = {
        f"{name}_map": boxes(name, x, (1, 1, x.shape[2], row_bytes // 2), row_bytes * (row_bytes > 16))
        for name, x in tensors.items()
    }
    d, constants = (
        np.zeros((64, n), np.float32),
        {"T": np.dtype(dtype), "kTiles": n // 16, "kRowBytes": row_bytes},
    )
    run(target, OPEN + PRODUCTS, shared=83968, constants=constants, includes=INCLUDES, **tensors, **maps, d=d)
    assert_array_equal(d, a * np.repeat([1, 2, 2, 1], 16) @ b.T)


def test_a_producer_feeds_two_consumers_that_take_turns(target):
    """Ten values pass through two slots. The order of the turns shows in the sum."""
    body = """
      Barrier *filled = reinterpret_cast<Barrier*>(shared_memory()), *emptied = filled + 2;
      int *slots = reinterpret_cast<int*>(emptied + 2), *sums = slots + 256;
      if (t < 2) { filled[t].init(128); emptied[t].init(8); publish_barriers(); }
      if (t < 128) sums[t] = 0;
      sync_block();
      const int group = uniform(t / 128), own = t % 128;
      if (group == 0) {
        shrink_registers<24>();
        for (int n = 0; n < 10; ++n) {
          emptied[n % 2].wait(~(n / 2) & 1);
          slots[n % 2 * 128 + own] = n + own;
          filled[n % 2].arrive();
        }
      } else {
        grow_registers<240>();
        if (group == 2) signal(1, 256);
        for (int n = 0; n < 10; ++n) {
          filled[n % 2].wait(n / 2 & 1);
          const int value = slots[n % 2 * 128 + 127 - own];
          sync_wave();
          if (elect_lane()) emptied[n % 2].arrive();
          wait_at(group, 256);
          sums[own] = 2 * sums[own] + group * value;
          if (n < 9 || group == 1) signal(3 - group, 256);
        }
        if (group == 2) p.out[block_x() * 128 + own] = sums[own];
      }"""
    out, expected = np.zeros((2, 128), np.int32), 0
    run(target, body, threads=384, grid=2, shared=2048, includes=INCLUDES, out=out)
    for n in range(20):
        expected = 2 * expected + (1 + n % 2) * (n // 2 + 127 - np.arange(128))
    assert_array_equal(out, [expected] * 2)


def test_stmatrix_has_the_layout_of_mma_and_the_first_lane_is_elected(target):
    body = """
      const u32 word = t / 4 * 4 + t % 4;
      store_matrices(shared_memory() + (t ^ 5) * 16, {{word, 100 + word, 200 + word, 300 + word}});
      sync_wave();
      store(p.rows + t * 4, load<Vec<u32, 4>>(shared_memory() + (t ^ 5) * 16));
      p.elected[t] = elect_lane();"""
    rows, elected = np.zeros((4, 32), np.uint32), np.zeros(32, np.int32)
    run(target, body, threads=32, shared=512, includes=INCLUDES, rows=rows, elected=elected)
    assert_array_equal(rows, 100 * np.arange(4)[:, None] + np.arange(32))
    assert_array_equal(elected, np.arange(32) == 0)


def test_the_blocks_of_a_cluster_send_to_each_other(target):
    body = """
      Mailbox* box = reinterpret_cast<Mailbox*>(shared_memory());
      float* slots = reinterpret_cast<float*>(box + 1);
      const int block = block_y() * grid_x() + block_x();
      if (t == 0) open_mailbox(box, 4 * sizeof(float));
      announce_block();
      await_blocks();
      if (t >= 36) send(t - 36, slots + block % 4, 10 * block + t - 36, box);
      await_mail(box);
      if (t < 4) p.out[4 * block + t] = slots[t];"""
    out = np.zeros((16, 4), np.float32)
    run(target, body, threads=40, grid=(8, 2, 1), shared=24, cluster=4, includes=INCLUDES, out=out)
    block, sender = np.indices(out.shape)
    assert_array_equal(out, 10 * (block // 4 * 4 + sender) + block % 4)


def test_tma_adds_to_global_memory_in_the_order_of_a_counter(target):
    """Sums of these floats depend on their order."""
    body = """
      Vec<float, 4>* s = reinterpret_cast<Vec<float, 4>*>(shared_memory());
      const int turn = shuffle(t == 0 ? atomic_add(p.counters, 1) : 0, 0);
      s[t] = load<Vec<float, 4>>(p.x + 128 * turn + 4 * t);
      finish_shared_accesses(), sync_block();
      if (t > 0) return;
      await_turn(p.counters + 1, turn), finish_global_accesses();
      add_range(p.sums, s, 512);
      commit_stores(), finish_stores();
      finish_global_accesses(), end_turn(p.counters + 1, turn);"""
    x = np.random.default_rng(0).standard_normal((40, 128), np.float32)
    arrays = {"x": x, "sums": np.zeros(128, np.float32), "counters": np.zeros(2, np.int32)}
    run(target, body, threads=32, grid=len(x), shared=512, includes=[*INCLUDES, "tile/totals.h"], **arrays)
    assert_array_equal(arrays["sums"], np.cumsum(x, axis=0)[-1])
