"""The base of every op's config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from dispatcher.core.lenient import LenientModel


class OpConfig(LenientModel):
    """Frozen, and closed to unknown fields. A subclass narrows `op` to a literal: its op's name.

    Field names, and the values of `Literal` fields, are read in any letter case and in the usual spellings.
    """

    op: str
    target: str | None = None
    """Where host arrays run, unless `setup_dispatcher` is given a target."""

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """As pydantic's, but the changed config is validated, and its defaults are derived anew."""
        copied = super().model_copy(deep=deep)
        if not update:
            return copied
        given = {name: value for name, value in copied if name in self.model_fields_set} | dict(update)
        aliases = {name: field.alias for name, field in type(self).model_fields.items()}
        return self.model_validate({aliases.get(name) or name: value for name, value in given.items()})
