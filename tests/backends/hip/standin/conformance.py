"""The conformance suite on the hip backend, over the stand-in. test_standin.py runs this file."""

import pytest

from dispatcher.testing import KernelBackendConformance


class TestHip(KernelBackendConformance):
    @pytest.fixture
    def target(self, hip):
        return "hip:1"
