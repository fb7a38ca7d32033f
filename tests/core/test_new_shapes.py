"""A dispatcher that has seen other sizes does just what a new one would. Nothing is compiled or run."""

import gc
import random
from types import SimpleNamespace

import numpy as np
import pytest

from dispatcher import DispatcherError, InputError, setup_dispatcher
from dispatcher.core.call import dispatcher as dispatcher_module
from dispatcher.core.compile import loaded, program
from dispatcher.core.plugins.registry import registry
from dispatcher.core.tensors.dlpack import DLPackTensor
from dispatcher.plugin import ARCHITECTURES, Option, Output, TensorSpec
from dispatcher.testing.trials import options_of, trials
from tests.core.lab import Axpy, Dense, numbers

EXTENTS = (0, 1, 2, 8, 33, 64, 200, 1000, 4096, 70_001)
BACKWARD = [pytest.param(name, marks=pytest.mark.sweep) for name in ("fmha_bwd", "reduce_bwd")]


@pytest.fixture
def launches(remote, monkeypatch):
    """Those of `remote`, which has no memory here, and hands out the same addresses after each `clear`."""
    log = []

    def allocate(nbytes, stream):
        log.append(nbytes)
        return SimpleNamespace(ptr=len(log) << 40)

    def launcher(function, launch):
        return lambda params, stream: log.append((launch.kernel.key, launch.grid, params))

    def encode_tensor_map(tensor_map, ptr):
        log.append((tensor_map.tensor.shape, tensor_map.tensor.strides, tensor_map.box, ptr))
        return bytes(128)

    for method in (allocate, launcher, encode_tensor_map):
        monkeypatch.setattr(remote, method.__name__, method)
    monkeypatch.setattr(
        program, "functions_of", lambda _, kernels, __: [loaded.Loaded(0, "", ())] * len(kernels)
    )
    return log


def outcome(call, inputs, launches):
    launches.clear()
    try:
        outputs = call(**inputs)
    except DispatcherError as error:
        return repr(error)
    return [each.shape for each in (outputs if isinstance(outputs, tuple) else [outputs])], launches.copy()


def variations(inputs, rng, device):
    """The call as it is; then with each of its extents changed in turn; then with odd views."""
    yield resized(inputs, {}, rng, device)
    for old in sorted({n for x in inputs.values() for n in getattr(x, "shape", ())}):
        new = rng.choice(EXTENTS)
        yield resized(inputs, {old: new, old + 1: new + 1}, rng, device)  # Offsets have one more.
    for odd in (0.3, 1):
        yield resized(inputs, {}, rng, device, odd)


def resized(inputs, extents, rng, device, odd=0):
    given = {}
    for place, (name, x) in enumerate(inputs.items()):
        if isinstance(x, np.ndarray):
            shape, is_odd = tuple(extents.get(n, n) for n in x.shape), rng.random() < odd
            order = rng.sample(range(x.ndim), x.ndim) if is_odd else range(x.ndim)
            whole = TensorSpec.dense("", [shape[axis] for axis in order], x.dtype)
            step = 1 + (is_odd and (x.ndim == 1 or rng.random() < 0.3))
            strides = tuple(step * whole.strides[order.index(axis)] for axis in range(x.ndim))
            x = DLPackTensor(None, (place + 1) << 50, whole.view(shape, strides), device)
        elif type(x) in (int, float) and rng.random() < 0.3:
            x += x // 2 if type(x) is int else x / 8
        given[name] = x
    return given


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("gfx942", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", ["fmha", "gemv", "kv_append", "reduce", "rope", *BACKWARD])
def test_earlier_sizes_leave_no_trace(remote, launches, monkeypatch, name, arch):
    monkeypatch.setattr(remote, "arch", ARCHITECTURES[arch])
    op, rng, served = registry().op(name), random.Random(0), 0
    config = {"op": name} | ({"function": "rmsnorm"} if "reduce" in name else {})
    for option in options_of(op):
        for trial in trials(option, [Option("", config, rng.choice(op.typical_sizes))], remote):
            for inputs in variations(trial.inputs, rng, remote):
                trial.dispatcher._bindings.clear()
                got, fresh = (
                    outcome(trial.dispatcher, inputs, launches),
                    setup_dispatcher(trial.dispatcher.config),
                )
                assert got == outcome(fresh, inputs, launches), (option.name, str(trial))
                served += not isinstance(got, str)
    assert served > 20


def test_what_sizes_do_not_change_is_worked_out_once_for_each_kind(axpy):
    seen = []

    def note(call):
        seen.append(call.arguments["x"].shape)

    class Remembering(Dense):
        def plan(self, call, arch):
            call.for_any_sizes(note)
            return super().plan(call, arch)

    add = axpy("emu:sm_80", Remembering())
    for rows in (1, 2, 3):
        x = numbers(rows)
        assert np.array_equal(add(x), x) and np.array_equal(add(x, x), 2 * x)
    assert seen == [(1, 10)] * 2
    with pytest.raises(InputError, match=r"y has shape \(5, 10\); expected \[4, 10\]"):
        add(numbers(4), numbers(5))


def test_sizes_may_choose_which_tensor_is_written(axpy, monkeypatch):
    def outputs(self, config, problem):
        return {"sum": Output(problem[0].shape, problem[0].dtype, "x" if problem[0].shape[0] > 2 else None)}

    monkeypatch.setattr(Axpy, "outputs", outputs)
    add = axpy("emu:sm_80")
    for rows in (2, 3, 1):
        x = numbers(rows)
        assert (add(x, scale=2.0) is x) == (rows > 2)


def test_new_shapes_for_ever_leave_the_garbage_collector_nothing(remote, launches, monkeypatch):
    """A full collection would stall a server for a tenth of a second."""
    monkeypatch.setattr(remote, "arch", ARCHITECTURES["sm_90"])
    monkeypatch.setattr(dispatcher_module, "_REMEMBERED_SIGNATURES", 8)
    fmha = setup_dispatcher({"op": "fmha", "hdim_q": 64})

    def step(keys):
        q, k = (TensorSpec.dense("", (1, 2, n, 64), np.dtype("f2")) for n in (1, keys))
        fmha(*(DLPackTensor(None, 2**50, spec, remote) for spec in (q, k, k)), scale=1 / keys)
        launches.clear()

    for keys in range(5000, 5020):
        step(keys)
    gc.collect()
    collections = [each["collections"] for each in gc.get_stats()]
    for keys in range(5020, 5520):
        step(keys)
    assert [each["collections"] for each in gc.get_stats()][1:] == collections[1:]
    assert gc.collect() < 100
