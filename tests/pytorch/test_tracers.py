"""Whatever records PyTorch's operations sees an `Operator`'s call, and is refused a bare dispatcher's."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from dispatcher import InputError, ReduceConfig, setup_dispatcher
from dispatcher.torch import Operator


def exported(function, x):
    module = type("Wrapper", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
    return torch.export.export(module, (x,)).module()


def in_mode(function, x):
    with FlopCounterMode(display=False):
        return function(x)


TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "make_fx before dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "make_fx on fakes": lambda function, x: make_fx(function, tracing_mode="fake")(x),
    "jit": lambda function, x: torch.jit.trace(function, x, check_trace=False),
    "export": exported,
    "functionalize": lambda function, x: torch.func.functionalize(function),
    "a mode": lambda function, x: lambda x: in_mode(function, x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", [*TRACERS, "vmap"])
def test_a_bare_dispatcher_names_operator(axpy, tracer):
    add, x = axpy("emu:sm_80"), torch.ones(3, 5)
    add(x)  # A remembered plan must not let it by.
    trace = TRACERS.get(tracer, lambda function, x: lambda x: torch.vmap(function)(x[None]))
    for call in (lambda x: add(x), lambda x: add(x, out=x + 1), lambda x: add.run(x).output):
        with pytest.raises(InputError, match=r"use dispatcher\.torch\.Operator"):
            trace(call, x)(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_no_call_is_planned_from_the_sizes_of_a_jit_trace():
    softmax = setup_dispatcher(ReduceConfig(data_type="fp32", function="softmax"), "emu:sm_80")
    with pytest.raises(InputError, match=r"use dispatcher\.torch\.Operator"):
        torch.jit.trace(lambda x: softmax(x), torch.ones(2, 16))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_an_operator_is_recorded(axpy, tracer):
    add = Operator(axpy().config, "emu:sm_80")
    traced, x = TRACERS[tracer](lambda x: add(x, scale=2.0), torch.ones(3, 5)), torch.randn(3, 5)
    assert torch.equal(traced(x), 2 * x)


def test_a_tangent_in_any_role_is_refused(axpy):
    add, x = axpy("emu:sm_80"), torch.ones(3, 5)
    with forward_ad.dual_level():
        assert torch.equal(add(x, x), 2 * x) and torch.equal(Operator(add.config, "emu:sm_80")(x, x), 2 * x)
        dual = forward_ad.make_dual(x.clone(), x)
        for call in (lambda: add(dual, x), lambda: add.run(x, dual), lambda: add(x, out=dual)):
            with pytest.raises(InputError, match=r"forward-mode gradient.*Operator"):
                call()
    with pytest.raises(InputError, match="Operator"):
        torch.func.jvp(add, (x,), (x,))


def test_what_records_nothing_is_no_obstacle(axpy):
    add, x = axpy("emu:sm_80"), torch.ones(3, 5)

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: add(x, x))
        jvp = staticmethod(lambda ctx, tangent: 2 * tangent)

    with torch.device("cpu"):
        assert torch.equal(add(x, x), 2 * x)
    with forward_ad.dual_level():
        assert torch.equal(forward_ad.unpack_dual(Double.apply(forward_ad.make_dual(x, x))).tangent, 2 * x)
    compiled = torch.compile(lambda x: add(x + 1, scale=2.0) + 1, backend="aot_eager")
    assert [compiled(x * n)[0, 0].item() for n in (1, 2)] == [5, 7]
