"""Graph capture on a side stream, with PyTorch and with CuPy."""

import numpy as np
import pytest

from dispatcher import UnsupportedError
from tests.core.lab import LARGE, numbers


def test_pytorch_replays_follow_the_input(axpy, gpu_torch, nothing_loaded):
    torch, add = gpu_torch, axpy()
    x = torch.zeros(LARGE, 2, device="cuda")
    add.prepare(x[:1])  # Of another size, which takes another kernel.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = add(add(x.T, scale=2.0), x.T)
    for value in (1.0, 5.0):
        x.fill_(value)
        graph.replay()
        assert torch.equal(output, 3 * x.T)


def test_cupy_replays_follow_the_input_and_keep_their_scratch_memory(axpy, cupy, nothing_loaded):
    x, add = cupy.asarray(numbers()), axpy()
    add.prepare(x)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        output = add(x.T, scale=2.0)
        graph = stream.end_capture()
        bystanders = [cupy.asarray(numbers()) for _ in range(8)]  # They would get the scratch memory.
        for factor in (3, 5):
            x.set(factor * numbers())
            graph.launch(stream)
            assert np.array_equal(output.get(), 2 * factor * numbers().T)
        assert all(np.array_equal(array.get(), numbers()) for array in bystanders)


def test_a_pytorch_graph_may_hold_a_cupy_array(axpy, gpu_torch, cupy):
    torch, add = gpu_torch, axpy()
    x, y = torch.ones(6, 10, device="cuda"), cupy.asarray(numbers())
    add.prepare(x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = add(x, y)
    graph.replay()
    assert np.array_equal(output.cpu().numpy(), numbers() + 1)


def test_what_cannot_be_captured_is_refused_and_spoils_nothing(axpy, gpu_torch, nothing_loaded):
    torch, add = gpu_torch, axpy()
    small, large = torch.ones(2, 2, device="cuda"), torch.ones(LARGE, 2, device="cuda")
    add(small)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(UnsupportedError, match=r"call prepare\(\)"):
            add(large)
        with pytest.raises(UnsupportedError, match=r"run\(\) waits"):
            add.run(small)
        output = add(small, scale=4.0)
    graph.replay()
    assert output.tolist() == [[4, 4], [4, 4]] and torch.equal(add(large), large)
