"""Arguments, routing, `explain`, `prepare`, results and threads."""

import copy
import json
import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dispatcher import (
    DispatcherError,
    InputError,
    MismatchError,
    RopeConfig,
    UnsupportedError,
    setup_dispatcher,
)
from dispatcher.core.call import dispatcher as dispatcher_module
from dispatcher.core.compile import loaded, program
from dispatcher.core.plugins.registry import registry
from dispatcher.plugin import Output, Variant, get_architecture
from tests.core.lab import LARGE, Axpy, Dense, numbers

EMU = "emu:sm_80"


@pytest.mark.parametrize(
    ("tensors", "operands", "message"),
    [
        ((), {"y": numbers()}, "x is missing; axpy expects x"),
        ((None,), {}, "x is missing"),
        ((numbers(),), {"scael": 2}, "no argument 'scael'; did you mean 'scale'"),
        ((numbers(),), {"x": numbers()}, "got x twice"),
        ((numbers(),) * 5, {}, "got 5 arguments; expected at most 4: x, y, scale, inplace"),
        ((numbers(),), {"scale": math.nan}, "scale is float nan; expected a finite number"),
        ((numbers(),), {"scale": True}, "scale is bool True"),
        ((numbers(),), {"scale": [1]}, r"scale is list \[1\]"),
    ],
)
def test_wrong_arguments_through_every_door(axpy, tensors, operands, message):
    add = axpy(EMU)
    add(numbers(), scale=1)
    for call in (add, add.run, add.reference, add.explain, add.prepare):
        with pytest.raises(InputError, match=message):
            call(*tensors, **operands)


def test_an_op_whose_output_has_an_arguments_name_is_refused(axpy, monkeypatch):
    monkeypatch.setattr(Axpy, "outputs", lambda op, config, problem: {"x": Output((6, 10), problem[0].dtype)})
    with pytest.raises(DispatcherError, match="both an argument and an output 'x'"):
        axpy(EMU)(numbers())


def test_by_position_by_name_and_none(axpy):
    add, x, y = axpy(EMU), numbers(), 2 * numbers()
    assert np.array_equal(add(x, y, 3.0), 5 * x) and np.array_equal(add(y=x, x=y, scale=3.0), 7 * x)
    assert np.array_equal(add(x=x, y=y, scale=3.0), 5 * x) and np.array_equal(add(x, None, 3.0), 3 * x)


def test_an_operand_that_cannot_be_hashed(axpy):
    x = numbers()
    assert axpy(EMU)(x, scale=2.0, inplace=["yes"]) is x and np.array_equal(x, 2 * numbers())


def test_explain_says_why_each_other_variant_lost(axpy):
    told = axpy(EMU).explain(numbers(LARGE, 2).T)
    assert (told.target, told.arch, told.variant, told.scratch_bytes) == (EMU, "sm_80", "dense", 8 * LARGE)
    assert told.losers == {
        "elsewhere": "it needs nobody",
        "slow": "it can, but ranks 0 against 1 for this call",
    }
    assert [launch.partition(":")[0] for launch in told.launches] == ["strided_copy", "axpy"]
    assert "threads: 256" in told and "not elsewhere: it needs nobody" in str(told)
    assert axpy(EMU).explain().notes == {"threads": 64}


def test_equal_ranks_go_by_name_and_not_by_the_order_of_loading(axpy, monkeypatch):
    for name in ("zeta", "alpha"):
        monkeypatch.setitem(registry()._variants, f"variant axpy/{name}", Dense(name, rank=5))
    assert axpy(EMU).explain().variant == "alpha"


def test_a_forced_variant_runs_or_says_why_not(axpy):
    assert axpy(EMU, " Slow").run(numbers()).variant == "slow"
    assert axpy(EMU, "slow").explain().losers["dense"] == "slow was asked for"
    assert axpy(EMU, "elsewhere").explain().variant is None
    for call in (axpy(EMU, "elsewhere"), axpy(EMU, "elsewhere").prepare):
        with pytest.raises(UnsupportedError, match=r"no variant of axpy .*\n  elsewhere: it needs nobody"):
            call(numbers())
    with pytest.raises(InputError, match="no variant 'dens'; did you mean 'dense'"):
        axpy(EMU, "dens")
    with pytest.raises(InputError, match="dense is one of axpy; expected one of rope"):
        setup_dispatcher(RopeConfig(hdim=64), EMU, Dense())


def test_explain_compiles_nothing_and_after_prepare_nothing_does(axpy, monkeypatch, nothing_loaded):
    add = axpy(EMU)
    add.explain(numbers())
    assert not loaded._functions
    add.prepare()
    assert len(loaded._functions) == len(add.kernels("sm_80")) == 3
    monkeypatch.setattr(loaded, "compile_cached", None)
    for x in (numbers(), numbers(LARGE, 1), numbers().T):
        assert np.array_equal(add(x), x)


def test_by_default_a_variants_kernels_are_those_of_its_plan(axpy):
    class Plain(Dense):
        kernels = Variant.kernels

        def plan(self, call, arch):
            assert call.problem[0].size
            return super().plan(call, arch)

    add, arch = axpy(EMU, Plain()), get_architecture("gfx942")
    assert [kernel.entry for kernel in add.kernels(arch, numbers().T)] == ["strided_copy", "axpy"]
    assert add.kernels(arch, numbers(0)) == []


def test_kernels_names_what_is_no_architecture():
    with pytest.raises(InputError, match="unknown architecture 90"):
        setup_dispatcher(RopeConfig()).kernels(90)


def test_an_emulated_result(axpy):
    result = axpy(EMU).run(numbers())
    report = json.loads(json.dumps(result.to_json(), allow_nan=False))
    assert [report[name] for name in ("time_ms", "tflops", "gbps", "emulated")] == [None, None, None, True]
    assert math.isnan(result.time_ms) and report["check"]["worst_index"] == [0, 0] and result.scaled is None
    assert not hasattr(result, "lse") and axpy(EMU).run(numbers(), check="off").check is None


def test_dispatchers_and_errors_survive_pickling(axpy):
    add = axpy(EMU, "slow")
    add(numbers())
    for twin in (pickle.loads(pickle.dumps(add)), copy.deepcopy(add)):
        assert twin.run(numbers()).variant == "slow" and repr(twin) == repr(add)
    with pytest.raises(MismatchError) as caught:
        axpy(EMU, Dense(skipped=0)).run(numbers())
    assert pickle.loads(pickle.dumps(caught.value)).result.check.worst_index == (0, 0)


@pytest.mark.parametrize("where", [EMU, "remote"])
def test_threads_get_their_own_answers(axpy, remote, monkeypatch, nothing_loaded, where):
    monkeypatch.setattr(dispatcher_module, "_REMEMBERED_SIGNATURES", 3)
    monkeypatch.setattr(program, "_REMEMBERED_ADDRESSES", 2)
    axpy("emu:sm_80").prepare()
    loaded._functions.clear()
    add, interval = axpy(where), sys.getswitchinterval()

    def work(number):
        x = numbers(4, 2 + number % 5).T + number
        output = add.run(x, x).output if number % 8 == 0 else add(x, x)
        return np.array_equal(output, 2 * x)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            assert all(pool.map(work, range(300)))
    finally:
        sys.setswitchinterval(interval)
