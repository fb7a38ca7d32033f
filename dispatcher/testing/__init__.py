"""The conformance suite for backends. It needs pytest.

from dispatcher.testing import BackendConformance

class TestMine(BackendConformance):
    @pytest.fixture
    def target(self):
        return "mine"
"""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in ("backends", "kernels", "table")))

from dispatcher.testing.backends import BackendConformance  # noqa: E402
from dispatcher.testing.kernels import KernelBackendConformance  # noqa: E402

__all__ = ["BackendConformance", "KernelBackendConformance"]
