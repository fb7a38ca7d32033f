import re

import pytest

from tests.plugins import install, python

SUITE = """
import pytest
from dispatcher.testing import BackendConformance, KernelBackendConformance

class TestFaulty(KernelBackendConformance):
    configs = ({"op": "rope", "data_type": "bf16", "hdim": 64},)

    @pytest.fixture(params=["Sound", "DropsABlock", "LaunchesTwice", "UploadsWholeWords", "InventsATime"])
    def target(self, request):
        return f"faulty:{request.param}"
"""


@pytest.fixture
def site(tmp_path):
    return install(tmp_path, "faulty", "from tests.testing.faulty import dispatcher_backends")


def test_each_fault_fails_the_suite_and_the_sound_device_passes(site):
    (site / "test_faulty.py").write_text(SUITE)
    done = python(site, "-m", "pytest", "-rfEp", "--tb=no", "-k", "not an_option", "test_faulty.py")
    failed = set(re.findall(r"^(?:FAILED|ERROR) \S+::(\w+)\[(?:\S+-)?([A-Z]\w+)", done.stdout, re.MULTILINE))
    assert re.search(r"^PASSED .*Sound", done.stdout, re.MULTILINE), done.stdout
    assert not [test for test, device in failed if device == "Sound"]
    assert failed >= {
        ("test_run_agrees_with_the_reference", "DropsABlock"),
        ("test_a_launch_gets_its_grid_parameters_shared_memory_and_waves", "DropsABlock"),
        ("test_launches_run_in_order_and_are_timed", "LaunchesTwice"),
        ("test_memory_is_aligned_and_keeps_its_bytes", "UploadsWholeWords"),
        ("test_launches_run_in_order_and_are_timed", "InventsATime"),
    }


def test_validate_points_at_the_faulty_backend(site):
    (site / "rope.toml").write_text('op = "rope"\ndata_type = "bf16"\nhdim = 64\n')
    targets = ["-t", "faulty:Sound", "-t", "faulty:DropsABlock"]
    done = python(site, "-m", "dispatcher", "validate", "rope.toml", *targets)
    assert done.returncode == 1, done.stderr
    (command,) = re.findall(r"dispatcher validate .*", done.stdout)
    assert "faulty:DropsABlock" in command and "faulty:Sound" not in command
