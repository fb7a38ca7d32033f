import pytest

from dispatcher import register_plugin
from dispatcher.core.plugins import registry
from tests.cli.conftest import cli  # noqa: F401
from tests.validation import lab


@pytest.fixture(scope="module", autouse=True)
def lab_plugin():
    """The lab plugin, in a registry that no other test sees."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_registry", None)
        patch.delenv("DISPATCHER_TARGET", raising=False)
        register_plugin(lab)
        yield


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_LOG", str(tmp_path / "log"))
    return tmp_path / "log"
