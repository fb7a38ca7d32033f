import numpy as np
from numpy.testing import assert_array_equal

from tests.kernel_src.harness import arch_of, run


def test_shuffle_reads_any_lane(any_target):
    size, rng = arch_of(any_target).wave_size, np.random.default_rng(0)
    data = rng.standard_normal((128 // size, size), np.float32)
    source = rng.integers(0, size, data.shape, np.int32)
    expected = np.take_along_axis(data, source, axis=1)
    run(any_target, "p.data[t] = shuffle(p.data[t], p.source[t]);", data=data, source=source)
    assert_array_equal(data, expected)


def test_shuffle_xor_with_every_mask(any_target):
    masks = np.arange(1, arch_of(any_target).wave_size)
    out = np.zeros((len(masks), 128), np.int32)
    run(
        any_target, "\n".join(f"p.out[{m - 1} * kThreads + t] = shuffle_xor<{m}>(t);" for m in masks), out=out
    )
    assert_array_equal(out, np.arange(128) ^ masks[:, None])


def test_wave_any_hears_each_lane_and_no_other_wave(any_target):
    out = np.full((129, 128), -1, np.int32)
    run(any_target, "p.out[block_x() * kThreads + t] = wave_any(t == block_x());", grid=129, out=out)
    block, thread = np.indices(out.shape) // arch_of(any_target).wave_size
    assert_array_equal(out, block == thread)


def test_wave_reduce_over_ranges_of_index_bits(any_target):
    size = arch_of(any_target).wave_size
    data = np.random.default_rng(0).integers(-(2**20), 2**20, 128, np.int32)
    out = np.zeros((3, 128), np.int32)
    body = """
      const auto add = [](int a, int b) { return a + b; };
      p.out[t] = wave_reduce(p.data[t], add);
      p.out[128 + t] = wave_reduce<4>(p.data[t], add);
      p.out[256 + t] = wave_reduce<kWaveSize, 16>(p.data[t], add);"""
    run(any_target, body, data=data, out=out)
    for got, groups in zip(out, [(-1, size, 1), (-1, 4, 1), (-1, size // 16, 16)], strict=True):
        assert_array_equal(got, data.reshape(groups).sum(1, keepdims=True).repeat(groups[1], 1).ravel())
