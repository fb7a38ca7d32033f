"""From whatever a user calls a config to its op's model."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from dispatcher.core.config.documents import read_document
from dispatcher.core.config.shipped import find_shipped
from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.lenient import problem, retitled
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import read_target
from dispatcher.errors import InputError
from dispatcher.support.spelling import fold, match, nearest

_SCRIPT = re.compile(r".*\.(py(::?\w+)?|cu|cuh|hip)", re.DOTALL | re.IGNORECASE)


def load_config(config: object) -> OpConfig:
    """From a model, a dict, a file's path, a shipped name, or an object with `as_dispatcher_config()`.

    Wrong fields are pydantic's `ValidationError`, titled with the file. A file that cannot be parsed is an
    `InputError`.
    """
    convert = getattr(config, "as_dispatcher_config", None)
    if callable(convert) and not isinstance(config, type):
        config = convert()
    if isinstance(config, OpConfig):
        return config
    if isinstance(config, Mapping):
        return _from_fields(config)
    if isinstance(config, str | os.PathLike):
        path = find_shipped(config) if isinstance(config, str) else config
        fields = read_document(path)
        try:
            return _from_fields(fields)
        except ValidationError as error:
            raise retitled(error, os.fspath(path)) from None
    raise InputError(
        f"config is {type(config).__name__} {config!r:.60}; "
        "expected a config model, a dict, or the path of a TOML or JSON file"
    )


def is_script(name: object) -> bool:
    """Whether it names a file of `@kernel`s, or their C++. Only a command or `validate` runs such a file."""
    return isinstance(name, str | os.PathLike) and bool(_SCRIPT.fullmatch(os.fspath(name)))


def _from_fields(fields: Mapping[Any, Any]) -> OpConfig:
    ops = registry().ops
    key = next((key for key in fields if fold(key) == "op"), None)
    name = None if key is None else match(fields[key], ops)
    if name is not None:
        config: OpConfig = registry().op(name).config_type.model_validate({**fields, key: name})
        if config.target is not None:
            return config.model_copy(update={"target": read_target(config.target)})
        return config
    if key is None:
        line = problem("missing", ("op",), f"Field required; expected one of: {', '.join(ops)}", fields)
    else:
        message = f"unknown op {fields[key]!r:.60}{nearest(str(fields[key]).strip()[:60], ops)}"
        message += registry().failure_note()
        line = problem("literal_error", ("op",), message, fields[key])
    raise ValidationError.from_exception_data("config", [line])
