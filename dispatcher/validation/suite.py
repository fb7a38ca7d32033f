"""A suite: configs, sizes and sweeps, and the cases that they stand for."""

from __future__ import annotations

import fnmatch
import itertools
import json
import math
import os
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from dispatcher.core.call.routing import Router
from dispatcher.core.call.samples import read_sizes, tidy_sizes
from dispatcher.core.config.documents import parse_document, read_document
from dispatcher.core.config.loading import is_script, load_config
from dispatcher.core.config.shipped import SUITE_DIR, find_shipped
from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.lenient import LenientModel, problem, retitled
from dispatcher.core.contract.sizes import tidy_names
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import expect_target, read_target
from dispatcher.errors import InputError
from dispatcher.support.json_values import jsonable
from dispatcher.support.resources import CONFIG_DIR
from dispatcher.support.spelling import fold, match, nearest
from dispatcher.support.text import printable
from dispatcher.validation.case import Case, set_fields
from dispatcher.validation.inputs import read_inputs
from dispatcher.validation.words import left_out

MAX_CASES = 100_000
MAX_NAME_LENGTH = 1000

Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Entry(LenientModel):
    """One `[[case]]` table."""

    name: str | None = Field(default=None, min_length=1)
    config: Any
    sizes: dict[str, Any] = Field(default_factory=dict)
    inputs: Any = None
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    variant: str | None = None
    seed: Seed | None = None

    other_names = dict.fromkeys(("size", "shape", "shapes"), "sizes") | {"sweeps": "sweep", "input": "inputs"}

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.inputs is not None and self.sizes:
            raise ValueError("it has both inputs and sizes; keep one, as sizes are those of sample inputs")
        return self


class Document(LenientModel):
    """A suite file."""

    name: str | None = None
    seed: Seed = 0
    targets: list[str] = Field(default_factory=list)
    timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    case: list[Entry] = Field(min_length=1)
    left_out: dict[str, int] = Field(default_factory=dict)
    """From `capture`: how many calls have no case, and why."""

    other_names: ClassVar = {"cases": "case", "target": "targets"}

    @model_validator(mode="before")
    @classmethod
    def _has_a_captured_case(cls, fields: Any) -> Any:
        if "case" not in fields and isinstance(causes := fields.get("left_out"), dict):
            raise ValueError(f"the capture could store no call: {'; '.join(causes)}")
        return fields

    @field_validator("case", "targets", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, Mapping | str) else value


