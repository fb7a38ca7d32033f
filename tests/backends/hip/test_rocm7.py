"""The compilers' tests again, with ROCm 7's hiprtc. `make test-amd` builds every shipped kernel with it."""

from pathlib import Path

from tests.backends.hip.toolchains import pytest_with_rocm7

FILES = [Path(__file__).with_name(f"test_{name}.py") for name in ("compilers", "wave", "shipped_kernels")]


def test_hiprtc_7_passes_what_the_other_compilers_pass(tmp_path):
    pytest_with_rocm7(
        *FILES,
        "-k",
        "(hiprtc or test_wave or every_listed) and not Clang",
        f"--basetemp={tmp_path / 'inner'}",
    )
