"""States each of a kernel's params once, with its type and its value."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from dispatcher.plugin import Constant, Kernel, Launch, TensorSpec


@dataclass
class Interface:
    """A kernel's params with their values, its constants and its generated headers.

    Params come in the order of the kernel's own declaration.
    """

    params: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Constant] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)

    def add(self, kind: str, **values: Any) -> None:
        self.params |= dict.fromkeys(values, kind)
        self.arguments |= values

    def add_tensor(self, kind: str, name: str, tensor: TensorSpec | None, axes: int) -> None:
        self.add_tensors(kind, axes, **{name: tensor})

    def add_tensors(self, kind: str, axes: int, **tensors: TensorSpec | None) -> None:
        """Their addresses, and then their strides; null and zeros for None."""
        self.add(kind, **tensors)
        for name, tensor in tensors.items():
            strides = (0,) * axes if tensor is None else tensor.strides
            if axes == 1:
                self.add("i64", **{f"{name}_stride": strides[0]})
            else:
                self.add(f"i64[{axes}]", **{f"{name}_strides": strides})

    def kernel(self, file: str, entry: str, threads: int, shared: int, min_blocks: int = 1) -> Kernel:
        """For one that does not read `kSharedBytes`: NVRTC warns of an unused constant."""
        return Kernel(file, entry, threads, self.params, self.constants, shared, min_blocks, 1, self.headers)

    def launch(
        self, file: str, entry: str, blocks: int, threads: int, shared: int, min_blocks: int = 1
    ) -> Launch:
        constants = self.constants | ({"kSharedBytes": shared} if shared else {})
        kernel = Kernel(file, entry, threads, self.params, constants, shared, min_blocks, 1, self.headers)
        return Launch(kernel, (blocks, 1, 1), self.arguments, early_start=True)
