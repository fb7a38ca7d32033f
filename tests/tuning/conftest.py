from functools import partial

import pytest
from typer.testing import CliRunner

from dispatcher.cli.app import app
from dispatcher.core.call.winners import stored_winners
from dispatcher.core.plugins.targets import get_device
from dispatcher.tuning.climb import TuneRequest
from tests.tuning.fakes import TARGET, FakeJob


@pytest.fixture
def file(tmp_path, monkeypatch):
    """Where this test's winners are."""
    monkeypatch.setenv("DISPATCHER_TUNING", str(tmp_path / "winners" / "tuning.json"))
    yield tmp_path / "winners" / "tuning.json"
    stored_winners.cache_clear()
    vars(get_device(TARGET)).pop("launcher", None)


@pytest.fixture
def invoke(file):
    def invoke(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        stored_winners.cache_clear()  # What follows stands for a later process.
        return result

    return invoke


@pytest.fixture
def faked(monkeypatch):
    for module in ("tuning", "card_report"):
        monkeypatch.setattr(f"dispatcher.cli.{module}.TuneRequest", partial(TuneRequest, job_type=FakeJob))
    monkeypatch.setattr("dispatcher.tuning.climb.usable_cores", lambda: 2)
    from dispatcher.bench.trials import trials_of

    trials_of.cache_clear()


@pytest.fixture
def tune(invoke, faked):
    return lambda *arguments: invoke("tune", *arguments, "--seconds", 1e-6)
