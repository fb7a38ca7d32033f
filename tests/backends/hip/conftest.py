import os
from pathlib import Path

import pytest
from dispatcher_hip.comgr import comgr
from dispatcher_hip.libraries import UnavailableError

from tests.backends.hip.toolchains import ROCM, skip_without

# Before any test runs, since hip-python looks for a library once. A machine's own ROCm comes first.
if ROCM.is_dir() and not Path("/opt/rocm").exists():
    os.environ.setdefault("ROCM_PATH", str(ROCM))


@pytest.fixture(autouse=True)
def _hiprtc(request):
    if request.node.get_closest_marker("hiprtc"):
        try:
            comgr()
        except UnavailableError as error:
            skip_without("hiprtc", error.problem)
