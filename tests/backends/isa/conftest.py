import pytest

from tests.support import gpu_problem, lacking


@pytest.fixture(autouse=True, scope="session")
def _disassembler():
    if problem := gpu_problem("isa"):
        lacking("disassembler", problem)
