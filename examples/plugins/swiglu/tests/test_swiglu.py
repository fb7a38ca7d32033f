import numpy as np
import pytest
from dispatcher_swiglu import SwigluConfig

from dispatcher import setup_dispatcher
from dispatcher.testing import BackendConformance


@pytest.fixture(params=["emu:gfx942", "emu:sm_80"])
def target(request):
    return request.param


class TestSwiglu(BackendConformance):
    configs = ({"op": "swiglu", "data_type": "fp32"},)


@pytest.mark.parametrize("check", ["full", "sample"])
def test_known_values(target, check):
    swiglu = setup_dispatcher(SwigluConfig(data_type="fp32"), target=target)
    result = swiglu.run(np.float32([-200, -1, 0, 1, 200]), np.full(5, 2, np.float32), check=check)
    np.testing.assert_allclose(result.output, [0, -0.5378828, 0, 1.4621172, 400], rtol=1e-6)


def test_gradients(target):
    torch = pytest.importorskip("torch")
    from dispatcher.torch import Operator

    gate, up = (torch.linspace(-100, end, 12, requires_grad=True) for end in (10, 1))
    ours = Operator(SwigluConfig(data_type="fp32"), target)(gate, up)
    theirs = torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (gate, up)) for each in (ours, theirs)))
