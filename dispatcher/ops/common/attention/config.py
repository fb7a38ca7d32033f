"""What is compiled into an attention kernel. Lengths, batch and head counts are run-time values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, TypeAlias, cast

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from dispatcher.ops.common.attention.mods import mod_tensors
from dispatcher.plugin import DATA_TYPES, DType, OpConfig

Layout: TypeAlias = Literal["bhsd", "bshd"]
VLayout: TypeAlias = Literal["r", "c"]
Mask: TypeAlias = Literal["no", "top_left", "bottom_right", "causal"]

DEFAULT_HEAD_SIZE = 128


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool | np.bool_):
        raise ValueError(f"got {value}; expected a number")
    return value


def _check_softcap(cap: float) -> float:
    # The range keeps the cap and its reciprocal normal numbers in float32.
    if not 1e-30 <= cap <= 1e30:
        raise ValueError(f"got {cap:g}; expected 1e-30 to 1e30, or leave it out for no cap")
    return cap


def _show_function(function: Callable[..., Any]) -> str:
    return f"<Python function {getattr(function, '__name__', type(function).__name__)}>"


NOT_BOOL = BeforeValidator(_refuse_bool)
HeadSize: TypeAlias = Annotated[int, Field(ge=1, le=256), NOT_BOOL]
Window: TypeAlias = Annotated[int, Field(ge=0, le=2**31 - 1), NOT_BOOL]
Softcap: TypeAlias = Annotated[float, AfterValidator(_check_softcap), NOT_BOOL]
Mod: TypeAlias = SkipJsonSchema[
    Annotated[Callable[..., Any], PlainSerializer(_show_function, when_used="json")]
]


class AttentionConfig(OpConfig):
    data_type: Literal["fp16", "bf16", "fp32"] = "fp16"
    hdim_q: HeadSize = DEFAULT_HEAD_SIZE
    hdim_v: HeadSize = Field(default=cast(int, None), validate_default=True)
    """Defaults to `hdim_q`."""
    vlayout: VLayout = "r"
    """`"r"`: V has the shape that `layout` gives K. `"c"`: V is [B, H, Dv, Sk]."""
    layout: Layout = "bhsd"
    mask: Mask = "no"
    """Query i sees j <= i (`"top_left"`) or j <= i + Sk - Sq (`"bottom_right"`). `"causal"` needs Sq = Sk."""
    window_left: Window | None = None
    """How many keys before the mask's diagonal are seen. None is all of them."""
    window_right: Window | None = None
    """How many keys after the mask's diagonal are seen. None is 0."""
    softcap: Softcap | None = None
    """Scaled scores become `softcap * tanh(score / softcap)`."""
    dropout: bool = False
    """Drop some of the softmax's weights, by the operands `dropout_p` and `dropout_seed`."""
    lse: bool = False
    """Also give each row's log-sum-exp."""
    score_mod: Mod | None = None
    """`score_mod(score, b, h, i, j)` gives the new score. Further parameters are tensors, passed by name."""
    mask_mod: Mod | None = None
    """`mask_mod(b, h, i, j)` is true where query i sees key j. It too may take tensors."""

    @property
    def dtype(self) -> DType:
        return DATA_TYPES[self.data_type]

    @property
    def kv_dtype(self) -> DType:
        """That of K and V."""
        return self.dtype

    @property
    def fp8_cache(self) -> bool:
        return self.kv_dtype != self.dtype

    @field_validator("hdim_v", mode="before")
    @classmethod
    def _default_hdim_v(cls, value: object, info: ValidationInfo) -> object:
        return info.data.get("hdim_q", DEFAULT_HEAD_SIZE) if value is None else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mask == "no" and (self.window_left, self.window_right) != (None, None):
            raise ValueError(
                "window_left and window_right count from the mask's diagonal, and mask is 'no'; "
                "expected mask 'top_left', 'bottom_right' or 'causal'"
            )
        mod_tensors(self)  # Traces the functions.
        return self
