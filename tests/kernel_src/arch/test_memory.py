import numpy as np
from numpy.testing import assert_array_equal

from tests.kernel_src.harness import arch_of, run


def random_bytes(*shape):
    return np.random.default_rng(0).integers(1, 255, shape, np.uint8)


def test_wide_loads_and_stores(any_target):
    data, out = random_bytes(128, 64), np.zeros((128, 64), np.uint8)
    moves = [("Vec<u32, 8>", 0), ("Vec<f16, 8>", 32), ("Vec<float, 2>", 48), ("u32", 56), ("Vec<u8, 2>", 60)]
    body = "\n".join(
        f"store(p.out + t * 64 + {at}, load<{kind}>(p.data + t * 64 + {at}));" for kind, at in moves
    )
    run(any_target, body, data=data, out=out)
    assert_array_equal(out, np.where(np.arange(64) < 62, data, 0))


def test_all_of_shared_memory_is_there(any_target):
    size = arch_of(any_target).shared_per_block
    data, out = random_bytes(size), np.zeros(size, np.uint8)
    body = """
      for (int i = t; i < p.size; i += kThreads) shared_memory()[i] = p.data[i];
      sync_block();
      for (int i = t; i < p.size; i += kThreads) p.out[i] = shared_memory()[p.size - 1 - i];"""
    run(any_target, body, shared=size, data=data, out=out, size=size)
    assert_array_equal(out, data[::-1])


def test_async_copy_fills_up_with_zeros(any_target):
    data, out = random_bytes(128, 16), np.zeros((128, 16), np.uint8)
    body = """
      copy_async(shared_memory() + t * 16, p.data + t * 16, t % 17);
      commit_copies();
      wait_copies<0>();
      sync_block();
      store(p.out + (t ^ 127) * 16, load<Vec<u32, 4>>(shared_memory() + (t ^ 127) * 16));"""
    run(any_target, body, shared=2048, data=data, out=out)
    assert_array_equal(out, np.where(np.arange(16) < np.arange(128)[:, None] % 17, data, 0))


def test_async_copies_as_a_pipeline_of_three_stages(any_target):
    data, out = random_bytes(10, 128, 16), np.zeros((10, 128, 16), np.uint8)
    body = """
      const auto stage = [](int step) { return shared_memory() + step % 3 * 2048; };
      for (int step = -2; step < 10; ++step) {
        const int next = step + 2;
        if (next < 10) copy_async(stage(next) + t * 16, p.data + (next * 128 + t) * 16);
        commit_copies();
        if (step < 0) continue;
        wait_copies<2>();
        sync_block();
        store(p.out + (step * 128 + t) * 16, load<Vec<u32, 4>>(stage(step) + (127 - t) * 16));
        sync_block();
      }"""
    run(any_target, body, shared=3 * 2048, data=data, out=out)
    assert_array_equal(out, data[:, ::-1])


def test_streaming_accesses_change_no_byte(any_target):
    data, out = random_bytes(128, 48), np.zeros((128, 48), np.uint8)
    body = """
      const u8* from = p.data + t * 48;
      u8* to = p.out + t * 48;
      prefetch_range(from, 48);
      store(to, read_once(from));
      store_streaming(to + 16, load_streaming<Vec<u32, 4>>(from + 16));
      store_streaming(to + 32, load_streaming<u64>(from + 32));
      const i32* words = reinterpret_cast<const i32*>(from);
      for (int i = 10; i < 12; ++i) store(to + 4 * i, read_early(words + i));"""
    run(any_target, body, includes=["arch/streaming.h"], data=data, out=out)
    assert_array_equal(out, data)
