import os

import pytest

from tests.backends.hip.toolchains import FIVE
from tests.conftest import GPU
from tests.support import gpu_problem, lacking

# `make test-isa` sets it, once for each compiler. hiprtc 6.3 lacks gfx950.
ARCHITECTURES = os.environ.get("DISPATCHER_TEST_ISA_ARCHITECTURES", "").split()


def targets(*usual):
    """Those named, and a GPU. In the sweep, every AMD architecture's machine code instead."""
    assert set(ARCHITECTURES) <= set(FIVE)
    return pytest.mark.parametrize("target", [f"isa:{name}" for name in ARCHITECTURES] or [*usual, GPU])


@pytest.fixture(autouse=True)
def _disassembler(request):
    target = getattr(request.node, "callspec", None) and request.node.callspec.params.get("target")
    if str(target).startswith("isa") and (problem := gpu_problem("isa")):
        lacking("disassembler", problem)
