"""The hip backend, through real hip-python and hiprtc, over the stand-in. test_standin.py runs this file."""

import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from dispatcher_hip import memory
from dispatcher_hip.backend import HipBackend
from safetensors.numpy import load_file

from dispatcher import (
    InputError,
    LaunchError,
    MismatchError,
    OutOfMemoryError,
    RopeConfig,
    UnsupportedError,
    setup_dispatcher,
)
from dispatcher.core.call.samples import sample_inputs
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import default_device, get_device
from dispatcher.plugin import Launch, compile_cached, copy_kernel
from tests.backends.hip.standin.model import MEMORY_BYTES, MS_PER_LAUNCH, Gpu, Status
from tests.backends.hip.standin.tensors import Foreign, mock_cupy, mock_torch
from tests.support import LAYER12, planted, to_host

ROPE = RopeConfig(data_type="fp16", hdim=64)
MIB = 2**20


def heads(seed):
    return np.random.default_rng(seed).standard_normal((1, 9, 2, 64)).astype(np.float16)


@pytest.fixture(scope="session")
def _torch(_model):
    return mock_torch(_model)


@pytest.fixture
def torch(_torch, hip, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", _torch)
    _torch.current_streams[:] = hip.new_stream(0), hip.new_stream(1)
    return _torch


@pytest.fixture
def fresh(hip):
    """Device 0 with an empty pool."""
    return HipBackend().device("0")


def test_the_intended_compiler_is_in_use(hip):
    assert get_device("hip").compiler.name == "hiprtc 7.2"


def test_devices(hip):
    status = registry().backend("hip").status()
    found = [(d.target, d.name, d.arch.name, d.arch.units, d.memory_bytes) for d in status.devices]
    assert found == [
        ("hip:0", "Stand-in CDNA", "gfx942", 304, MEMORY_BYTES),
        ("hip:1", "Stand-in RDNA", "gfx1100", 48, MEMORY_BYTES),
    ]
    first = status.devices[0]
    assert first.details["hip_runtime"] == "6.3.42134" and first.compiler.name.startswith("hiprtc")
    assert get_device("hip") is first and not first.emulated
    assert default_device() is first or default_device().target.startswith("cuda")


@pytest.mark.parametrize("name", ["2", "-1", "gfx942", "²"])
def test_a_wrong_device_name(hip, name):
    with pytest.raises(InputError, match="hip:0"):
        get_device(f"hip:{name}")


def test_a_processors_own_graphics_is_passed_over(hip, monkeypatch):
    monkeypatch.setattr(
        hip, "devices", [Gpu("Radeon Graphics", "gfx90c", 1, integrated=True), hip.devices[1]]
    )
    backend = HipBackend()
    assert [device.target for device in backend.status().devices] == ["hip:1"]
    assert backend.device(None).target == "hip:1" and not backend.status().left_out
    with pytest.raises(UnsupportedError, match=r"gfx90c.*gfx942"):
        backend.device("0")
    monkeypatch.setattr(hip, "devices", hip.devices[:1])
    status = HipBackend().status()
    assert not status.hardware_present and "gfx90c" in status.problem


def test_a_card_with_no_kernels_is_reported_and_is_no_reason_to_use_the_cpu(hip, monkeypatch):
    monkeypatch.setattr(hip, "devices", [Gpu("Radeon RX 5700", "gfx1010", 30), hip.devices[1]])
    (left_out,) = HipBackend().status().left_out
    assert left_out.startswith("hip:0 is Radeon RX 5700")
    monkeypatch.setattr(hip, "devices", hip.devices[:1])
    status = HipBackend().status()
    assert status.hardware_present and "gfx1010" in status.problem


def test_a_card_comes_before_a_processors_own_graphics(hip, monkeypatch):
    monkeypatch.setattr(hip, "devices", [Gpu("Radeon 780M", "gfx1103", 6, integrated=True), hip.devices[1]])
    backend = HipBackend()
    assert [device.target for device in backend.status().devices] == ["hip:1", "hip:0"]
    assert (backend.device(None).arch.name, backend.device("0").arch.name) == ("gfx1100", "gfx1103")


def test_no_device(hip):
    hip.failures["hipGetDeviceCount"] = Status.hipErrorNoDevice
    status = HipBackend().status()
    assert not status.devices and "hipErrorNoDevice" in status.problem and status.fix


@pytest.mark.parametrize(
    ("target", "config"),
    [
        ("hip:0", {"op": "fmha", "data_type": "fp16", "hdim_q": 64}),
        ("hip:1", {"op": "fmha", "data_type": "fp16", "hdim_q": 64}),
        ("hip:0", {"op": "gemv", "weight_format": "q4_0"}),
        ("hip:0", {"op": "reduce", "function": "rmsnorm"}),
        ("hip:1", ROPE),
    ],
)
def test_run_passes_the_check(hip, target, config):
    dispatcher = setup_dispatcher(config, target)
    inputs = sample_inputs(dispatcher.config, {}, 0)
    result = dispatcher.run(**inputs, check="full")
    assert result.check.passed and result.target == target and not result.emulated
    assert result.time_ms == MS_PER_LAUNCH * len(dispatcher.explain(**inputs).launches)


def test_attention_on_a_real_layer(hip):
    layer = load_file(LAYER12)
    fmha = setup_dispatcher({"op": "fmha", "data_type": "bf16", "hdim_q": 64, "mask": "causal"}, "hip:0")
    result = fmha.run(layer["q"], layer["k"], layer["v"], check="full")
    own = layer["attn_out"].astype(np.float64)
    assert result.check.passed and np.linalg.norm(
        result.output.astype(np.float64) - own
    ) < 5e-3 * np.linalg.norm(own)


def test_it_is_the_machine_code_that_runs(hip):
    """The emulator, which runs the source, never sees this branch of it."""
    faulty = planted("gemv/dot", "arch/quantized.h", "sdot4(a, b, sum, false)", "sdot4(a, a, sum, false)")
    gemv = setup_dispatcher({"op": "gemv", "weight_format": "int8"}, "hip:0", faulty)
    with pytest.raises(MismatchError):
        gemv.run(**sample_inputs(gemv.config, {}, 0))


def test_repeated_calls_reuse_their_memory_and_kernels(hip):
    rope = setup_dispatcher(ROPE, "hip:0")
    rope.run(heads(0))
    hip.calls.clear()
    for seed in range(3):
        rope.run(heads(seed))
    assert not {"hipMalloc", "hipFree", "hipModuleLoadData"} & set(hip.calls)


def test_tensors_on_device_1_run_there_and_device_0_stays_current(hip):
    result = setup_dispatcher(ROPE).run(Foreign(hip, heads(0), 1))
    assert (result.target, result.arch) == ("hip:1", "gfx1100")
    assert result.output.__dlpack_device__() == (10, 1)
    assert "hipSetDevice" in hip.calls and hip.thread.device == 0


def test_tensors_on_two_devices_or_against_the_target(hip):
    q, k = Foreign(hip, heads(0), 0), Foreign(hip, heads(1), 1)
    with pytest.raises(InputError, match="k is on hip:1 and q on hip:0"):
        setup_dispatcher(ROPE)(q, k)
    with pytest.raises(InputError, match="on hip:1, but the target is hip:0"):
        setup_dispatcher(ROPE, "hip:0")(k)
    assert "hipModuleLaunchKernel" not in hip.calls


def test_an_input_still_being_filled_on_another_stream(hip):
    rope = setup_dispatcher(ROPE)
    output = rope(Foreign(hip, heads(3), 0))
    assert rope.verify(to_host(output), heads(3)).passed


@pytest.mark.parametrize("index", [0, 1])
def test_pytorch_tensors_are_used_in_place_on_the_current_stream(hip, torch, index):
    rope, q = setup_dispatcher(ROPE), torch.tensor(heads(0), index)
    rope.prepare(q)
    hip.calls.clear()
    output = rope(q)
    assert set(hip.calls) <= {"hipGetDevice", "hipSetDevice", "hipModuleLaunchKernel"}
    assert isinstance(output, torch.Tensor) and output.device.index == index
    assert np.isnan(output.numpy()).all(), "the hot path waited"
    hip.stream(torch.current_streams[index]).finish()
    assert rope.verify(output.numpy(), heads(0)).passed
    assert rope.run(q).target == f"hip:{index}"


def test_a_captured_call_follows_a_changed_input(hip, torch):
    rope, q, stream = setup_dispatcher(ROPE), torch.tensor(heads(0), 0), torch.current_streams[0]
    rope.prepare(q)
    with hip.capture(stream) as graph:
        output = rope(q)
        with pytest.raises(UnsupportedError, match="prepare"):
            setup_dispatcher(RopeConfig(data_type="fp16", hdim=64, style="half"))(q)
    for seed in (1, 2):
        q.fill(heads(seed))
        hip.replay(graph, stream)
        hip.finish()
        assert rope.verify(output.numpy(), heads(seed)).passed


def test_a_cupy_array_beside_a_pytorch_tensor_is_waited_for_on_the_device(hip, torch, monkeypatch):
    ours, theirs = torch.current_streams[0], hip.new_stream(0)
    monkeypatch.setitem(sys.modules, "cupy", cupy := mock_cupy(hip, theirs))
    rope, q, k = setup_dispatcher(ROPE), torch.tensor(heads(0), 0), cupy.ndarray(heads(1).shape, np.float16)
    rope.prepare(q, k)
    k.fill(heads(1), theirs)
    hip.calls.clear()
    outputs = rope(q, k)
    assert "hipStreamSynchronize" not in hip.calls
    hip.stream(ours).finish()
    assert rope.verify(tuple(output.numpy() for output in outputs), heads(0), heads(1)).passed
    with hip.capture(ours, theirs) as graph:
        rope(q, k)
    assert len(graph.work) == 1
    assert rope.run(k).target == "hip:0"


def test_one_stream_follows_another_and_the_host_does_not_wait(hip, fresh):
    leader, stream, done = hip.new_stream(0), hip.new_stream(0), []
    hip.stream(leader).queue(lambda: done.append("leader"))
    fresh.follow(stream, leader)
    hip.stream(leader).queue(lambda: done.append("later"))
    hip.stream(stream).queue(lambda: done.append("follower"))
    assert not done
    fresh.synchronize(stream)
    assert done == ["leader", "follower"]
    with hip.capture(leader, stream):
        fresh.follow(stream, leader)


def test_a_wait_for_the_device_covers_all_its_streams(hip):
    done = []
    for index in (0, 1):
        hip.stream(hip.new_stream(index)).queue(lambda index=index: done.append(index))
    get_device("hip:1").synchronize_all()
    assert done == [1]


def test_a_mark_neither_waits_nor_disturbs_a_capture(hip, fresh):
    stream, other = hip.new_stream(0), hip.new_stream(0)
    ended = fresh.mark(stream)
    assert not ended()
    fresh.synchronize(stream)
    with hip.capture(stream):
        assert not ended()
    hip.failures["hipEventQuery"] = Status.hipErrorStreamCaptureUnsupported
    assert not ended()
    with hip.capture(other):
        assert ended()


def test_a_fault_in_a_kernel_is_an_error_even_where_core_dumps_are_on(hip):
    before = resource.getrlimit(resource.RLIMIT_CORE)
    allowed = (before[1], before[1])
    wild = planted(
        "rope/portable", "rope/rope.cpp", "KD_KERNEL(rope) {", "KD_KERNEL(rope) { *(volatile int*)64 = 0;"
    )
    resource.setrlimit(resource.RLIMIT_CORE, allowed)
    try:
        with pytest.raises(LaunchError, match="hipErrorIllegalAddress"):
            setup_dispatcher(ROPE, "hip:0", wild).run(heads(0))
        assert resource.getrlimit(resource.RLIMIT_CORE) == allowed
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, before)
        hip.fault = None


