import resource
import threading
from pathlib import Path

import numpy as np
import pytest

from dispatcher import (
    Dispatcher,
    FmhaKernelConfig,
    FmhaProblem,
    GemvConfig,
    InputError,
    Packed,
    ReduceConfig,
    RopeConfig,
    capture,
    setup_dispatcher,
    validate,
)
from dispatcher.validation.suite import Suite
from tests.core.conftest import remote, remote_cupy  # noqa: F401
from tests.support import on_target, planted

STORED = Path(__file__).parent / "data" / "capture-v1" / "suite.toml"
X = np.arange(40 * 24, dtype=np.float32).reshape(40, 24)
Q = np.random.default_rng(0).standard_normal((1, 3, 2, 64)).astype(np.float16)
WEIGHT = (np.arange(3 * 36) % 61).astype(np.uint8).reshape(3, 36)


@pytest.fixture
def scale():
    return setup_dispatcher({"op": "scale", "target": "lab:good"})


def program(target):
    """What the stored capture holds."""
    fmha = setup_dispatcher(FmhaKernelConfig(hdim_q=64), target)
    q = on_target(np.concatenate([Q, Q], -1).transpose(0, 2, 1, 3)[..., 64:], target)
    bias = on_target(np.broadcast_to(np.array([True, False, True]), (1, 2, 3, 3)), target)
    out = on_target(np.empty_like(Q).transpose(0, 2, 1, 3), target)
    fmha(q, q, q, FmhaProblem(1, 2, 2, 3, 3, 64, 64), np.float32(0.25), bias=bias, out=out)
    setup_dispatcher(RopeConfig(hdim=64), target, "portable").run(on_target(Q.copy(), target), inplace=True)
    gemv = setup_dispatcher(GemvConfig(weight_format="q4_0"), target)
    gemv(gemv.pack(WEIGHT), Q[0, 0, 0])


def assert_is_the_program(suite):
    fmha, rope, gemv = Suite(suite)
    given = fmha.inputs.laid_out(fmha.config, "emu:gfx942")
    assert given.keys() == {"q", "k", "v", "bias", "scale", "out"}
    assert np.array_equal(given["v"], Q.transpose(0, 2, 1, 3))
    assert (given["q"].strides, given["out"][0].strides) == ((1536, 256, 512, 2), (768, 128, 256, 2))
    assert (given["bias"].strides, given["bias"][0, 1, 2].tolist()) == ((0, 0, 0, 1), [True, False, True])
    assert given["scale"] == 0.25
    assert (rope.variant, rope.inputs.values["inplace"]) == ("portable", True)
    assert np.array_equal(rope.inputs.values["q"], Q)  # As it was before the call.
    assert isinstance(gemv.inputs.laid_out(gemv.config, "emu:gfx942")["weight"], Packed)
    assert np.array_equal(gemv.inputs.values["weight"], WEIGHT)


@pytest.mark.one_in(2)
def test_a_capture_keeps_what_matters_and_validates(target, tmp_path):
    with capture(tmp_path / "new" / "calls") as calls:
        program(target)
    assert (calls.cases, calls.left_out) == (3, {})
    assert_is_the_program(calls.suite)
    report = validate(calls.suite, target, require_all=True, workers=1)
    assert report.passed, report.summary


def test_a_capture_of_version_1_opens():
    assert_is_the_program(STORED)


def test_the_first_few_of_each_shape_are_kept_from_every_thread(scale, tmp_path):
    methods = Dispatcher.__call__, Dispatcher.run
    with capture(tmp_path / "outer", per_shape=2) as calls:
        with capture(tmp_path / "inner") as inner:
            for step in range(5):
                scale(X + step)
        (thread := threading.Thread(target=scale, args=[X[:7]])).start()
        thread.join()
        with pytest.raises(InputError):
            scale(X, nonesuch=1)
    scale(X[:9])

    assert (Dispatcher.__call__, Dispatcher.run) == methods
    suite = Suite(calls.suite)
    assert [(case.inputs.values["x"][0, 0], case.config.target) for case in suite] == [
        (0, None),
        (1, None),
        (0, None),
    ]
    assert (inner.cases, list(calls.left_out.values())) == (3, [3])
    assert suite.notes == str(calls).splitlines()[1:]
    assert "left out 3 calls of scale" in suite.notes[0]


