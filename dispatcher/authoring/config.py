"""All that `@kernel` was told."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, TypeAlias

from pydantic import InstanceOf

from dispatcher.authoring.signature import Axes
from dispatcher.authoring.source import KernelSource
from dispatcher.errors import InputError
from dispatcher.plugin import Constant, DType, OpConfig, nearest

Extent: TypeAlias = int | tuple[int, ...] | Callable[..., int | tuple[int, ...]]


@dataclass(frozen=True, eq=False, repr=False)
class Definition:
    name: str
    source: KernelSource
    reference: Callable[..., Any]
    inputs: Mapping[str, Axes]
    outputs: Mapping[str, Axes]
    sizes: tuple[str, ...]
    """Those that the inputs give."""
    out_sizes: Mapping[str, Callable[..., int]]
    arguments: tuple[str, ...]
    """The C++ function's, in its order: names of inputs, outputs and sizes."""
    threads: Extent
    grid: Extent
    shared_bytes: Extent
    tiled: tuple[str, ...]
    """The matrices that reach the function as types of the tile layer."""
    out_dtypes: Mapping[str, DType]
    in_place: Mapping[str, str]
    """The input that an output overwrites."""
    zero_outputs: bool
    constants: Mapping[str, Constant]
    alternatives: Mapping[str, tuple[Constant, ...]]
    """The values of those constants that have several, for tuning. The first is in `constants`."""
    bound: Callable[..., Any] | None
    flops: float | Callable[..., float]
    sample_sizes: tuple[Mapping[str, int], ...]
    sample_inputs: Callable[..., Any] | None

    @property
    def __name__(self) -> str:
        """Reports show a config's function by its name."""
        return self.name

    @property
    def tuning_name(self) -> str:
        """What stored winners know it by, whichever variable holds it."""
        fixed = (f"{name}={value}" for name, value in self.constants.items() if name not in self.alternatives)
        return " ".join([self.source.function, *fixed])

    @property
    def fixed_sizes(self) -> dict[str, int]:
        return {name: value for name, value in self.constants.items() if isinstance(value, int)}

    def shape(self, axes: Axes, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in axes)

    def __repr__(self) -> str:
        return f"<{self.name} in {self.source.path.name}>"

    def __deepcopy__(self, memo: object) -> Definition:
        return self


class KernelConfig(OpConfig):
    op: Literal["kernel"] = "kernel"
    definition: InstanceOf[Definition]


def evaluate(label: str, option: Any, known: Mapping[str, Any]) -> Any:
    """An option's value. A function gets those of `known` that it names."""
    if not callable(option):
        return option
    arguments = wanted(label, option, known)
    try:
        return option(**arguments)
    except MemoryError:
        raise
    except Exception as error:
        raise raised_by(f"the function for {label}", error) from error


def raised_by(name: str, error: Exception) -> InputError:
    """For a user's function that the handler's own frame has called."""
    frame = traceback.extract_tb(error.__traceback__)[:2][-1]
    return InputError(f"{frame.filename}:{frame.lineno}: {name} raised {error!r}")


def wanted(label: str, function: Callable[..., Any], known: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        return dict(known)
    for name, each in parameters.items():
        if name not in known and each.default is each.empty:
            raise InputError(f"the function for {label} takes {name!r}{nearest(name, known)}")
    return {name: known[name] for name in parameters if name in known}


def counts(label: str, extent: Extent, sizes: Mapping[str, int], most: int = 3) -> tuple[int, int, int]:
    """Its one to `most` integers, filled up with ones."""
    value = evaluate(label, extent, sizes)
    parts = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not 1 <= len(parts) <= most or not all(isinstance(it, Integral) and int(it) >= 0 for it in parts):
        expected = "an integer" if most == 1 else "one to three integers"
        raise InputError(f"{label} is {value!r:.60}; expected {expected} from 0 up")
    x, y, z = (*map(int, parts), 1, 1)[:3]
    return x, y, z
