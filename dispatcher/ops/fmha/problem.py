"""A forward call."""

from __future__ import annotations

from typing import TypeAlias

from dispatcher.ops.common.attention.problem import FmhaProblem
from dispatcher.ops.fmha.config import FmhaKernelConfig
from dispatcher.plugin import Call

FmhaCall: TypeAlias = Call[FmhaKernelConfig, FmhaProblem]
