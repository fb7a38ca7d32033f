"""`@kernel`: a CUDA kernel and a NumPy function, as a dispatcher. One op serves them all."""

from dispatcher.authoring.decorator import kernel

__all__ = ["kernel"]
