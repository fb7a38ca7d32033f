import pytest
from dispatcher_hip.comgr import comgr
from dispatcher_hip.libraries import UnavailableError

from tests.backends.hip.toolchains import skip_without


@pytest.fixture(autouse=True)
def _hiprtc(request):
    if request.node.get_closest_marker("hiprtc"):
        try:
            comgr()
        except UnavailableError as error:
            skip_without("hiprtc", error.problem)