def test_threads_on_both_devices(hip):
    dispatchers = [setup_dispatcher(ROPE, f"hip:{index}") for index in range(2)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda seed: dispatchers[seed % 2](heads(seed)), range(16)))
    assert all(dispatchers[0].verify(output, heads(seed)).passed for seed, output in enumerate(outputs))


@pytest.mark.parametrize(
    "call",
    ["hipMemcpyAsync", "hipStreamSynchronize", "hipModuleLaunchKernel", "hipSetDevice", "hipGetDevice"]
    + [f"hipEvent{step}" for step in ("CreateWithFlags", "Record", "Synchronize", "ElapsedTime")],
)
def test_a_failing_call_is_named_with_the_runtimes_message(hip, call):
    rope = setup_dispatcher(ROPE, "hip:1")
    rope.run(heads(0))
    hip.failures[call] = Status.hipErrorIllegalAddress
    with pytest.raises(
        LaunchError, match=rf"{call} failed: the runtime's words for 700 \(hipErrorIllegalAddress"
    ):
        rope.run(heads(0))
    assert rope.run(heads(1)).check.passed


def test_a_code_object_for_another_architecture(hip, fresh):
    kernel = copy_kernel(2, fill=True)
    binary = compile_cached(fresh.compiler, kernel.source(fresh.arch))
    with pytest.raises(LaunchError, match=r"hipModuleLoadData failed.*hipErrorNoBinaryForGpu"):
        get_device("hip:1").load(kernel, binary)


