"""The sizes and features of the backward pass's sample inputs."""

from __future__ import annotations

from typing import Any

import numpy as np
from pydantic import create_model

from dispatcher.ops.common.attention.sizes import FmhaSizes
from dispatcher.ops.fmha_bwd.config import FmhaBackwardConfig
from dispatcher.plugin import DATA_TYPES, Sizes, TensorSpec

_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in FmhaSizes.model_fields.items()
    if name not in ("page_size", "num_splits")
}


class BackwardSizes(create_model("ForwardSizes", __base__=Sizes, **_FIELDS)):  # type: ignore[misc]
    """Those of the forward pass but for a paged cache and split keys, and `dlse`."""

    dlse: bool | None = None

    def forward(self, config: FmhaBackwardConfig) -> dict[str, Any]:
        """The forward pass's sizes, with what the config wants the gradient of."""
        sizes: dict[str, Any] = self.model_dump(exclude={"dlse"}, exclude_none=True)
        if config.bias_grad and sizes.get("bias", False) in (False, "bool"):
            sizes["bias"] = "additive"
        return sizes | ({"sinks": True} if config.sinks_grad else {})

    def extents(self, config: FmhaBackwardConfig) -> dict[str, int]:
        return FmhaSizes.read(config, self.forward(config)).extents(config)

    def outline(self, config: FmhaBackwardConfig, rng: np.random.Generator) -> dict[str, Any]:
        outline = FmhaSizes.read(config, self.forward(config)).outline(config, rng)
        rows, float32 = outline["q"].shape[:-1], DATA_TYPES["fp32"]
        outline |= {
            name: TensorSpec.dense(name, (*rows, config.hdim_v), config.dtype) for name in ("dout", "o")
        }
        by_head = rows if config.layout == "bhsd" and len(rows) == 3 else (*rows[:-2], rows[-1], rows[-2])
        outline["lse"] = TensorSpec.dense("lse", by_head, float32)
        if config.sinks_grad:
            outline["sinks"] = TensorSpec.dense("sinks", by_head[-2:-1], float32)
        return outline
