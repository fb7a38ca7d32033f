import sys

import pytest

from dispatcher.core.call import kernel_binding
from dispatcher.core.compile import loaded
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import device_at
from tests.core.remote import RemoteBackend, mock_cupy


@pytest.fixture
def nothing_loaded(monkeypatch):
    monkeypatch.setattr(loaded, "_functions", {})


@pytest.fixture
def remote(monkeypatch):
    """The device `remote:0`; there is a `remote:1` too."""
    backend = RemoteBackend()
    monkeypatch.setitem(registry().backends, "remote", backend)
    yield backend.devices[0]
    device_at.cache_clear()


@pytest.fixture
def remote_cupy(monkeypatch, remote):
    monkeypatch.setitem(sys.modules, "cupy", mock_cupy(remote))
    return sys.modules["cupy"]


@pytest.fixture
def plans(monkeypatch):
    """The calls that have been planned."""
    calls, plan_of = [], kernel_binding.plan_of
    monkeypatch.setattr(kernel_binding, "plan_of", lambda *given: calls.append(given[1]) or plan_of(*given))
    return calls
