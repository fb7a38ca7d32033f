"""A suite: configs, sizes and sweeps, and the cases that they stand for."""

from __future__ import annotations

import fnmatch
import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError, field_validator, model_validator

from dispatcher.core.config import OpConfig
from dispatcher.core.documents import parse_document, read_document
from dispatcher.core.json_values import jsonable
from dispatcher.core.lenient import LenientModel, retitled
from dispatcher.core.loading import load_config
from dispatcher.core.registry import registry
from dispatcher.core.samples import check_sizes, read_sizes
from dispatcher.core.shipped import SUITE_DIR, find_shipped
from dispatcher.core.spelling import fold, match, nearest
from dispatcher.core.text import printable
from dispatcher.errors import InputError

MAX_CASES = 100_000
MAX_NAME_LENGTH = 1000

Seed = Annotated[int, Field(ge=0, lt=2**63)]


@dataclass(frozen=True)
class Case:
    number: int
    name: str
    config: OpConfig
    sizes: dict[str, Any]
    variant: str | None
    seed: int


def _respelt(data: Any, names: Mapping[str, str]) -> Any:
    """`data` with other words for its fields replaced. Where both are given, the model reports the second."""
    if not isinstance(data, Mapping):
        return data
    result: dict[Any, Any] = {}
    for key, value in data.items():
        name = names.get(fold(key), key)
        result[key if name in data or name in result else name] = value
    return result


class Entry(LenientModel):
    """One `[[case]]` table."""

    name: str | None = Field(default=None, min_length=1)
    config: Any
    sizes: dict[str, Any] = Field(default_factory=dict)
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    variant: str | None = None
    seed: Seed | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _other_words(cls, data: Any, handler: Any) -> Any:
        return handler(
            _respelt(data, {"size": "sizes", "shape": "sizes", "shapes": "sizes", "sweeps": "sweep"})
        )


class Document(LenientModel):
    """A suite file."""

    name: str | None = None
    seed: Seed = 0
    targets: list[str] = Field(default_factory=list)
    timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    case: list[Entry] = Field(min_length=1)

    @model_validator(mode="wrap")
    @classmethod
    def _other_words(cls, data: Any, handler: Any) -> Any:
        return handler(_respelt(data, {"cases": "case", "target": "targets"}))

    @field_validator("case", "targets", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, Mapping | str) else value


