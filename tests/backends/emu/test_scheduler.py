"""What the plain emulator does with kernels that are odd or wrong."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dispatcher import LaunchError
from tests.kernel_src.harness import run

NVIDIA = "emu:sm_80"


@pytest.fixture(autouse=True)
def plain(monkeypatch):
    monkeypatch.delenv("DISPATCHER_EMU_SANITIZE", raising=False)


@pytest.mark.parametrize("threads", [1, 33, 100, 128])
def test_a_barrier_does_not_wait_for_threads_that_have_returned(threads):
    # Which threads stay differs by block, so stacks are handed on in every pattern.
    stays = np.random.default_rng(0).random((40, threads)) < np.linspace(0, 1, 40)[:, None]
    data = stays.astype(np.int32)
    body = """
      int* mine = p.data + block_x() * kThreads + t;
      if (!*mine) return;
      sync_block();
      int count = 0;
      for (int i = 0; i < kThreads; ++i) count += mine[i - t] != 0;
      sync_block();
      *mine = count * 1000 + t;"""
    run(NVIDIA, body, threads=threads, grid=40, data=data)
    assert_array_equal(data, stays * (stays.sum(axis=1, keepdims=True) * 1000 + np.arange(threads)))


def test_a_lane_that_has_returned_gives_poison_and_no_vote():
    out = np.zeros((2, 32), np.float32)
    body = "wave_any(true); if (t == 7) return;\n"
    body += "p.out[t] = shuffle(1.f, 7); p.out[32 + t] = wave_any(false);"
    run(NVIDIA, body, threads=32, out=out)
    assert_array_equal(out, [np.where(np.arange(32) == 7, 0, np.nan), np.zeros(32)])


def test_shared_memory_starts_as_poison_in_every_block():
    out = np.zeros(3, np.float32)
    body = "p.out[block_x()] = load<float>(shared_memory()); store(shared_memory(), 1.f);"
    run(NVIDIA, body, threads=1, grid=3, shared=4, out=out)
    assert np.isnan(out).all()


def test_an_async_copy_lands_only_at_the_wait_for_its_group():
    data, out = np.arange(12, dtype=np.float32), np.zeros((4, 3), np.float32)
    body = """
      float* shared = reinterpret_cast<float*>(shared_memory());
      const auto look = [&](int row) { for (int i = 0; i < 3; ++i) p.out[row * 3 + i] = shared[4 * i]; };
      for (int i = 0; i < 12; ++i) shared[i] = -1;
      copy_async(shared, p.data); commit_copies();
      copy_async(shared + 4, p.data + 4); commit_copies();
      copy_async(shared + 8, p.data + 8);
      wait_copies<2>(); look(0);
      wait_copies<1>(); look(1);
      wait_copies<0>(); look(2);
      commit_copies(); wait_copies<0>(); look(3);"""
    run(NVIDIA, body, threads=1, shared=48, data=data, out=out)
    assert_array_equal(out, np.where(np.tri(4, 3, -1), [0, 4, 8], np.nan))


MMA = "float c[4] = {}; u32 a[4] = {}; "


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "if (t % 2) sync_block(); else shuffle(t, 0);",
            "deadlock: thread 0 waits in a shuffle, and thread 1",
        ),
        (MMA + "if (t != 40) mma_16x8x16<f16>(c, a, a);", "needs all 32 lanes.*thread 40 has returned"),
        (
            MMA + "t ? mma_16x8x16<f16>(c, a, a) : mma_16x8x16<bf16>(c, a, a);",
            "different matrix instructions",
        ),
        (
            "load_matrices<false>(shared_memory() + 8);",
            "ldmatrix offset 8, but it needs 16 bytes at a multiple of 16",
        ),
        ("copy_async(shared_memory() + 64, p.data);", "offset 64, .* within the 64 of shared memory"),
        ("copy_async(shared_memory(), p.data + 1);", "at a multiple of 16"),
        ("for (;;) copy_async(shared_memory(), p.data);", "waited for none"),
        (
            "if (t == 9 && block_x()) shared_memory()[p.data[0] - 9] = 1;",
            r"\(1, 0, 0\): thread 9 made an illegal",
        ),
        ("__builtin_trap();", "thread 0 ran into a trap"),
        ("volatile char big[300000]; for (auto& byte : big) byte = 0;", "more than 256 KiB of stack"),
    ],
)
def test_a_broken_kernel_is_an_error_and_the_next_one_runs(body, message):
    data = np.zeros(128, np.int32)
    with pytest.raises(LaunchError, match=f"kernel probe, block .*{message}"):
        run(NVIDIA, body, grid=2, shared=64, includes=["arch/matrix.h"], data=data)
    run(NVIDIA, "sync_block(); p.data[t] = shuffle_xor<1>(t);", data=data)
    assert_array_equal(data, np.arange(128) ^ 1)
