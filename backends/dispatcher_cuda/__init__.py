"""The `cuda` backend: NVRTC compiles, and CuPy loads and launches."""

from dispatcher.plugin import Backend, hookimpl
from dispatcher_cuda.backend import CudaBackend

__all__ = ["dispatcher_backends"]


@hookimpl
def dispatcher_backends() -> list[Backend]:
    return [CudaBackend()]
