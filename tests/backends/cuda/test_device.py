"""The device itself, on a real GPU."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from dispatcher import FmhaKernelConfig, InputError, LaunchError, setup_dispatcher
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import get_device
from dispatcher.plugin import Launch, compile_cached, copy_kernel
from tests.support import to_host


@pytest.fixture
def device(cupy):
    return get_device("cuda")


def test_status_and_names(device):
    status = registry().backend("cuda").status()
    assert status.devices[0] is device is get_device("cuda:0") and status.problem is None
    assert status.compilers[0].startswith("NVRTC") and device.details["driver"].startswith("CUDA")
    with pytest.raises(InputError, match="there is no cuda:99"):
        get_device("cuda:99")


def test_a_thread_with_no_context_is_left_with_none(device, cupy):
    data, back, contexts = np.arange(256, dtype=np.uint8), np.zeros(256, np.uint8), []
    allocation = device.allocate(256, 0)

    def work():
        device.upload(allocation.ptr, data, 0)
        device.download(back, allocation.ptr, 0)
        contexts.append(cupy.cuda.driver.ctxGetCurrent())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert contexts == [0] and np.array_equal(back, data)


def test_released_memory_is_reused_on_its_own_stream_only(device, cupy):
    first, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    ptr = device.allocate(3 * 2**20, first.ptr).ptr
    assert ptr % 256 == 0
    assert all(device.allocate(3 * 2**20, other).ptr != ptr for other in (second.ptr, 0))
    assert device.allocate(3 * 2**20, first.ptr).ptr == ptr


@pytest.mark.parametrize("early_start", [False, True])
def test_a_refused_launch_is_named(device, early_start):
    kernel = copy_kernel(4)
    function = device.load(kernel, compile_cached(device.compiler, kernel.source(device.arch)))
    launch = Launch(replace(kernel, threads=2048), (1, 1, 1), {}, early_start)
    with pytest.raises(LaunchError, match="cuda:0 cannot launch strided_copy"):
        device.launcher(function, launch)(bytes(kernel.layout.size), 0)
    device.synchronize(0)


def test_split_keys_in_a_cupy_graph_and_on_several_streams(cupy):
    fmha = setup_dispatcher(FmhaKernelConfig(hdim_q=64))
    rng = np.random.default_rng(0)
    hosts = [[rng.standard_normal((1, 2, n, 64)).astype(np.float16) for n in (1, 512, 512)] for _ in range(3)]
    inputs = [[cupy.asarray(array) for array in host] for host in hosts]
    expected = [to_host(fmha.run(*own, num_splits=4).output) for own in inputs]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in inputs]
    with streams[0]:
        streams[0].begin_capture()
        captured = fmha(*inputs[0], num_splits=4)
        graph = streams[0].end_capture()
    outputs, replaying = [], cupy.cuda.Stream(non_blocking=True)
    for _ in range(30):
        graph.launch(replaying)
        for stream, own, right in zip(streams, inputs[::-1], expected[::-1], strict=True):
            with stream:
                outputs.append((fmha(*own, num_splits=4), right))
    cupy.cuda.runtime.deviceSynchronize()
    assert all(np.array_equal(out.get(), right) for out, right in [*outputs, (captured, expected[0])])