class Suite:
    """A checked suite. Its cases are made one at a time, so a large sweep takes no memory."""

    def __init__(self, source: object, seed: int | None = None, select: Sequence[str] = ()) -> None:
        fields, self.path = _read(source)
        self._title = "suite" if self.path is None else os.fspath(self.path)
        self._folder = Path() if self.path is None else self.path.parent
        if _is_config(fields):
            fields = {"case": [{"config": fields}]}
        try:
            self._document = Document.model_validate(fields)
        except ValidationError as error:
            raise retitled(error, self._title) from None
        self.name = self._document.name or Path(self._title).stem
        self.timeout = self._document.timeout
        self._seed = seed

        total = sum(_sweep_size(entry) for entry in self._document.case)
        if total > MAX_CASES:
            raise InputError(
                f"{self._title} has more cases than the limit of {MAX_CASES:,}; shorten its sweeps"
            )
        self._selected: set[str] | None = None
        names: dict[str, None] = {}
        targets = dict.fromkeys(self._document.targets)
        for case in self._expand(check=True):
            if case.name in names:
                raise InputError(f"{self._title}: two cases are named {case.name!r}; give each its own name")
            names[case.name] = None
            if case.config.target is not None:
                targets[case.config.target] = None
        self.targets = list(targets)
        if select:
            self._selected = {name for pattern in select for name in self._matching(pattern, list(names))}
        self._count = len(self._selected or names)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Case]:
        return (case for case in self._expand() if self._selected is None or case.name in self._selected)

    def arguments(self, case: Case) -> list[str] | None:
        """What tells `dispatcher validate` to run that case alone. None where its config holds code."""
        if self.path is not None and self.path.is_file():
            shipped = self.path.parent == SUITE_DIR and not Path(self.path.stem).is_file()
            where = self.path.stem if shipped else os.fspath(self.path.absolute())
            return [where, f"--case={printable(case.name)}"]
        entry = {
            "name": case.name,
            "config": _set_fields(case.config),
            "sizes": case.sizes,
            "seed": case.seed,
        }
        try:
            return [json.dumps({"case": entry | ({"variant": case.variant} if case.variant else {})})]
        except TypeError:
            return None

    def _matching(self, pattern: str, names: list[str]) -> list[str]:
        """A whole name comes first, so that a name with `*` or `[` in it can be selected."""
        found = (
            [name for name in names if pattern in (name, printable(name))]
            or [name for name in names if name.startswith(f"{pattern} (")]
            or [name for name in names if fnmatch.fnmatchcase(name.lower(), pattern.lower())]
        )
        if not found:
            entries = list(dict.fromkeys(name.partition(" (")[0] for name in names))[:50]
            raise InputError(f"{self._title} has no case {pattern!r}{nearest(pattern, entries)}")
        return found

    def _expand(self, check: bool = False) -> Iterator[Case]:
        numbers = itertools.count()
        for position, entry in enumerate(self._document.case, 1):
            where = f"{self._title}: case {position if entry.name is None else repr(entry.name[:60])}"
            try:
                for name, config, sizes, variant, seed in self._points(entry, position):
                    if len(name) > MAX_NAME_LENGTH:
                        raise InputError(f"its name is longer than the limit of {MAX_NAME_LENGTH} characters")
                    if check:
                        check_sizes(config, sizes)
                    yield Case(next(numbers), name, config, sizes, variant, seed)
            except ValidationError as error:
                raise retitled(error, where) from None
            except InputError as error:
                raise InputError(f"{where}: {error}") from None

    def _points(
        self, entry: Entry, position: int
    ) -> Iterator[tuple[str, OpConfig, dict[str, Any], str | None, int]]:
        base = self._config_fields(entry.config)
        op = next((match(value, registry().ops) for key, value in base.items() if fold(key) == "op"), None)
        if op is None:
            load_config(base)  # Says what is wrong with it.
        model_fields = registry().op(str(op)).config_type.model_fields
        swept = read_sizes(entry.sweep)
        axes = {
            match(key, ["seed", "variant", *model_fields]) or key: values for key, values in swept.items()
        }
        fixed_sizes = read_sizes(entry.sizes)
        fixed = {fold(key) for key in (*base, *fixed_sizes, *entry.model_fields_set)}
        for axis in axes:
            if fold(axis) in fixed and (axis not in model_fields or isinstance(entry.config, Mapping)):
                raise InputError(f"{axis} is both fixed and swept; keep one")
        base = {key: value for key, value in base.items() if match(key, axes) is None}
        for values in itertools.product(*axes.values()):
            point = dict(zip(axes, values, strict=True))
            config = load_config(base | {key: value for key, value in point.items() if key in model_fields})
            chosen = Entry(
                config=None, variant=point.get("variant", entry.variant), seed=point.get("seed", entry.seed)
            )
            others = {
                key: value for key, value in point.items() if key not in (*model_fields, "seed", "variant")
            }
            sizes = fixed_sizes | read_sizes(others)
            variant = _variant(config.op, chosen.variant)
            seed = self._document.seed if chosen.seed is None else chosen.seed
            settings = dict(config) | sizes | {"variant": variant, "seed": seed}
            label = ", ".join(f"{axis}={_label(settings[axis])}" for axis in axes)
            title = " ".join((entry.name or f"{config.op} {position}").split())
            name = f"{title} ({label})" if label else title
            yield name, config, sizes, variant, seed if self._seed is None else self._seed

    def _config_fields(self, config: object) -> dict[Any, Any]:
        if isinstance(config, Mapping):
            return dict(config)
        if isinstance(config, str | os.PathLike):
            beside = self._folder / config
            # Unlike `Path.is_file`, this is False for a name that is too long or holds a NUL.
            is_path = os.path.isfile(beside) or len(Path(config).parts) > 1  # noqa: PTH113
            config = beside if is_path else find_shipped(config)
            load_config(config)  # A fault in that file is reported with its name.
            return read_document(config)
        return _set_fields(load_config(config))


def _read(source: object) -> tuple[Mapping[Any, Any], Path | None]:
    """The suite's fields, and their file if they have one."""
    if isinstance(source, str) and source.lstrip().startswith("{") and not os.path.lexists(source):
        return parse_document(os.fsencode(source), "the suite"), None
    if isinstance(source, str | os.PathLike):
        path = find_shipped(source, SUITE_DIR)
        return read_document(path), path
    if isinstance(source, Mapping):
        return source, None
    if isinstance(source, list | tuple):
        return {"case": [item if _is_entry(item) else {"config": item} for item in source]}, None
    return {"case": [{"config": load_config(source)}]}, None


def _is_config(fields: Mapping[Any, Any]) -> bool:
    """A config that lacks its `op` is one too, so that the error says so."""
    keys = {fold(key) for key in fields}
    flat = not any(isinstance(value, Mapping | list | tuple) for value in fields.values())
    return "op" in keys or (flat and not keys & {"cases", *Document.model_fields})


def _is_entry(item: object) -> bool:
    return isinstance(item, Mapping) and any(fold(key) == "config" for key in item)


def _set_fields(config: OpConfig) -> dict[str, Any]:
    """Without the defaults, since some follow other fields."""
    return {name: value for name, value in config if name == "op" or name in config.model_fields_set}


def _sweep_size(entry: Entry) -> int:
    return math.prod(len(values) for values in entry.sweep.values())


def _variant(op: str, name: str | None) -> str | None:
    if name is None:
        return None
    known = [variant.name for variant in registry().variants(op)]
    chosen = match(name, known)
    if chosen is None:
        raise InputError(f"{op} has no variant {name!r}{nearest(name, known)}")
    return chosen


def _label(value: object) -> str:
    value = getattr(value, "__name__", value)
    return value if isinstance(value, str) else json.dumps(jsonable(value), separators=(",", ":"))
