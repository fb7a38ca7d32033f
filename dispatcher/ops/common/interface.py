"""States each of a kernel's params once, with its type and its value."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

from dispatcher.plugin import Constant, Kernel, Launch, TensorSpec


@dataclass(slots=True)
class Interface:
    """A kernel's params with their values, its constants and its generated headers.

    Params come in the order of the kernel's own declaration.
    """

    params: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Constant] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)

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
        return _kernel(file, entry, threads, shared, min_blocks, cluster, names, *constants.values())

    def launch(
        self, file: str, entry: str, blocks: int, threads: int, shared: int, min_blocks: int = 1
    ) -> Launch:
        if shared:
            self.constants["kSharedBytes"] = shared
        kernel = self.kernel(file, entry, threads, shared, min_blocks)
        self.constants.pop("kSharedBytes", None)
        return Launch(kernel, (blocks, 1, 1), self.arguments, True)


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
