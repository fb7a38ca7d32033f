"""One call to validate."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dispatcher.core.call.samples import sample_inputs
from dispatcher.core.contract.config import OpConfig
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

    def arguments(self, emulators: Iterable[str] = ()) -> dict[str, Any]:
        """On the host. Sample inputs that would take one of `emulators` hours are not made."""
        if self.inputs is not None:
            return self.inputs.arguments()
        return sample_inputs(self.config, self.sizes, self.seed, emulators)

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


def set_fields(config: OpConfig) -> dict[str, Any]:
    """Without the defaults, since some follow other fields."""
    return {name: value for name, value in config if name == "op" or name in config.model_fields_set}
