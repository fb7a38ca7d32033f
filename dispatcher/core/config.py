"""The base of every op's config."""

from __future__ import annotations

from dispatcher.core.lenient import LenientModel


class OpConfig(LenientModel):
    """Frozen, and closed to unknown fields. A subclass narrows `op` to a literal: its op's name.

    Field names, and the values of `Literal` fields, are read in any letter case and in the usual spellings.
    """

    op: str
    target: str | None = None
    """Where host arrays run, unless `setup_dispatcher` is given a target."""
