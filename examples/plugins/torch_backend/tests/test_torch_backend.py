import pytest

from dispatcher.testing import BackendConformance


class TestTorch(BackendConformance):
    @pytest.fixture
    def target(self):
        return "torch"
