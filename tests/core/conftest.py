import pytest

from dispatcher import setup_dispatcher
from dispatcher.core import program
from dispatcher.core.registry import registry
from tests.core import lab


@pytest.fixture
def axpy(monkeypatch):
    """Sets up dispatchers of the lab's op, which is registered for this test alone."""
    monkeypatch.delenv("DISPATCHER_TARGET", raising=False)
    monkeypatch.setitem(registry().ops, "axpy", lab.Axpy())
    for variant in lab.dispatcher_variants():
        monkeypatch.setitem(registry()._variants, f"variant axpy/{variant.name}", variant)
    return lambda target=None, variant=None, **fields: setup_dispatcher(
        lab.AxpyConfig(**fields), target, variant
    )


@pytest.fixture
def nothing_loaded(monkeypatch):
    monkeypatch.setattr(program, "_functions", {})
