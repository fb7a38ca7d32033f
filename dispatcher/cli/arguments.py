"""What the commands read from their arguments: a config, and `NAME=VALUE` options."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from dispatcher.core.call.samples import read_sizes
from dispatcher.core.config.documents import parse_document
from dispatcher.core.config.loading import is_script, load_config
from dispatcher.core.contract.config import OpConfig
from dispatcher.errors import InputError

_LOOSE_NUMBER = re.compile(r"[+-]?([0-9]+\.|\.[0-9]+)([eE][+-]?[0-9]+)?")


def read_config(name: str) -> OpConfig:
    if is_script(name):
        from dispatcher.authoring.scripts import one_kernel_in

        return one_kernel_in(name)
    return load_config(name)


def parse_sizes(config: OpConfig, pairs: Sequence[str] | None) -> dict[str, Any]:
    return read_sizes(config, read_values("--size", pairs))


def read_pairs(option: str, pairs: Sequence[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs or ():
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (name and equals and value):
            raise InputError(f"{option} got {pair!r}; expected NAME=VALUE")
        if name in found:
            raise InputError(f"{option} got {name} twice")
        found[name] = value
    return found


def read_values(option: str, pairs: Sequence[str] | None) -> dict[str, Any]:
    """Each value is a TOML value, a number such as `.5`, or else a bare word."""
    values = {}
    for name, text in read_pairs(option, pairs).items():
        try:
            values[name] = parse_document(f"value = {text}", option)["value"]
        except InputError:
            values[name] = float(text) if _LOOSE_NUMBER.fullmatch(text) else text
    return values
