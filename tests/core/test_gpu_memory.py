"""Memory and threads on a real GPU. Other processes may share it, so only our own pools are measured."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dispatcher import FmhaKernelConfig, OutOfMemoryError, UnsupportedError, setup_dispatcher
from tests.core.lab import numbers
from tests.support import resident_bytes


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_100_000_calls_leak_nothing(gpu_torch, cupy, library):
    torch, fmha = gpu_torch, setup_dispatcher(FmhaKernelConfig(hdim_q=64))
    tensors = [torch.randn(1, 2, rows, 64, device="cuda").half() for rows in (1, 512, 512)]
    if library == "cupy":
        tensors = [cupy.from_dlpack(tensor) for tensor in tensors]
    assert fmha.explain(*tensors, num_splits=4).scratch_bytes

    def used_after(calls):
        for _ in range(calls):
            fmha(*tensors, num_splits=4)
        torch.cuda.synchronize()
        gc.collect()
        device = torch.cuda.memory_allocated() + cupy.get_default_memory_pool().used_bytes()
        return np.array([device, sys.getallocatedblocks(), resident_bytes()])

    before = used_after(3000)
    assert (used_after(100_000) - before <= [0, 1000, 2**22]).all()


def test_a_problem_larger_than_the_device_is_refused_at_once(axpy, gpu_torch):
    x = gpu_torch.zeros(1, 1, device="cuda").expand(2**19, 2**19)
    with pytest.raises(UnsupportedError, match=r"needs 2048.0 GiB on \w+:0, which has"):
        axpy()(x)


def test_out_of_memory_is_an_error_and_the_next_call_works(axpy, cupy):
    add, pool = axpy(), cupy.get_default_memory_pool()
    x = np.zeros((2**12, 2**12), np.float32)
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + 2**20)
    try:
        with pytest.raises(OutOfMemoryError, match=r"cuda:0: Out of memory"):
            add(x)
    finally:
        pool.set_limit(size=0)
    assert add.run(numbers()).check.passed


@pytest.mark.parametrize("library", ["numpy", "torch", "cupy"])
def test_threads_on_streams_of_their_own(axpy, gpu_torch, cupy, library):
    torch, add = gpu_torch, axpy()

    def work(number):
        host = numbers(8, 8 + number % 2) + number
        if library == "numpy":  # This thread has no CUDA context yet.
            return host, [add(host.T, scale=2.0) for _ in range(5)]
        with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
            x = torch.from_numpy(host).cuda() if library == "torch" else cupy.asarray(host)
            outputs = [add(x.T, scale=2.0) for _ in range(20)]
            return host, [out.cpu().numpy() if library == "torch" else out.get() for out in outputs]

    add.prepare(numbers())
    with ThreadPoolExecutor(6) as pool:
        for host, outputs in pool.map(work, range(6)):
            assert all(np.array_equal(output, 2 * host.T) for output in outputs)
