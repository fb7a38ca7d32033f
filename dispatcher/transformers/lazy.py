"""A tensor with a recipe, which our kernels take in its place until something else wants its elements.

A causal mask follows from a few values. To use those is safe only while nobody can have changed the tensor,
and a version counter cannot tell: inference mode has none, and `.data` and NumPy go around it. A tensor that
has no memory yet cannot have been changed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from dispatcher.errors import UnsupportedError
from dispatcher.torch.custom_op import is_plain_eager

_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")
_METADATA = (
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")),
)


def lazy(recipe: Any, build: Callable[[], Any], shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    """What `build` gives, for which `recipe_of` gives `recipe`. Ask `can_be_lazy` first."""
    if not torch.compiler.is_dynamo_compiling():
        return _Unbuilt(recipe, build, shape, dtype, device)
    value = build()
    tensor = value[...].as_subclass(_Traced)
    tensor._recipe, tensor._value = recipe, value
    return tensor


class _Unbuilt(torch.Tensor):  # type: ignore[misc]
    """Any use but a look at its shape or type builds the plain tensor, which stands for it from then on."""

    _recipe: Any
    _build: Callable[[], Any]
    _value: Any
    _made_in_capture: bool

    def __new__(cls, recipe: Any, build: Any, shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._recipe, self._build, self._value, self._made_in_capture = recipe, build, None, is_capturing()
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and type(args[0]) is cls and args[0]._value is None:
            if func in _METADATA:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if func is torch.Tensor.contiguous and not kwargs:  # `generate` asks, for a static cache.
                build = args[0]._build
                args[0]._build = lambda: build().contiguous()
                return args[0]
            if func is torch.Tensor.to:  # accelerate sends every argument to its layer's device.
                probe = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
                if probe.to(*map(plain, args[1:]), **kwargs) is probe:
                    return args[0]
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Traced(torch.Tensor):  # type: ignore[misc]
    """The same under `torch.compile`, where it is the compiler that leaves an unused tensor unbuilt."""

    _recipe: Any
    _value: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            return func(args[0]._value, *args[1:], **(kwargs or {}))
        args, kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def can_be_lazy(device: Any) -> bool:
    """Tracers other than `torch.compile` and `torch.export`, and transforms, need plain tensors."""
    return torch.compiler.is_compiling() or is_plain_eager(torch.empty(0, device=device))


def is_capturing() -> bool:
    if torch.compiler.is_compiling():
        return False
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def recipe_of(tensor: Any) -> Any:
    """None if the tensor is plain, or something has used its elements."""
    if type(tensor) is _Traced:  # A graph break may have let it out.
        return None if is_capturing() else tensor._recipe
    if type(tensor) is not _Unbuilt or tensor._value is not None:
        return None
    if not tensor._made_in_capture and is_capturing():
        raise UnsupportedError(
            "a mask or a rotary embedding made before this CUDA graph has no memory that the graph could "
            "read again; pass its .clone(), or make it inside the capture"
        )
    return tensor._recipe


def plain(tensor: Any) -> Any:
    if type(tensor) is _Traced:
        tensor._recipe = None
        return tensor._value
    if type(tensor) is not _Unbuilt:
        return tensor
    if recipe_of(tensor) is not None:
        tensor._value = tensor._build()
    return tensor._value
