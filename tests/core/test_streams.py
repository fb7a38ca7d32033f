"""What the core asks of a device with memory and streams of its own."""

import numpy as np
import pytest

from dispatcher import InputError, UnsupportedError
from tests.core.lab import LARGE, OnlyDLPack, numbers
from tests.support import on_target, to_host

VIEWS = {
    "dense": lambda: numbers(),
    "transposed": lambda: numbers(10, 6).T,
    "reversed": lambda: numbers()[::-1, ::-1],
    "sliced": lambda: numbers(12, 21)[::2, 1::2],
    "broadcast": lambda: np.broadcast_to(numbers(1)[:, ::-1], (6, 10)),
    "misaligned": lambda: numbers(1, 61)[0, 1:].reshape(6, 10),
}


@pytest.fixture
def logged(remote):
    def logged(call, *tensors, **operands):
        remote.log.clear()
        call(*tensors, **operands)
        return remote.log

    return logged


@pytest.mark.parametrize("view", VIEWS)
def test_views_on_the_host_and_on_the_device(axpy, remote, view):
    host = VIEWS[view]()
    for x in (host, on_target(host, "remote")):
        assert np.array_equal(to_host(axpy("remote").run(x, x, scale=2.0).output), 3 * host)


def test_a_sparse_view_is_gathered_before_it_is_fetched(remote, remote_cupy, logged):
    host = np.zeros((3, 2**22), np.float32)[:, :2]
    host[...] = numbers(3, 2)
    x = remote_cupy.asarray(host)
    assert logged(to_host, x) == ["strided_copy on 0"] and np.array_equal(to_host(x), numbers(3, 2))


def test_the_hot_path_is_one_launch_on_the_current_stream(axpy, remote_cupy, logged):
    add, x = axpy(), remote_cupy.asarray(numbers())
    for remote_cupy.stream.ptr in (7, 8):
        assert logged(add, x) == [f"axpy on {remote_cupy.stream.ptr}"]
    assert isinstance(add(x), remote_cupy.ndarray) and np.array_equal(add(x).host, numbers())


def test_with_host_arrays_it_waits(axpy, logged):
    assert logged(axpy("remote"), numbers()) == ["axpy on 0", "wait for 0"]


def test_an_empty_output_launches_nothing(axpy, remote_cupy, logged):
    assert logged(axpy().run, remote_cupy.asarray(numbers(0))) == []


def test_another_librarys_stream_is_waited_for_and_then_waits(axpy, remote, remote_cupy, logged):
    add, x, y = axpy(), remote_cupy.asarray(numbers()), on_target(numbers(), "remote")
    assert logged(add, x, y) == ["axpy on 0"]
    remote_cupy.stream.ptr = 7
    assert logged(add, x, y) == ["7 follows 0", "axpy on 7", "0 follows 7"]
    assert logged(add, y, x) == ["0 follows 7", "axpy on 0", "7 follows 0"]
    remote.capturing.add(7)
    assert logged(add, x, y) == ["axpy on 7"]


def test_a_dlpack_out_is_written_when_the_call_returns(axpy, remote, logged):
    x, out = on_target(numbers(), "remote"), on_target(numbers(), "remote")
    assert logged(axpy(), x, out=out) == ["axpy on 0", "wait for 0"]


def test_the_consumer_of_a_dlpack_output_waits_for_it(axpy, remote, logged):
    output = axpy()(on_target(numbers(), "remote"))
    assert logged(output.__dlpack__, stream=9) == ["9 follows 0"]
    assert logged(output.__dlpack__, stream=-1) == []


def test_a_miss_during_capture_names_prepare(axpy, remote, remote_cupy):
    add, small = axpy(), remote_cupy.asarray(numbers())
    large = remote_cupy.asarray(numbers(LARGE, 2).T)
    add(small)
    remote.capturing.add(0)
    add(remote_cupy.asarray(numbers(7)))  # A new shape, but no new kernel.
    with pytest.raises(UnsupportedError, match=r"call prepare\(\)"):
        add(large)
    with pytest.raises(UnsupportedError, match=r"run\(\) waits"):
        add.run(small)
    remote.capturing.clear()
    add.prepare(small)
    remote.capturing.add(0)
    assert np.array_equal(add(large).host, large.host)


def test_tensors_run_where_they_live(axpy, remote):
    first, second = (on_target(numbers(), f"remote:{index}") for index in (0, 1))
    assert [axpy(target).run(second).target for target in (None, "remote", "remote:1")] == ["remote:1"] * 3
    for target in ("remote:0", "emu:sm_80"):
        with pytest.raises(InputError, match=f"on remote:1, but the target is {target}"):
            axpy(target)(second)
    with pytest.raises(InputError, match="y is on remote:1 and x on remote:0"):
        axpy()(first, second)
    with pytest.raises(InputError, match="out is on the host and x on remote:0"):
        axpy()(first, out=numbers())
    with pytest.raises(InputError, match="y is on remote:0 and x on the host"):
        axpy()(numbers(), first)


def test_a_runtime_that_did_not_survive_a_fork(axpy, remote_cupy, monkeypatch):
    def broken(_):
        raise RuntimeError("cudaErrorInitializationError")

    x = remote_cupy.asarray(numbers())
    monkeypatch.setattr(remote_cupy.ndarray, "__dlpack_device__", broken)
    for tensor in (x, OnlyDLPack(x)):
        with pytest.raises(UnsupportedError, match=r"cudaErrorInitializationError.*'spawn'"):
            axpy()(tensor)


def test_host_arrays_follow_a_packed_weight(axpy, remote):
    result = axpy().run(axpy("remote:1").pack(numbers()), numbers())
    assert result.target == "remote:1" and np.array_equal(result.output, 2 * numbers())


def test_the_rates_follow_from_the_time(axpy, remote):
    result = axpy("remote").run(numbers())
    assert (result.time_ms, result.emulated, result.arch) == (0.5, False, "sm_80")
    assert (result.tflops, result.gbps) == pytest.approx((120 / 0.5e-3 / 1e12, 720 / 0.5e-3 / 1e9))
