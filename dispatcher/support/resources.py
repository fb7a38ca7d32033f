"""Where the shipped kernels and configs are: inside the package in a wheel, beside it in a checkout."""

from __future__ import annotations

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "kernel_src").is_dir() else _PACKAGE.parent

KERNEL_DIR = _ROOT / "kernel_src"
CONFIG_DIR = _ROOT / "configs"
