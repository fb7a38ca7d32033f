"""What is compiled into a forward kernel."""

from __future__ import annotations

from typing import Literal

from dispatcher.ops.common.attention.config import AttentionConfig
from dispatcher.ops.common.kv_scales import KvCacheConfig


class FmhaKernelConfig(KvCacheConfig, AttentionConfig):
    """Attention: `softmax(scale * Q K^T) V`, with the options that change the kernel."""

    op: Literal["fmha"] = "fmha"
