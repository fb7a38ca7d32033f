"""Reads a model's fields as people type them, and helps with what is still wrong.

Everything is derived from the model's own annotations, so a plugin's config gets it too.
"""

from __future__ import annotations

import difflib
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, Union, get_args, get_origin

import numpy as np
from pydantic import BaseModel, ConfigDict, ModelWrapValidatorHandler, ValidationError, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

from dispatcher.core.contract.dtypes import DATA_TYPES
from dispatcher.support.spelling import SYNONYMS, fold, lacking, match, nearest

_AMBIGUOUS = {
    "float": "it is 32 bits in C and PyTorch, and 64 in Python and NumPy",
    "16": "both fp16 and bf16 have 16 bits",
}

Location = tuple[int | str, ...]


def problem(kind: str, location: Location, message: str, given: object) -> InitErrorDetails:
    """One line of a `ValidationError`."""
    error = PydanticCustomError(kind, "{message}", {"message": message})
    return InitErrorDetails(type=error, loc=location, input=given)


def retitled(error: ValidationError, title: str) -> ValidationError:
    """The same error, said of something else, such as a file."""
    lines = [problem(line["type"], line["loc"], line["msg"], line["input"]) for line in error.errors()]
    return ValidationError.from_exception_data(title, lines)


def summary(error: ValidationError) -> str:
    """A line for each problem, without pydantic's links and codes."""
    lines = []
    for line in error.errors()[:10]:
        location = ".".join(str(part)[:60] for part in line["loc"])
        message = line["msg"].removeprefix("Value error, ")
        if message.startswith(("Input should", "String should")):
            message += f", not {line['input']!r:.60}"
        lines.append(": ".join(part for part in (error.title, location, message) if part))
    if error.error_count() > len(lines):
        lines.append(f"and {error.error_count() - len(lines)} more")
    return "\n".join(lines)


class LenientModel(BaseModel):
    """Frozen and closed to unknown fields, but easy about letter case, spaces and the usual spellings."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    other_names: ClassVar[Mapping[str, str]] = {}
    """The field that each further word stands for."""

    @model_validator(mode="wrap")
    @classmethod
    def _read_leniently(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, Mapping):
            return handler(data)
        fields = {field.alias or name: field.annotation for name, field in cls.model_fields.items()}
        clean: dict[str, Any] = {}
        spelt: dict[str, object] = {}
        problems = []
        for key, value in data.items():
            name = match(cls.other_names.get(fold(key), key), fields)
            if name is None:
                if cls.model_config.get("extra") == "forbid":
                    message = f"unknown field{nearest(str(key).strip()[:60], fields)}"
                    problems.append(problem("extra_forbidden", (str(key),), message, value))
                else:
                    clean[key] = value
            elif name in spelt:
                message = f"given twice, as {spelt[name]!r} and {key!r}; keep one"
                problems.append(problem("duplicate_field", (name,), message, value))
            else:
                spelt[name] = key
                try:
                    clean[name] = _read_value(value, fields[name])
                except PydanticCustomError as error:
                    problems.append(InitErrorDetails(type=error, loc=(name,), input=value))
            if len(problems) == 20:  # Each suggestion is a search.
                break
        if problems:
            raise ValidationError.from_exception_data(cls.__name__, problems)
        return handler(clean)


def alternatives(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from alternatives(get_args(annotation)[0])
    elif origin in (Union, types.UnionType):
        for argument in get_args(annotation):
            yield from alternatives(argument)
    elif annotation is not type(None):
        yield annotation


def _read_value(value: Any, annotation: Any) -> Any:
    kinds = list(alternatives(annotation))
    literals = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    choices = [choice for choice in literals if isinstance(choice, str)]
    if DATA_TYPES.keys() & choices and (
        isinstance(value, type | np.dtype) or type(value).__name__ == "dtype"
    ):
        value = getattr(value, "__name__", str(value)).removeprefix("torch.")
    if choices and isinstance(value, str | int | float) and value not in literals:
        chosen = match(value, choices)
        if chosen is not None:
            return chosen
        if not any(kind in (str, int, float, bool) for kind in kinds):
            raise PydanticCustomError("literal_error", "{message}", {"message": _unknown(value, choices)})
    if kinds == [int] and isinstance(value, str) and "." in value:
        message = "Input should be a whole number with no point"  # "4.000" is 4 to some, and 4000 to others.
        raise PydanticCustomError("int_parsing", "{message}", {"message": message})
    if isinstance(value, bool | np.bool_) and kinds and all(kind in (int, float) for kind in kinds):
        raise PydanticCustomError("number_type", "Input should be a number")  # pydantic would read 0 or 1.
    return value.strip() if isinstance(value, str) else value


def _unknown(value: object, choices: Sequence[str]) -> str:
    cause = _AMBIGUOUS.get(fold(value)) if DATA_TYPES.keys() & choices else None
    if cause:
        return f"{value!r} is ambiguous: {cause}; write one of: {', '.join(choices)}"
    if message := lacking(value, choices):
        return message
    # A misspelt synonym, such as "flaot16", is nearer to the synonym than to the choice it stands for.
    spellings = {
        word: choice for choice in choices for group in SYNONYMS if fold(choice) in group for word in group
    }
    typed = str(value).strip()[:60]
    close = difflib.get_close_matches(fold(typed), sorted(spellings), n=1, cutoff=0.75)
    return f"unknown value {value!r:.60}{nearest(spellings[close[0]] if close else typed, choices)}"
