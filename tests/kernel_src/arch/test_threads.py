import numpy as np
from numpy.testing import assert_array_equal

from tests.kernel_src.harness import arch_of, run


def test_every_thread_knows_its_place(any_target):
    out = np.full((4, 2, 3, 192, 7), -1, np.int32)
    body = """
      await_previous_launch();
      int* out = p.out + (((block_z() * 2 + block_y()) * grid_x() + block_x()) * kThreads + t) * 7;
      const int place[] = {block_z(), block_y(), block_x(), t, lane_id(), uniform(wave_id()), kWaveSize};
      for (int i = 0; i < 7; ++i) out[i] = place[i];
      allow_next_launch();"""
    run(any_target, body, threads=192, grid=(3, 2, 4), out=out)
    z, y, x, t = np.indices(out.shape[:-1])
    size = arch_of(any_target).wave_size
    assert_array_equal(out, np.stack([z, y, x, t, t % size, t // size, 0 * t + size], axis=-1))


def test_block_barrier_orders_shared_memory(any_target):
    data = np.arange(3 * 1024, dtype=np.int32).reshape(3, 1024)
    expected = np.roll(data, -5 * 77, axis=1)
    body = """
      int* shared = reinterpret_cast<int*>(shared_memory());
      int value = p.data[block_x() * kThreads + t];
      for (int round = 0; round < 5; ++round) {
        shared[t] = value;
        sync_block();
        value = shared[(t + 77) % kThreads];
        sync_block();
      }
      p.data[block_x() * kThreads + t] = value;"""
    run(any_target, body, threads=1024, grid=3, shared=4096, data=data)
    assert_array_equal(data, expected)


def test_wave_barrier_orders_shared_memory(any_target):
    out = np.zeros(128, np.int32)
    body = """
      int* shared = reinterpret_cast<int*>(shared_memory());
      shared[t] = t;
      sync_wave();
      p.out[t] = shared[t ^ (kWaveSize - 1)];"""
    run(any_target, body, shared=512, out=out)
    assert_array_equal(out, np.arange(128) ^ (arch_of(any_target).wave_size - 1))
