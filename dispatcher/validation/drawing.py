"""Random cases, drawn from the annotations of an op's config and sizes.

One field is drawn at a time, and kept if the op takes the case. So no rule of an op is repeated here.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic_core import PydanticOmit

from dispatcher.core.config.loading import load_config
from dispatcher.core.plugins.registry import registry
from dispatcher.errors import InputError
from dispatcher.validation.case import Case, set_fields
from dispatcher.validation.suite import Suite

_MAX_SECONDS = 0.5
"""Of one case on the emulator, as its op estimates."""
_TRIES = 8
_ATTEMPTS = 100
_FLOATS = (-0.25, 0.0, 0.02, 0.3, 1.0, 2.5, 30.0)
_FACTORS = (0.01, 0.5, 1.0, 3.0, 50.0)
_OPTION_TYPICAL = 32


class RandomSuite(Suite):
    """`count` cases. Each keeps what a case of `source` sets; with None, any op's fields are all drawn."""

    def __init__(
        self, source: object, count: int, seed: int | None, select: Sequence[str], variant: str | None
    ) -> None:
        self._count, self._every_op = count, source is None
        if source is None:
            source = {"name": "random", "case": list(_one_of_each_op())}
        super().__init__(source, seed, select, variant)
        ops = {case.config.op: case.config for case in super()._expand()}
        bare = [name for name, config in ops.items() if registry().op(name).sizes_type(config) is None]
        self.notes += [f"No sizes are drawn for {name}, which has no sizes_type." for name in bare]

    def arguments(self, case: Case) -> list[str] | None:
        if text := case.as_suite():
            return [text]
        again = [f"--case={case.name}"] if self._every_op else self.path and super().arguments(case)
        return [*again, f"--random={self._count}"] if again else None

    def _expand(self, read: Container[str] = ()) -> Iterator[Case]:
        if any(entry.inputs is not None for entry in self._document.case):
            raise InputError(f"{self._title} has cases with their own inputs, so nothing can be drawn")
        models = list(super()._expand())
        order = np.random.default_rng(models[0].seed).permutation(len(models))
        for number in range(self._count):
            model = models[order[number % len(models)]]
            # A @kernel's cases are named for sizes that are about to be drawn anew.
            title = model.name.partition(" (")[0] if model.config.op == "kernel" else model.name
            case = replace(model, number=number, name=f"{title} (random {number + 1})")
            yield draw(case, () if self._every_op else set_fields(case.config)) if case.name in read else case


def draw(model: Case, fixed: Container[str] = ()) -> Case:
    """A valid case with the model's sizes and `fixed` config fields. Its seed and number decide the rest."""
    rng = np.random.default_rng([model.seed, model.number])
    for _ in range(_ATTEMPTS):
        with suppress(Exception):  # A plugin may refuse odd sizes with any error.
            case = _attempt(model, fixed, rng)
            case.check()
            return case
    return model  # Running it says what is wrong.


