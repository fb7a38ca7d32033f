"""The base of every op's config."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict


class OpConfig(BaseModel):
    """Frozen, and closed to unknown fields. A subclass narrows `op` to a literal: its op's name."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    op: str
    target: str | None = None
    """Where host arrays run, unless `setup_dispatcher` is given a target."""
