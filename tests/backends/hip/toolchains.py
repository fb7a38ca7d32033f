"""Where scripts/install_toolchains.sh puts things."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
OLDEST_HIP_PYTHON = ROOT / ".toolchains" / "hip-python-oldest"
ROCM = ROOT / ".toolchains" / "rocm"
FIVE = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")


def skip_without(what, cause):
    pytest.skip(f"no {what} ({cause}); scripts/install_toolchains.sh installs it")
