"""States each of a kernel's params once, with its type and its value."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any, ClassVar

from dispatcher.plugin import Call, Constant, Kernel, Launch, TensorSpec

_traits = attrgetter(
    "file", "entry", "threads", "shared_bytes", "min_blocks", "cluster", "constants", "headers"
)


@dataclass(slots=True)
class Interface:
    """A kernel's params with their values, its constants and its generated headers.

    Params come in the order of the kernel's own declaration.
    """

    params: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Constant] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)
    _earlier: list[tuple[Interface, Kernel]] | None = None
    is_new: ClassVar[bool] = True
    """If not, it comes filled in for other sizes, and what those do not change need not be added again."""

    @staticmethod
    def of(call: Call[Any, Any], *key: Hashable) -> Interface:
        """For a launch whose names and types of params follow from `key` and the kind of call.

        So must whatever is added only `if interface.is_new`.
        """
        earlier: list[tuple[Interface, Kernel]] = call.for_any_sizes(_none_yet, *key)
        if not earlier:
            return Interface(_earlier=earlier)
        first = earlier[0][0]
        return _Revised(
            first.params, first.arguments.copy(), first.constants.copy(), first.headers.copy(), earlier
        )

    def add(self, kind: str, **values: Any) -> None:
        for name in values:
            self.params[name] = kind
        self.arguments |= values

    def add_tensor(self, kind: str, name: str, tensor: TensorSpec | None, axes: int) -> None:
        self.add_tensors(kind, axes, **{name: tensor})

    def add_tensors(self, kind: str, axes: int, **tensors: TensorSpec | None) -> None:
        """Their addresses, and then their strides; null and zeros for None."""
        params, arguments = self.params, self.arguments
        arguments |= tensors
        for name in tensors:
            params[name] = kind
        for name, tensor in tensors.items():
            steps, params[steps], zeros = _strides_of(name, axes)
            arguments[steps] = zeros if tensor is None else tensor.strides[0] if axes == 1 else tensor.strides

    def kernel(
        self, file: str, entry: str, threads: int, shared: int, min_blocks: int = 1, cluster: int = 1
    ) -> Kernel:
        """For one that does not read `kSharedBytes`: NVRTC warns of an unused constant."""
        params, constants = self.params, self.constants
        names = tuple(params), tuple(params.values()), tuple(self.headers.items()), tuple(constants)
        kernel = _kernel(file, entry, threads, shared, min_blocks, cluster, names, *constants.values())
        if self._earlier == []:
            self._earlier.append(
                (Interface(params, self.arguments.copy(), constants.copy(), self.headers), kernel)
            )
        return kernel

    def launch(
        self, file: str, entry: str, blocks: int, threads: int, shared: int, min_blocks: int = 1
    ) -> Launch:
        if shared:
            self.constants["kSharedBytes"] = shared
        kernel = self.kernel(file, entry, threads, shared, min_blocks)
        self.constants.pop("kSharedBytes", None)
        return Launch(kernel, (blocks, 1, 1), self.arguments, True)


class _Revised(Interface):
    """Its params are declared, and it takes only their values."""

    __slots__ = ()
    is_new = False

    def add(self, kind: str, **values: Any) -> None:
        self.arguments |= values

    def add_tensors(self, kind: str, axes: int, **tensors: TensorSpec | None) -> None:
        arguments = self.arguments
        for name, tensor in tensors.items():
            steps, _, zeros = _strides_of(name, axes)
            arguments[name] = tensor
            arguments[steps] = zeros if tensor is None else tensor.strides[0] if axes == 1 else tensor.strides

    def kernel(
        self, file: str, entry: str, threads: int, shared: int, min_blocks: int = 1, cluster: int = 1
    ) -> Kernel:
        assert self._earlier
        known = self._earlier[0][1]
        asked = file, entry, threads, shared, min_blocks, cluster, self.constants, self.headers
        if asked == _traits(known):
            return known
        return super().kernel(file, entry, threads, shared, min_blocks, cluster)


def _none_yet(call: Call[Any, Any], *key: Hashable) -> list[Any]:
    return []


@cache
def _strides_of(name: str, axes: int) -> tuple[str, str, Any]:
    """The param's name, its type, and its value for no tensor."""
    return (f"{name}_stride", "i64", 0) if axes == 1 else (f"{name}_strides", f"i64[{axes}]", (0,) * axes)


@lru_cache(maxsize=1024, typed=True)
def _kernel(
    file: str,
    entry: str,
    threads: int,
    shared: int,
    min_blocks: int,
    cluster: int,
    names: Any,
    *values: Constant,
) -> Kernel:
    """The same object for each shape that needs it, so that its layout and its key are worked out once."""
    fields, kinds, headers, constants = names
    params, constants = dict(zip(fields, kinds, strict=True)), dict(zip(constants, values, strict=True))
    return Kernel(file, entry, threads, params, constants, shared, min_blocks, cluster, dict(headers))
