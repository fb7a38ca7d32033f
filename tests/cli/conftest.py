import pytest
from typer.testing import CliRunner

from dispatcher.cli.app import app


@pytest.fixture(scope="session")
def cli():
    """Runs the command line in this process. An error that would be a traceback is raised."""
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