@pytest.mark.parametrize(
    ("rule", "threads", "missing_bytes", "stream_of"),
    [("size of the arguments", 256, 8, 0), ("block", 128, 0, 0), ("device", 256, 0, 1)],
)
def test_the_stand_in_refuses_a_wrong_launch(hip, fresh, rule, threads, missing_bytes, stream_of):
    kernel = copy_kernel(2, fill=True)
    function = fresh.load(kernel, compile_cached(fresh.compiler, kernel.source(fresh.arch)))
    launcher = fresh.launcher(function, Launch(replace(kernel, threads=threads), (1, 1, 1), {}))
    with pytest.raises(LaunchError, match="hipModuleLaunchKernel"):
        launcher(bytes(kernel.layout.size - missing_bytes), hip.new_stream(stream_of))
    assert f"strided_copy: the {rule}\n" in hip.misuses.pop()


def test_released_memory_is_reused_on_its_own_stream_only(hip, fresh):
    ours, other = hip.new_stream(0), hip.new_stream(0)
    ptr = fresh.allocate(1000, ours).ptr
    assert ptr % 256 == 0 and fresh.allocate(1000, other).ptr != ptr
    held = fresh.allocate(1001, ours)
    assert held.ptr == ptr and fresh.allocate(1001, ours).ptr != ptr


def test_memory_of_a_capture_stays_the_graphs(hip, fresh, monkeypatch):
    stream = hip.new_stream(0)
    before = fresh.allocate(MIB, stream).ptr
    with hip.capture(stream):
        captured = fresh.allocate(MIB, stream).ptr
        assert captured != before and fresh.allocate(MIB, stream).ptr == captured
    with hip.capture(stream):
        assert fresh.allocate(MIB, stream).ptr != captured
    assert fresh.allocate(MIB, stream).ptr == before
    monkeypatch.setattr(memory, "IDLE_LIMIT", 0)
    fresh.allocate(1, stream)
    assert captured in hip.memory.live and before not in hip.memory.live


def test_idle_memory_is_freed_before_the_device_runs_out(hip, fresh):
    for size in range(20, 30, 2):
        block = fresh.allocate(size * MIB, 0)
    assert "hipFree" in hip.calls and block.ptr in hip.memory.live
    with pytest.raises(OutOfMemoryError, match=r"hipMalloc failed.*hipErrorOutOfMemory"):
        fresh.allocate(MEMORY_BYTES, 0)
