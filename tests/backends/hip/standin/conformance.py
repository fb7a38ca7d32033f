"""The conformance suite on the hip backend, over the stand-in. test_standin.py runs this file."""

import pytest

from dispatcher.testing import KernelBackendConformance
from tests.testing.test_forms import failing_form, test_an_ignored_scalar_on_the_device_fails  # noqa: F401


@pytest.fixture
def gpu_target(hip):
    return "hip:1"


class TestHip(KernelBackendConformance):
    @pytest.fixture
    def target(self, hip):
        return "hip:1"
