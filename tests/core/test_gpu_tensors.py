"""Tensors of each library on a real GPU, and the order of work across their streams."""

import ml_dtypes
import numpy as np
import pytest

from dispatcher import InputError
from tests.core.lab import OnlyDLPack, numbers
from tests.support import on_target, to_host

LIBRARIES = ["torch", "cupy", "dlpack"]


@pytest.fixture
def make(gpu_torch, cupy):
    """Gives a tensor of that library, and PyTorch's view of the same memory."""

    def make(library, array):
        tensor = gpu_torch.from_numpy(array).cuda()
        gpu_torch.cuda.synchronize()
        wrap = {"torch": lambda same: same, "cupy": cupy.from_dlpack, "dlpack": OnlyDLPack}[library]
        return wrap(tensor), tensor

    return make


def stall(torch):
    """Holds up the current stream for some 50 ms."""
    torch.cuda._sleep(10**8)


@pytest.mark.parametrize("second", LIBRARIES)
@pytest.mark.parametrize("first", LIBRARIES)
def test_the_output_is_of_the_first_inputs_kind(axpy, make, gpu_torch, first, second):
    x, y = make(first, numbers())[0], make(second, numbers())[0]
    result = axpy().run(x, y, scale=2.0)
    assert (result.target, result.emulated, result.check.coverage) == ("cuda:0", False, 1)
    assert result.time_ms > 0 and result.gbps == pytest.approx(3 * 240 / result.time_ms / 1e6)
    for output in (result.output, axpy()(x, y, scale=2.0)):
        assert first == "dlpack" or type(output) is type(x)
        assert np.array_equal(gpu_torch.from_dlpack(output).cpu().numpy(), 3 * numbers())


@pytest.mark.parametrize("library", LIBRARIES)
def test_bf16(axpy, gpu_torch, cupy, library):
    x = gpu_torch.from_numpy(numbers()).cuda().bfloat16()
    if library == "cupy":
        x = on_target(numbers(dtype=ml_dtypes.bfloat16), "cuda")
    output = axpy(data_type="bf16").run(OnlyDLPack(x) if library == "dlpack" else x, scale=2.0).output
    if library == "dlpack":
        output = gpu_torch.from_dlpack(output)
    assert output.dtype == x.dtype and np.array_equal(to_host(output), 2 * numbers())


def test_host_arrays_go_to_the_gpu_and_come_back(axpy, gpu_target):
    x, out = numbers()[::-1, ::2], np.zeros((6, 10), np.float32)
    result = axpy().run(x, np.broadcast_to(np.float32(1), x.shape), out=out[:, 1::2])
    assert result.target.startswith(gpu_target) and np.array_equal(out[:, 1::2], x + 1)
    assert not out[:, ::2].any() and np.array_equal(axpy()(x), x)


def test_device_tensors_against_the_host_or_the_target(axpy, make):
    x = make("torch", numbers())[0]
    with pytest.raises(InputError, match="y is on the host and x on cuda:0"):
        axpy()(x, numbers())
    with pytest.raises(InputError, match="y is on cuda:0 and x on the host"):
        axpy()(numbers(), x)
    with pytest.raises(InputError, match="on cuda:0, but the target is emu:sm_80"):
        axpy("emu:sm_80")(x)


def test_one_memory_under_two_libraries_still_overlaps(axpy, make):
    x, same = make("cupy", numbers())
    with pytest.raises(InputError, match="overlaps x"):
        axpy()(x, out=same)


@pytest.mark.parametrize("library", ["torch", "dlpack"])
@pytest.mark.parametrize("lead", LIBRARIES)
def test_an_input_still_being_filled_on_another_stream(axpy, make, gpu_torch, cupy, lead, library):
    torch, add = gpu_torch, axpy()
    (x, _), (y, filling) = make(lead, numbers()), make(library, np.zeros((6, 10), np.float32))
    source = make("torch", numbers())[0]
    stall(torch)
    add(x, y)  # Loading a kernel would wait for every stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        stall(torch)
        filling.copy_(source)
        output = add(x, y)
        torch.cuda.synchronize()
    assert np.array_equal(to_host(output), 2 * numbers())


@pytest.mark.parametrize("library", ["torch", "dlpack"])
def test_another_librarys_out_is_ready_on_that_librarys_stream(axpy, make, gpu_torch, cupy, library):
    torch, add = gpu_torch, axpy()
    (x, _), (out, written) = make("cupy", numbers()), make(library, np.zeros((6, 10), np.float32))
    seen = torch.zeros_like(written)
    add(x, out=out, scale=0.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True) as ours:
        with torch.cuda.stream(torch.cuda.ExternalStream(ours.ptr)):
            stall(torch)
        add(x, out=out)
        seen.copy_(written)
        torch.cuda.synchronize()
    assert np.array_equal(to_host(seen), numbers())


def test_the_hot_path_does_not_wait(axpy, make, gpu_torch):
    x, add = make("torch", numbers())[0], axpy()
    with gpu_torch.cuda.stream(gpu_torch.cuda.Stream()):
        add(x)
        gpu_torch.cuda._sleep(10**9)
        output = add(x)
        assert not gpu_torch.cuda.current_stream().query()
        assert gpu_torch.equal(output, x)
