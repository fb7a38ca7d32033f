"""A backend that runs whole ops through PyTorch on the CPU, as the target `torch`."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Mapping
from typing import Any

from dispatcher.errors import InputError, UnsupportedError
from dispatcher.plugin import Array, Backend, BackendStatus, Call, LibraryDevice, hookimpl

API_VERSION = 1


class TorchDevice(LibraryDevice):
    target = "torch:cpu"
    name = "PyTorch on the CPU"

    def refusal(self, op: str, call: Call[Any, Any]) -> str | None:
        from dispatcher_torch_backend import ops  # It imports PyTorch, which discovery must not wait for.

        return ops.refusal(op, call)

    def execute(
        self, op: str, call: Call[Any, Any], inputs: Mapping[str, Any]
    ) -> tuple[dict[str, Array], float]:
        from dispatcher_torch_backend import ops

        start = time.perf_counter()
        outputs = ops.execute(op, call, inputs)
        return outputs, (time.perf_counter() - start) * 1e3


class TorchBackend(Backend):
    name = "torch"
    _device = TorchDevice()

    def status(self) -> BackendStatus:
        if importlib.util.find_spec("torch") is None:
            return BackendStatus(problem="PyTorch is not installed", fix="pip install torch")
        return BackendStatus([self._device])

    def device(self, spec: str | None) -> TorchDevice:
        if spec not in (None, "cpu"):
            raise InputError(f"the torch backend has no device {spec!r}; expected 'cpu'")
        if (status := self.status()).problem:
            raise UnsupportedError(f"{status.problem}: {status.fix}")
        return self._device


@hookimpl
def dispatcher_backends() -> list[Backend]:
    return [TorchBackend()]
