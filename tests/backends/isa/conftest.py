import pytest
from dispatcher_isa.device import IsaDevice

from dispatcher.core.plugins.registry import registry
from dispatcher.plugin import get_architecture
from tests.backends.hip.conftest import _hiprtc  # noqa: F401  (finds hiprtc 6.3, or skips)
from tests.backends.isa.tampering import Tampering
from tests.support import gpu_problem, lacking


@pytest.fixture(autouse=True, scope="session")
def _disassembler():
    if problem := gpu_problem("isa"):
        lacking("disassembler", problem)


@pytest.fixture
def isa(monkeypatch):
    """Gives the target of a new device with that compiler. `edit` changes clang's assembly."""

    def target(arch, compiler="clang", edit=None):
        monkeypatch.setenv("DISPATCHER_HIP_COMPILER", compiler)
        device = IsaDevice(get_architecture(arch))
        if edit:
            device.compiler = Tampering(device.compiler, arch, edit)
        monkeypatch.setitem(registry().backend("isa")._devices, arch, device)
        return device.target

    return target
