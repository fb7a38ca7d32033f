"""One call to validate."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dispatcher.core.call.request import Request
from dispatcher.core.call.routing import is_empty
from dispatcher.core.call.samples import sample_inputs
from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.op import Op
from dispatcher.core.contract.work import Work
from dispatcher.core.plugins.registry import registry
from dispatcher.errors import InputError
from dispatcher.support.json_values import jsonable
from dispatcher.validation.inputs import Inputs


@dataclass(frozen=True)
class Case:
    number: int
    name: str
    config: OpConfig
    sizes: dict[str, Any]
    variant: str | None
    seed: int
    named_for_target: bool = False
    """Whether its config's target is swept, and so a part of its name."""
    inputs: Inputs | None = None
    """In place of the op's sample inputs. They travel with the case, as a node may not see their file."""
    diagnosed: bool = True
    """Whether a fault is looked into, or only its status counts."""

    @property
    def key(self) -> str:
        """Equal where the config's values and the sizes are."""
        return repr((dict(self.config), sorted(self.sizes.items())))

    def arguments(self, emulators: Iterable[str] = ()) -> dict[str, Any]:
        """On the host. Sample inputs that would take one of `emulators` hours are not made."""
        if self.inputs is not None:
            return self.inputs.arguments()
        return sample_inputs(self.config, self.sizes, self.seed, emulators)

    def extents(self) -> dict[str, int]:
        """The sizes that every call has, as against its options. For an op with no model, the given ones."""
        if model := self._op.sizes_type(self.config):
            return model.read(self.config, self.sizes).extents(self.config)
        return {name: value for name, value in self.sizes.items() if type(value) is int}

    def has_outline(self) -> bool:
        """Whether `work` needs no inputs made."""
        return self._outlined_work() is not None

    def work(self) -> Work:
        """Raises `InputError` for sizes that the op refuses."""
        return self._outlined_work() or self._op.work(self.request().call)

    def check(self) -> None:
        """Raises `InputError` unless it is a valid call with something to compute."""
        request = self.request()
        request.checked_inputs()
        if is_empty(request.call):
            raise InputError("the outputs are empty")

    def as_suite(self) -> str | None:
        """The JSON of a suite of this case alone. None where it holds code, or tensors from memory."""
        if self.inputs is not None and self.inputs.table is None:
            return None
        data = {"sizes": self.sizes} if self.inputs is None else {"inputs": self.inputs.table}
        entry = {"name": self.name, "config": set_fields(self.config), **data, "seed": self.seed}
        try:
            return json.dumps({"case": entry | ({"variant": self.variant} if self.variant else {})})
        except TypeError:
            return None

    @property
    def _op(self) -> Op[Any, Any]:
        return registry().op(self.config.op)

    def _outlined_work(self) -> Work | None:
        return self._op.sample_work(self.config, np.random.default_rng(self.seed), **self.sizes)

    def request(self) -> Request:
        return Request(self._op, self.config, (), self.arguments(), None)


def set_fields(config: OpConfig) -> dict[str, Any]:
    """Without the defaults, since some follow other fields."""
    return {name: value for name, value in config if name == "op" or name in config.model_fields_set}


def shown(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A config's fields as a report has them."""
    return {name: jsonable(getattr(x, "__name__", x)) for name, x in fields.items() if name != "target"}