class Suite:
    """A checked suite. Its cases are made one at a time, so a large sweep takes no memory."""

    def __init__(
        self, source: object, seed: int | None = None, select: Sequence[str] = (), variant: str | None = None
    ) -> None:
        fields, self.path = _read(source)
        self._title = "suite" if self.path is None else os.fspath(self.path)
        self._folder = Path() if self.path is None else self.path.parent
        if _is_config(fields):
            fields = {"case": [{"config": fields}]}
        try:
            self._document = Document.model_validate(fields)
        except ValidationError as error:
            raise self._located(error) from None
        self.name = self._document.name or Path(self._title).stem
        self.timeout = self._document.timeout
        self._seed, self._forced = seed, variant

        total = sum(_sweep_size(entry) for entry in self._document.case)
        if total > MAX_CASES:
            raise InputError(
                f"{self._title} has more cases than the limit of {MAX_CASES:,}; shorten its sweeps"
            )
        homes: dict[str, str | None] = {}
        self.untrusted = False
        for case in self._expand():
            self.untrusted |= registry().op(case.config.op).untrusted
            if case.name in homes:
                raise InputError(f"{self._title}: two cases are named {case.name!r}; give each its own name")
            homes[case.name] = case.config.target
        self.names = list(homes)
        if select:
            selected = {name for pattern in select for name in self._matching(pattern, self.names)}
            self.names = [name for name in self.names if name in selected]
        self._homes = {name: homes[name] for name in self.names}
        self._targets = [read_target(target) for target in self._document.targets]
        self.files = {self.path}
        """All that it reads, but for configs."""
        self.notes = left_out(self._document.left_out)
        if variant is not None or any(entry.inputs is not None for entry in self._document.case):
            self._check_cases()

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Case]:
        return (self._with_variant(case) for case in self._expand(self._homes) if case.name in self._homes)

    @property
    def targets(self) -> list[str]:
        """Those that the suite and its cases' configs name."""
        origins = dict.fromkeys(self._targets if None in self._homes.values() else (), "targets")
        for name, target in self._homes.items():
            if target is not None:
                origins.setdefault(target, f"case {name!r}: target")
        return [expect_target(target, f"{self._title}: {origin}") for target, origin in origins.items()]

    def targets_of(self, case: Case, targets: Sequence[str], replaced: bool) -> list[str]:
        """Which of a run's `targets` the case is for. They may have `replaced` those that the suite names."""
        if replaced and not case.named_for_target:
            return list(targets)
        own = self._targets if case.config.target is None else [case.config.target]
        return [target for target in targets if target in own or not own]

    def arguments(self, case: Case) -> list[str] | None:
        """What tells `dispatcher validate` to run that case alone. None where its config holds code."""
        if self.path is not None and self.path.is_file():
            shipped = self.path.parent in (SUITE_DIR, CONFIG_DIR) and not Path(self.path.stem).is_file()
            where = self.path.stem if shipped else os.fspath(self.path.absolute())
            return [where, f"--case={printable(case.name)}"]
        return [text] if (text := case.as_suite()) else None

    def _check_cases(self) -> None:
        """So that bad inputs, or a variant that a case cannot take, are told before any case runs."""
        unused: dict[str, list[str]] = {}
        for case in self:
            if case.inputs is not None and case.inputs.file is not None:
                self.files.add(case.inputs.file)
                names = unused.get(case.inputs.file.name, case.inputs.unused)
                unused[case.inputs.file.name] = [name for name in names if name in case.inputs.unused]
        self.notes += [
            f"Not used from {file}: {', '.join(names):.300}" for file, names in unused.items() if names
        ]

    def _with_variant(self, case: Case) -> Case:
        if self._forced is None:
            return case
        forced = _variant(case.config.op, self._forced)
        if case.variant not in (None, forced):
            raise InputError(
                f"variant is {forced}, but case {case.name!r} forces {case.variant}; leave it out"
            )
        return replace(case, variant=forced)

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

    def _located(self, error: ValidationError) -> ValidationError:
        """The problems of the first table that has any. People count cases from 1, and pydantic from 0."""
        lines = error.errors()
        table = lines[0]["loc"][:2]
        if len(table) < 2 or table[0] != "case":
            others = [line for line in lines if line["loc"][:1] != ("case",) or len(line["loc"]) == 1]
            title, found = self._title, [(line["loc"], line) for line in others]
        else:
            title = f"{self._title}: case {int(table[1]) + 1}"
            found = [(line["loc"][2:], line) for line in lines if line["loc"][:2] == table]
        problems = [problem(line["type"], place, line["msg"], line["input"]) for place, line in found]
        return ValidationError.from_exception_data(title, problems)

    def _expand(self, read: Container[str] = ()) -> Iterator[Case]:
        """Only the cases whose names are in `read` get their own inputs."""
        numbers = itertools.count()
        for position, entry in enumerate(self._document.case, 1):
            where = f"{self._title}: case {position if entry.name is None else repr(entry.name[:60])}"
            try:
                yield from self._cases(entry, position, numbers, read)
            except ValidationError as error:
                raise retitled(error, where) from None
            except InputError as error:
                raise InputError(f"{where}: {error}") from None

    def _cases(
        self, entry: Entry, position: int, numbers: Iterator[int], read: Container[str]
    ) -> Iterator[Case]:
        given = self._config(entry.config)
        base = set_fields(given) if isinstance(given, OpConfig) else given
        op = next((match(value, registry().ops) for key, value in base.items() if fold(key) == "op"), None)
        if op is None:
            load_config(base)  # Says what is wrong with it.
        model_fields = registry().op(str(op)).config_type.model_fields
        axes = _axes(entry, base, model_fields)
        base = {key: value for key, value in base.items() if match(key, axes) is None}
        fixed_sizes = (
            tidy_sizes(given, entry.sizes) if isinstance(given, OpConfig) else tidy_names(entry.sizes)
        )
        config_axes = [axis for axis in axes if axis in model_fields]
        size_axes = [axis for axis in axes if axis not in (*model_fields, "seed", "variant")]

        # A large sweep repeats few configs many times. The keys are places along the axes.
        @lru_cache(maxsize=1024)
        def config_at(*places: int) -> OpConfig:
            swept = {a: axes[a][i] for a, i in zip(config_axes, places, strict=True)}
            if not isinstance(given, OpConfig):
                return load_config(base | swept)
            config = given.model_copy(update=swept)  # A copy keeps the values that its functions captured.
            return config.model_copy(update={"target": read_target(config.target)} if config.target else {})

        for places in itertools.product(*(range(len(values)) for values in axes.values())):
            place = dict(zip(axes, places, strict=True))
            point = {axis: axes[axis][index] for axis, index in place.items()}
            config = config_at(*(place[axis] for axis in config_axes))
            sizes = fixed_sizes | {axis: point[axis] for axis in size_axes}
            if entry.inputs is None:  # Otherwise these are arguments, such as a scale.
                sizes = read_sizes(config, sizes)
            chosen = entry
            if "variant" in axes or "seed" in axes:
                chosen = Entry(
                    config=None,
                    variant=point.get("variant", entry.variant),
                    seed=point.get("seed", entry.seed),
                )
            variant = _variant(config.op, chosen.variant)
            seed = self._document.seed if chosen.seed is None else chosen.seed

            spelt = dict(zip(size_axes, list(sizes)[len(fixed_sizes) :], strict=True))
            settings = vars(config) | sizes | {"variant": variant, "seed": seed}
            swept = [spelt.get(axis, axis) for axis in axes]
            label = ", ".join(f"{axis}={_label(settings[axis])}" for axis in swept)
            title = " ".join((entry.name or f"{config.op} {position}").split())
            name = f"{title} ({label})" if label else title
            if len(name) > MAX_NAME_LENGTH:
                raise InputError(f"its name is longer than the limit of {MAX_NAME_LENGTH} characters")
            seed = seed if self._seed is None else self._seed
            case = Case(next(numbers), name, config, sizes, variant, seed, "target" in axes)
            if entry.inputs is not None and name in read:
                case = replace(case, sizes={}, inputs=read_inputs(config, entry.inputs, self._folder, sizes))
            yield case

    def _config(self, config: object) -> OpConfig | dict[Any, Any]:
        if isinstance(config, Mapping):
            return dict(config)
        if isinstance(config, str | os.PathLike):
            beside = self._folder / config
            # Unlike `Path.is_file`, this is False for a name that is too long or holds a NUL.
            is_path = os.path.isfile(beside) or len(Path(config).parts) > 1  # noqa: PTH113
            is_path |= beside.suffix in (".toml", ".json")  # No namesake elsewhere stands in for a lost file.
            config = beside if is_path else find_shipped(config)
            load_config(config)  # A fault in that file is reported with its name.
            return read_document(config)
        return load_config(config)


