"""A tensor that is not computed until something other than our kernels wants its elements.

A causal mask, or RoPE's cosines, follow from a few values that a kernel takes in their place. That is safe
only while nobody can have changed the tensor, and a version counter cannot tell: inference mode has none, and
`.data` and NumPy go around it. A tensor that has no memory yet cannot have been changed.
"""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_map_only

from dispatcher.errors import UnsupportedError
from dispatcher.torch.custom_op import is_plain_eager

_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")
_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")),
}


class Recipe(Protocol):
    def build(self) -> Any: ...


class LazyTensor(torch.Tensor):  # type: ignore[misc]
    """Any use but a look at its shape or type builds the plain tensor, which stands for it from then on."""

    _recipe: Any
    _value: Any
    _made_in_capture: bool

    def __new__(cls, recipe: Recipe, shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._recipe, self._value, self._made_in_capture = recipe, None, is_capturing()
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and type(args[0]) is cls and args[0]._value is None:
            if func in _METADATA:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if func is torch.Tensor.to:  # accelerate sends every argument to its layer's device.
                probe = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
                if probe.to(*map(plain, args[1:]), **kwargs) is probe:
                    return args[0]
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def can_be_lazy(device: Any) -> bool:
    """Tracers and transforms need plain tensors."""
    return not torch.compiler.is_compiling() and is_plain_eager(torch.empty(0, device=device))


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def recipe_of(tensor: Any) -> Any:
    """What a lazy tensor would be built from, or None if it is plain or has been built."""
    if type(tensor) is not LazyTensor or tensor._value is not None:
        return None
    if not tensor._made_in_capture and not torch.compiler.is_compiling() and is_capturing():
        raise UnsupportedError(
            "a mask or a rotary embedding made before this CUDA graph has no memory that the graph could "
            "read again; pass its .clone(), or make it inside the capture"
        )
    return tensor._recipe


def plain(tensor: Any) -> Any:
    if type(tensor) is not LazyTensor:
        return tensor
    if (recipe := recipe_of(tensor)) is not None:
        tensor._value = recipe.build()
    return tensor._value
