"""The sizes of an op's sample inputs, as a person types them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Container, Mapping
from typing import Annotated, Any, Self, TypeAlias

import numpy as np
from pydantic import ConfigDict, Field, ValidationError

from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.lenient import LenientModel, retitled, summary
from dispatcher.errors import InputError
from dispatcher.support.spelling import match, nearest

Extent: TypeAlias = Annotated[int, Field(ge=0, le=2**31 - 1)]
_NUMBER = re.compile(r"[+-]?([0-9]{1,30}(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?")


class Sizes(LenientModel):
    """A field for each size, with its default and its range. Fields are checked before anything is drawn."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @classmethod
    def read(cls, config: OpConfig, given: Mapping[str, Any]) -> Self:
        """Raises `InputError`."""
        spelt = {}
        for typed, value in given.items():
            if (name := match(typed, cls.model_fields)) is None:
                _refuse_config_field(typed, config)
                raise InputError(f"{config.op} has no size {typed!r}{nearest(typed, cls.model_fields)}")
            if name in spelt:
                raise InputError(f"{name} is given twice; keep one")
            spelt[name] = plain_value(value)
        try:
            return cls.model_validate(spelt)
        except ValidationError as error:
            raise InputError(summary(retitled(error, "sizes"))) from None

    def extents(self, config: Any) -> dict[str, int]:
        """The sizes that every call has. The other fields are options, which random cases draw less often."""
        return {name: value for name, value in self if type(type(self).model_fields[name].default) is int}

    def outline(self, config: Any, rng: np.random.Generator) -> dict[str, Any]:
        """The sample's arguments before they are drawn: a `TensorSpec` for each large tensor.

        The core asks the op for the work of that call, and so refuses vast sizes at once.
        """
        return {}


def tidy_names(sizes: Mapping[str, Any], exact: Container[str] = ()) -> dict[str, Any]:
    """In lower case, with underscores between the words. Those in `exact` keep their case."""
    clean: dict[str, Any] = {}
    for key, value in sizes.items():
        name = re.sub(r"[\s-]+", "_", key.strip())
        name = name if name in exact else name.lower()
        if name in clean:
            raise InputError(f"{name} is given twice; keep one")
        if name in ("self", "config", "rng"):
            raise InputError(f"{name} is not a size")
        clean[name] = value
    return clean


def plain_value(value: Any) -> Any:
    """Python's own number, truth value or list, where `value` stands for one."""
    if isinstance(value, list | tuple):
        return [plain_value(item) for item in value]
    if not isinstance(value, str):
        return value.item() if isinstance(value, np.generic) else value
    word = value.strip().lower()
    if _NUMBER.fullmatch(word):
        return int(word) if word.lstrip("+-").isdigit() else float(word)
    return {"true": True, "false": False}.get(word, word)


def _refuse_config_field(name: str, config: OpConfig) -> None:
    fields = type(config).model_fields
    if field := match(name, fields):
        raise InputError(f"{field} is no size, but a field of the config; set it there")
    if close := difflib.get_close_matches(name, fields, n=1, cutoff=0.8):
        raise InputError(f"{name!r} is no size; did you mean {close[0]!r}, a field of the config?")
