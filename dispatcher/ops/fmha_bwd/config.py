"""What is compiled into a backward kernel."""

from __future__ import annotations

from typing import Literal

from dispatcher.ops.common.attention.config import AttentionConfig


class FmhaBackwardConfig(AttentionConfig):
    """The gradients of attention. It has the fields of the forward pass, of which `lse` changes nothing."""

    op: Literal["fmha_bwd"] = "fmha_bwd"
    deterministic: bool = False
    """Add up `dq` in a fixed order, so that every run gives the same bits. The other gradients always do."""
    bias_grad: bool = False
    """Also give `dbias`."""
    sinks_grad: bool = False
    """Also give `dsinks`."""

    @property
    def differentiated(self) -> tuple[str, ...]:
        """The arguments that get a gradient, in the order of the outputs."""
        return ("q", "k", "v", *["bias"] * self.bias_grad, *["sinks"] * self.sinks_grad)
