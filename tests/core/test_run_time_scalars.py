"""A scalar is a number or a tensor of no axes, on the host or the device, and a new value plans nothing."""

import numpy as np
import pytest

from dispatcher import InputError, UnsupportedError, setup_dispatcher
from dispatcher.core.call.samples import sample_inputs
from dispatcher.plugin import Kernel, PlanBuilder, Scalar
from tests.conftest import GPU
from tests.core.lab import Axpy, Dense, OnlyDLPack, numbers
from tests.support import on_target, to_host

ATTENTION = {"batch": 1, "nhead_q": 2, "nhead_k": 2, "seqlen_q": 9, "seqlen_k": 40}
OPERANDS = [
    ({"op": "fmha", "hdim_q": 32}, ATTENTION | {"alibi_slopes": True}, "scale", (0.25, 0.5, 0.125), "f4"),
    ({"op": "fmha", "hdim_q": 32, "softcap": 3}, ATTENTION, "scale", (0.25, 0.5, 0.125), "f2"),
    ({"op": "gemv"}, {}, "input_scale", (0.25, 0, -0.5), "f4"),
    ({"op": "gemv"}, {"x_type": "int8"}, "input_zero_point", (0, 3, -7), "i4"),
    ({"op": "reduce", "function": "rmsnorm"}, {}, "eps", (0.25, 0, 9), "f8"),
]


def placed(inputs, target):
    return {name: on_target(x, target) if isinstance(x, np.ndarray) else x for name, x in inputs.items()}


@pytest.mark.parametrize("place", ["remote", GPU])
@pytest.mark.parametrize(("config", "sizes", "name", "values", "dtype"), OPERANDS)
def test_new_values_plan_nothing(remote, place, plans, config, sizes, name, values, dtype):
    op = setup_dispatcher(config, place)
    inputs = sample_inputs(op.config, sizes, 0)
    inputs = placed({key: x for key, x in inputs.items() if key != "weight_zero_point"}, place)
    on_host = (lambda x: x, np.dtype(dtype).type, lambda x: np.array(x, dtype))
    for forms, count in ((on_host, 1), ([lambda x: on_target(np.array(x, dtype), place)], 2)):
        for value in values:
            for form in forms:
                assert op.verify(op(**inputs | {name: form(value)}), **inputs | {name: value}).passed
        assert len(plans) == count
    assert op.run(**inputs | {name: forms[0](value)}).check.passed
    assert not op.verify(op(**inputs | {name: forms[0](values[0])}), **inputs | {name: values[1]}).passed


def test_a_scale_that_needs_another_kernel(plans):
    fmha = setup_dispatcher({"op": "fmha", "hdim_q": 32}, "emu:sm_80")
    inputs = sample_inputs(fmha.config, ATTENTION, 0)
    for scale in (0.25, -0.25, 0.5, -0.5, 0, 1e-7):
        assert fmha.verify(fmha(**inputs, scale=scale), **inputs, scale=scale).passed
    assert len(plans) == 2
    for wrong in (1e39, np.nan, np.array(np.inf), np.ones(1, np.float32), np.array(True), "1"):
        with pytest.raises(InputError, match=r"scale is .*; expected a finite number within"):
            fmha(**inputs, scale=wrong)


class Seeded(Dense):
    """Writes the 64 bits of `scale` to the first two elements."""

    takes_scalars = True

    def plan(self, call, arch):
        (kind, seed), builder = call.scalar("scale", "i64"), PlanBuilder()
        source = {"seed.cpp": "KD_KERNEL(seed) { *p.out = kd::read_scalar<kd::i64>(p.seed); }"}
        kernel = Kernel("seed.cpp", "seed", 32, {"seed": kind, "out": "kd::i64*"}, headers=source)
        builder.launch(kernel, 1, {"seed": seed, "out": call.outputs["sum"]})
        return builder.build()


@pytest.fixture
def seeded(axpy, monkeypatch):
    """The lab's op, whose `scale` is declared as a seed."""
    monkeypatch.setattr(Axpy, "scalars", lambda *_: {"scale": Scalar(-(2**63), 2**63 - 1, integer=True)})
    monkeypatch.setattr(Axpy, "problem", lambda _, __, given: (given["x"], given["scale"], None))
    return axpy


def test_a_plugins_seed_keeps_all_its_bits(seeded, remote, plans):
    op, x = seeded("remote", Seeded()), on_target(numbers(1, 2), "remote")
    for seed in (2**63 - 1, 2**63 - 2, -5, 0):
        for given in (seed, OnlyDLPack(np.array(seed)), on_target(np.array(seed), "remote")):
            assert to_host(op(x, None, given)).view(np.int64).item() == seed
    assert len(plans) == 2 and not any("wait" in line for line in remote.log)
    for wrong in (0.0, 2**63, False, on_target(np.array(1, np.float32), "remote")):
        with pytest.raises(InputError, match=r"scale is .*; expected an integer"):
            op(x, None, wrong)


def test_a_variant_that_reads_the_value_is_asked_for_each(seeded, remote, plans):
    add, x = seeded("remote"), on_target(numbers(), "remote")
    for scale in (2, 3, np.array(4), 2, 3, 4):
        assert np.array_equal(to_host(add(x, scale=scale)), scale * numbers())
    assert len(plans) == 3
    with pytest.raises(UnsupportedError, match="takes scale only from the host"):
        add(x, scale=on_target(np.array(2), "remote"))


def test_run_checks_a_scalar_on_the_device(remote):
    norm = setup_dispatcher({"op": "reduce", "function": "rmsnorm"}, "remote")
    inputs = placed(sample_inputs(norm.config, {}, 0) | {"eps": np.array(np.nan)}, "remote")
    with pytest.raises(InputError, match="eps is float nan"):
        norm.run(**inputs)


def test_the_two_zeros_differ():
    op, x = setup_dispatcher({"op": "reduce", "function": lambda x, a: x * a}, "emu"), np.ones(4, np.float16)
    out = np.empty_like(x)
    assert [np.signbit(op(x, a, out=out)[0]) for a in (0.0, -0.0, 0, np.array(-0.0))] == [0, 1, 0, 1]