def _read(source: object) -> tuple[Mapping[Any, Any], Path | None]:
    """The suite's fields, and their file if they have one."""
    if isinstance(source, str) and source.lstrip().startswith("{") and not os.path.lexists(source):
        return parse_document(source, "the suite"), None
    if is_script(source) or getattr(getattr(source, "config", source), "op", None) == "kernel":
        from dispatcher.authoring.scripts import suite_of

        return suite_of(source)
    if isinstance(source, str | os.PathLike):
        path = find_shipped(source, (SUITE_DIR, CONFIG_DIR))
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


def _axes(entry: Entry, config: Mapping[Any, Any], model_fields: Collection[str]) -> dict[str, list[Any]]:
    """The sweep's lists. Config fields, `seed` and `variant` get their own spelling."""
    axes: dict[str, list[Any]] = {}
    fixed = {fold(key) for key in (*config, *entry.sizes, *entry.model_fields_set)}
    for key, values in tidy_names(entry.sweep).items():
        axis = match(key, ["seed", "variant", *model_fields]) or key
        if axis in axes:
            raise InputError(f"{axis} is given twice; keep one")
        if fold(axis) in fixed and (axis not in model_fields or isinstance(entry.config, Mapping)):
            raise InputError(f"{axis} is both fixed and swept; keep one")
        axes[axis] = values
    return axes


def _sweep_size(entry: Entry) -> int:
    return math.prod(len(values) for values in entry.sweep.values())


def _variant(op: str, name: str | None) -> str | None:
    return None if name is None else str(Router(op, name).asked)


def _label(value: object) -> str:
    if type(value) is int:
        return str(value)
    value = getattr(value, "__name__", value)
    return value if isinstance(value, str) else json.dumps(jsonable(value), separators=(",", ":"))
