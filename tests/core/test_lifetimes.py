"""Memory lives as long as queued work or a graph needs it, and no longer."""

import gc
import time
import weakref

import numpy as np
import pytest

from dispatcher import GemvConfig, setup_dispatcher
from dispatcher.core.plugins.targets import get_device
from dispatcher.core.tensors import lifetimes
from dispatcher.plugin import KernelDevice
from tests.core.lab import OnlyDLPack, numbers
from tests.core.remote import RemoteDevice
from tests.support import on_target, to_host

TEMPORARIES = {
    "packed": lambda add: add.pack(numbers()),
    "dlpack": lambda add: on_target(numbers(), "remote"),
}


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("kind", TEMPORARIES)
def test_a_temporary_lives_until_its_work_or_its_graph_ends(axpy, remote, remote_cupy, kind, captured):
    add, x = axpy("remote"), remote_cupy.asarray(numbers())
    add.prepare(x, x)
    remote_cupy.stream.ptr, needed = 7, remote.graphs if captured else remote.busy
    remote.capturing, remote.log = {7} if captured else set(), []
    needed.add(7)
    for _ in range(2):
        add(x, TEMPORARIES[kind](add))
    gc.collect()
    assert len(remote.allocations) == 2 and not any("wait" in line for line in remote.log)
    needed.clear()
    gc.collect()
    assert not remote.allocations


def test_a_temporary_that_leads_the_call_lives_too(axpy, remote):
    remote.busy.add(0)
    output = axpy()(on_target(numbers(), "remote"))
    assert len(remote.allocations) == 2 and np.array_equal(to_host(output), numbers())
    remote.busy.clear()


@pytest.mark.parametrize("kind", TEMPORARIES)
def test_later_calls_let_finished_temporaries_go(axpy, remote, remote_cupy, kind):
    add, x = axpy("remote"), remote_cupy.asarray(numbers())
    remote_cupy.stream.ptr = 7
    for _ in range(20):
        add(x, TEMPORARIES[kind](add))
        assert len(remote.allocations) == 1


def test_what_its_own_allocator_protects_is_not_held(axpy, remote, remote_cupy, monkeypatch):
    monkeypatch.setattr(RemoteDevice, "mark", None)
    add, x = axpy("remote"), remote_cupy.asarray(numbers())
    add(x, add.pack(numbers()))
    assert not remote.allocations
    remote_cupy.stream.ptr = 7
    assert np.array_equal(add(x, x).host, 2 * numbers())


def test_an_output_given_up_on_another_stream_is_reused_only_after_a_wait(axpy, remote, monkeypatch):
    monkeypatch.setattr(lifetimes, "_returned", [])
    monkeypatch.setattr(lifetimes, "_RETURNED_BYTES", 3 * numbers().nbytes)
    add, x, seen = axpy(), on_target(numbers(), "remote"), []
    for _ in range(4):
        add(x).__dlpack__(stream=9)
        seen.append((len(remote.allocations) - 1, remote.log.count("wait for all")))
    assert seen == [(1, 0), (2, 0), (0, 1), (1, 1)]


def test_a_backend_without_marks_waits(axpy, remote, monkeypatch):
    monkeypatch.setattr(RemoteDevice, "mark", KernelDevice.mark)
    axpy()(on_target(numbers(), "remote"))
    assert remote.log == ["axpy on 0", "wait for 0"]


def gemv_and_weight(torch):
    gemv = setup_dispatcher(GemvConfig(data_type="fp16", weight_format="int8"))
    x = torch.ones(1, 256, dtype=torch.float16, device="cuda")
    gemv(gemv.pack(ones := torch.ones(64, 256, dtype=torch.int8, device="cuda")), x)
    torch.cuda.synchronize()
    gc.collect()  # Destroying an earlier test's graph would spoil a capture.
    return gemv, ones, x


def goes(reference):
    """The driver tells of a graph's end from a thread of its own."""
    for _ in range(20):
        gc.collect()
        if reference() is None:
            return True
        time.sleep(0.05)
    return False


def test_a_weight_dropped_under_a_gemv_on_a_side_stream(gpu_torch):
    torch = gpu_torch
    gemv, ones, x = gemv_and_weight(torch)
    zeros, side = np.zeros(ones.shape, np.int8), torch.cuda.Stream()
    weight = gemv.pack(ones.cpu().numpy())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        output = gemv(weight, x)
    reference = weakref.ref(weight.data)
    del weight
    others = [gemv.pack(zeros) for _ in range(4)]
    assert not side.query() and reference() is not None
    torch.cuda.synchronize()
    assert others and (output == 256).all() and goes(reference)


def test_a_weight_lives_as_long_as_its_graph(gpu_torch, cupy):
    torch = gpu_torch
    gemv, ones, x = gemv_and_weight(torch)
    weight, graph = gemv.pack(ones.cpu().numpy()), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)
        gemv(weight, x)
        graph.capture_begin()
        gc.collect()  # It asks after the call above, which must not spoil the capture.
        output = gemv(weight, x)
        graph.capture_end()
    reference = weakref.ref(weight.data)
    del weight
    torch.cuda.synchronize()
    gc.collect()
    others = [gemv.pack(np.zeros(ones.shape, np.int8)) for _ in range(4)]
    graph.replay()
    assert others and (output == 256).all() and reference() is not None
    del graph
    assert goes(reference)


def test_a_dlpack_temporary_whose_allocator_works_on_another_stream(axpy, gpu_torch):
    torch, add = gpu_torch, axpy()
    add(OnlyDLPack(torch.ones(6, 10, device="cuda")))
    with torch.cuda.stream(side := torch.cuda.Stream()):
        warm = [torch.full((6, 10), -1.0, device="cuda") for _ in range(9)]  # A first use may wait.
        del warm
        x = torch.ones(6, 10, device="cuda")
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)
    with torch.cuda.stream(side):
        output = add(OnlyDLPack(x))
        del x
        others = [torch.full((6, 10), -1.0, device="cuda") for _ in range(8)]
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert others and (to_host(output) == 1).all()


def test_an_output_dropped_under_its_consumers_work(axpy, gpu_torch, gpu_target):
    torch, add = gpu_torch, axpy()
    x = torch.ones(6, 10, device="cuda")
    seen = torch.zeros_like(x)
    output = add(OnlyDLPack(x))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        taken = torch.from_dlpack(output)
        torch.cuda._sleep(10**8)
        seen.copy_(taken)
    del taken, output
    others = [add(OnlyDLPack(x), scale=0.0) for _ in range(4)]
    get_device(gpu_target).synchronize_all()
    assert others and (seen == 1).all()


def test_the_scratch_memory_of_a_cupy_graph_goes_with_it(axpy, cupy):
    add, x, pool = axpy(), cupy.zeros((2**10, 2**10), np.float32), cupy.get_default_memory_pool()
    out = add(x.T)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        add(x.T, out=out)
        graph = stream.end_capture()
    gc.collect()
    with_graph = pool.used_bytes()
    del graph
    assert goes(lambda: None if pool.used_bytes() <= with_graph - x.nbytes else pool)