def _attempt(case: Case, fixed: Container[str], rng: np.random.Generator) -> Case:
    # Options hide each other's paths, so some cases have few and some many.
    chance = rng.choice([0.1, 0.3, 0.6])
    limit = max(_MAX_SECONDS, case.work().emulator_seconds)

    def with_field(schema: Mapping[str, Any], typical: Any, change: Callable[[Any], Case]) -> Case:
        is_option = typical is None or typical is False
        for _ in range(_TRIES if schema and not (is_option and rng.random() > chance) else 0):
            with suppress(Exception):
                changed = change(_value(schema, typical, rng, far=case.has_outline()))
                if changed.work().emulator_seconds <= limit:
                    return changed
        return case

    op, config_type = registry().op(case.config.op), type(case.config)
    for name, field in config_type.model_fields.items():
        if name not in ("op", "target") and name not in fixed:
            typical = getattr(case.config, name) if field.is_required() else field.default
            schema = _schema(config_type, name)
            if type(typical) is int:  # Models have these, and so the tuned kernels do.
                schema = {"anyOf": [schema, {"enum": [typical, typical // 2]}]}
            # A command cannot hold a function, and can draw it again only where it needs no suite.
            if not fixed and (
                functions := [x.config[name] for x in op.options() if callable(x.config.get(name))]
            ):
                schema = {"anyOf": [schema, schema, {"enum": functions}]} if schema else {"enum": functions}
            case = with_field(schema, typical, _setter(case, "config", name))
    if sizes_type := op.sizes_type(case.config):
        typicals = {name: field.default for name, field in sizes_type.model_fields.items()} | case.extents()
        for name in map(str, rng.permutation([name for name in typicals if name not in case.sizes])):
            case = with_field(_schema(sizes_type, name), typicals[name], _setter(case, "sizes", name))
    return case


def _setter(case: Case, part: str, name: str) -> Callable[[Any], Case]:
    if part == "sizes":
        return lambda value: replace(case, sizes=case.sizes | {name: value})
    return lambda value: replace(case, config=case.config.model_copy(update={name: value}))


@cache
def _schema(model: type[BaseModel], name: str) -> dict[str, Any]:
    """A field's JSON Schema. It is empty where no value can be drawn, as for a function."""
    field = model.model_fields[name]
    annotation: Any = Annotated[field.annotation, None, *field.metadata]
    try:
        schema = TypeAdapter(annotation).json_schema()
    except (PydanticUserError, PydanticOmit):
        return {}
    kinds = [{"enum": [kind["const"]]} if "const" in kind else kind for kind in schema.get("anyOf", [schema])]
    kinds = list(filter(_is_drawable, kinds))
    if any(kind.get("type") == "number" for kind in kinds):
        kinds = [kind for kind in kinds if kind.get("type") != "integer"]
    return {"anyOf": kinds} if kinds else {}


def _is_drawable(schema: Mapping[str, Any]) -> bool:
    if schema.get("type") == "array":
        return _is_drawable(schema.get("items", {}))
    return "enum" in schema or schema.get("type") in ("boolean", "integer", "number")


def _value(schema: Mapping[str, Any], typical: Any, rng: np.random.Generator, far: bool) -> Any:
    def one_of(choices: Sequence[Any]) -> Any:
        return choices[int(rng.integers(len(choices)))]

    if "anyOf" in schema:
        return _value(one_of(schema["anyOf"]), typical, rng, far)
    if "enum" in schema:
        return one_of(schema["enum"])
    if schema["type"] == "array":
        return [_value(schema["items"], None, rng, far) for _ in range(rng.integers(1, 5))]
    if schema["type"] == "boolean":
        return not typical or bool(rng.integers(2))
    if schema["type"] == "number":
        return typical * one_of(_FACTORS) if typical else one_of(_FLOATS)
    step, highest = schema.get("multipleOf", 1), schema.get("maximum", 2**31)
    most = (typical or _OPTION_TYPICAL) * (128 if far and rng.random() < 0.15 else 4)
    return min(step * _integer(max(min(most, highest) // step, 1), rng), highest)


def _integer(most: int, rng: np.random.Generator) -> int:
    """Up to about `most`, and mostly a multiple of a tile or one beside it. Tiles are powers of two."""
    tile = 1 << int(rng.integers(0, most.bit_length(), 2).max())
    if rng.random() < 0.3:
        return int(rng.integers(tile // 2, min(2 * tile, most) + 1))
    tiles = int(rng.choice([1, 1, 2, 3]))
    return tile * min(tiles, most // tile) + int(rng.choice([-1, 0, 0, 1]))


def _one_of_each_op() -> Iterator[dict[str, Any]]:
    """But for an op whose config needs a value that cannot be drawn."""
    for name in sorted(registry().ops):
        model: Any = registry().op(name).config_type
        needed = [key for key, field in model.model_fields.items() if field.is_required() and key != "op"]
        if all(_schema(model, key) for key in needed):
            fields = {
                key: _value(_schema(model, key), None, np.random.default_rng(0), far=False) for key in needed
            }
            yield {"name": name, "config": load_config({"op": name, **fields})}
