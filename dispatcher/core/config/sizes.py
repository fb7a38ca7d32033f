"""The sizes of an op's sample inputs, as a person typed them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from typing import Any, NoReturn, cast

import numpy as np

from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.expect import SpellingError
from dispatcher.core.plugins.registry import registry
from dispatcher.errors import InputError
from dispatcher.support.spelling import match

_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")
_NUMBER = re.compile(r"[+-]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=e))(e[+-]?[0-9]+)?")


def read_sizes(config: OpConfig, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """The sizes in the op's own spelling, and in the order given. Wrong ones are the op's `InputError`.

    No tensor is made, so what the op finds only in a whole call is not found here.
    """
    clean = {name: _read_value(value) for name, value in tidy_names(sizes).items()}
    while True:
        try:
            _try_sizes(config, clean)
            return clean
        except InputError as error:
            respelt = _respell(clean, error) if isinstance(error, SpellingError) else None
            if respelt is None:
                _refuse_config_fields(config, clean, error)
                raise
            clean = respelt


def tidy_names(sizes: Mapping[str, Any]) -> dict[str, Any]:
    """In lower case, with underscores between the words."""
    clean: dict[str, Any] = {}
    for key, value in sizes.items():
        name = re.sub(r"[\s-]+", "_", key.strip()).lower()
        if name in clean:
            raise InputError(f"{name} is given twice; keep one")
        if name in ("self", "config", "rng"):
            raise InputError(f"{name} is not a size")
        clean[name] = value
    return clean


def _read_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_read_value(item) for item in value]
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if _INTEGER.fullmatch(word):
        return int(word)
    if _NUMBER.fullmatch(word):
        return float(word)
    return {"true": True, "false": False}.get(word, word)


def _respell(sizes: dict[str, Any], error: SpellingError) -> dict[str, Any] | None:
    """The sizes with that fault mended, if it can mean one thing only."""
    if error.name not in sizes:
        return None
    typed = sizes[error.name] if error.of_value else error.name
    meant = match(typed, error.choices)
    if meant is None or meant == typed:
        return None
    if error.of_value:
        return sizes | {error.name: meant}
    if meant in sizes:
        raise InputError(f"{meant} is given twice; keep one") from None
    return {meant if name == typed else name: value for name, value in sizes.items()}


def _refuse_config_fields(config: OpConfig, sizes: Mapping[str, Any], error: InputError) -> None:
    fields = type(config).model_fields
    for name in sizes:
        if repr(name) not in str(error):
            continue
        if field := match(name, fields):
            raise InputError(f"{field} is no size, but a field of the config; set it there") from None
        if close := difflib.get_close_matches(name, fields, n=1, cutoff=0.8):
            raise InputError(
                f"{name!r} is no size; did you mean {close[0]!r}, a field of the config?"
            ) from None


class _FirstDraw(BaseException):
    """The op has accepted the sizes, and wants to begin."""


class _NoDraws:
    def __getattr__(self, name: str) -> NoReturn:
        raise _FirstDraw


def _try_sizes(config: OpConfig, sizes: Mapping[str, Any]) -> None:
    op = registry().op(config.op)
    try:
        op.sample_inputs(config, cast(np.random.Generator, _NoDraws()), **sizes)
    except InputError:
        raise
    except (_FirstDraw, Exception):  # Any other fault shows when the case runs, and fails that case alone.
        return