def test_it_keeps_to_its_size_and_has_room_for_a_late_config(scale, tmp_path):
    limit = 6 * X.nbytes
    with pytest.warns(RuntimeWarning, match="of scale: no room"), capture(tmp_path, max_bytes=limit) as calls:
        for rows in range(40, 0, -1):
            scale(X[:rows])
        setup_dispatcher({"op": "scale", "factor": 3}, "lab:good")(X)
    assert calls.cases + calls.left_out.total() == 41
    assert 0.8 * limit < sum(path.stat().st_size for path in tmp_path.glob("call-*")) == calls.nbytes <= limit
    assert list(Suite(calls.suite))[-1].config.factor == 3


def test_calls_that_cannot_be_stored_are_named(remote_cupy, remote, tmp_path, cli):  # noqa: F811
    def doubled(x):
        return 2 * x

    unregistered = planted("rope/portable", "rope/rope.cpp", "kHeads", "kHeads")
    rope = setup_dispatcher(RopeConfig(hdim=64), "remote:0")
    rope.prepare(Q)
    with pytest.warns(RuntimeWarning) as warned, capture(tmp_path) as calls:
        setup_dispatcher(ReduceConfig(function=doubled), "emu:gfx942")(Q)
        setup_dispatcher(RopeConfig(hdim=64), "emu:gfx942", unregistered)(Q)
        remote_cupy.stream.ptr, remote.capturing = 7, {7}
        rope(remote_cupy.asarray(Q))

    assert not any(event.startswith("wait") for event in remote.log)
    assert list(calls.left_out.values()) == [1, 1, 1]
    refusal = cli("validate", calls.suite)
    for named in ("Python function doubled", "not registered", "while a graph was captured"):
        assert named in str(warned[0].message)
        assert named in refusal.stderr


def test_no_file_is_ever_replaced(scale, tmp_path):
    (tmp_path / "call-0001.safetensors").write_text("mine")
    (tmp_path / "call-0002.safetensors").symlink_to(tmp_path / "elsewhere")
    with capture(tmp_path):
        scale(X)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.exists()}
    assert files.keys() == {"call-0001.safetensors", "call-0003.safetensors", "suite.toml"}
    assert files["call-0001.safetensors"] == b"mine"

    for folder in (tmp_path, tmp_path / "call-0001.safetensors"):
        with pytest.raises(InputError, match="exists, and is never replaced"), capture(folder):
            scale(X)
    assert files == {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.exists()}


def test_a_capture_of_nothing_says_so_and_leaves_nothing(tmp_path):
    with pytest.warns(RuntimeWarning, match="no dispatcher was called"), capture(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


def test_the_suite_is_whole_at_every_moment_and_after_an_error(scale, tmp_path):
    with pytest.raises(KeyError), capture(tmp_path / 'a "b"\n[c]') as calls:
        scale(X)
        assert len(Suite(calls.suite)) == 1
        scale(X[:3])
        raise KeyError
    assert len(Suite(calls.suite)) == 2


def test_a_full_disk_costs_the_program_nothing(scale, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(RuntimeWarning, match="File too large"), capture(tmp_path, per_shape=99) as calls:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            outputs = [scale(x) for x in [X, *[X[:1]] * 20]]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert np.array_equal(outputs[0], 2 * X)
    assert 0 < len(Suite(calls.suite)) == len(list(tmp_path.glob("call-*"))) < 20


def test_run_gives_a_captured_tensor_its_shape_again(scale, tmp_path, cli):
    with capture(tmp_path):
        scale(np.broadcast_to(X[0], X.shape))
    (config := tmp_path / "scale.toml").write_text('op = "scale"')
    result = cli("run", config, "--inputs", tmp_path / "call-0001.safetensors", "--target=lab:good")
    assert result.exit_code == 0 and "x float32[40, 24]" in result.stdout
