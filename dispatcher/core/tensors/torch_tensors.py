"""PyTorch tensors. Only made once the caller has imported PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.dtypes import ELEMENT_TYPES, DType
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.tensors.base import HOST, Allocator, Finisher, Framework, Layout, Place
from dispatcher.errors import InputError

_TRACED = (
    "is under a PyTorch tracer, transform or dispatch mode, which cannot see a dispatcher's launches; "
    "use dispatcher.torch.Operator, which is a custom op"
)


def numpy_dtype(name: str, dtype: Any) -> DType:
    """For the PyTorch dtype of the tensor `name`."""
    known = ELEMENT_TYPES.get(str(dtype).removeprefix("torch."))
    if known is None:
        raise InputError(f"{name} has dtype {dtype}, which no kernel takes")
    return known.dtype


def redefines(kind: type, hook: str, torch: Any) -> bool:
    """Whether a subclass of `torch.Tensor` has a `__torch_function__` or `__torch_dispatch__` of its own."""
    for base in kind.__mro__:
        if base is torch.Tensor or base is torch.nn.Parameter:
            break
        if hook in base.__dict__:
            return base.__dict__[hook] is not torch._C._disabled_torch_function_impl
    return False


def subclass_refusal(kind: type) -> str:
    """For a class that `redefines` a hook. It reads on from the argument's name."""
    if kind.__name__ == "CausalBias":
        return (
            "is a CausalBias, whose memory does not hold the mask; leave it out, and give the config "
            'mask="bottom_right" for causal_lower_right, or mask="top_left" for causal_upper_left'
        )
    return (
        f"is a {kind.__name__}, which redefines PyTorch's operations, so its memory may not hold its value; "
        "expected a plain tensor. If it does hold it, pass tensor.as_subclass(torch.Tensor)"
    )


def tracing_test(torch: Any) -> Callable[[], bool]:
    """Tells whether anything records or transforms PyTorch's operations on this thread."""
    native = torch._C
    modes, function_mode = native._len_torch_dispatch_stack, native._is_torch_function_mode_enabled
    transforms, jit = native._are_functorch_transforms_active, native._is_tracing

    def is_traced() -> bool:
        if modes() or transforms() or jit():
            return True
        # Tracing before dispatch has a stack of its own. It is slow to ask, and comes with a function mode.
        return bool(
            function_mode() and native._dispatch_tls_is_dispatch_key_included(native.DispatchKey.PreDispatch)
        )

    return is_traced


class TorchFramework(Framework):
    knows_streams = True

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._grad_enabled = torch.is_grad_enabled
        self._is_traced, self._forward_ad = tracing_test(torch), torch.autograd.forward_ad
        self._theirs = {ours.dtype: getattr(torch, name, None) for name, ours in ELEMENT_TYPES.items()}
        self._ours = {theirs: ours for ours, theirs in self._theirs.items()}
        # Inductor's allocation on the current GPU, which skips the parser of arguments and the dispatcher.
        self._empty_here = torch._C._dynamo.guards._empty_strided_cuda
        self._current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
        self._places: dict[Any, Place] = {}

    def probe(self, tensor: Any) -> tuple[Any, int, Any]:
        needs_grad, negated = tensor.requires_grad and self._grad_enabled(), tensor.is_neg()
        try:
            signature = tensor.shape, tensor.stride(), tensor.dtype, tensor.device, needs_grad, negated
            return signature, tensor.data_ptr(), tensor
        except RuntimeError as error:
            cause = _TRACED if self._is_traced() else f"has no strided memory of its own: {error}"
            raise InputError(cause) from error

    def layout(self, name: str, tensor: Any, signature: Any) -> Layout:
        shape, strides, dtype, device, needs_grad, negated = signature
        # Under `torch.jit.trace` a tensor has memory, but its sizes are tensors.
        if self._is_traced() and (not tensor.data_ptr() or self._torch.jit.is_tracing()):
            raise InputError(f"{name} {_TRACED}")
        if needs_grad:
            raise InputError(
                f"{name} requires a gradient, which a dispatcher does not record; "
                "use dispatcher.torch.Operator, call under torch.no_grad(), or detach it"
            )
        if negated:
            raise InputError(f"{name} is a lazily negated view; call resolve_neg() on it")
        known = self._ours[dtype] if dtype in self._ours else numpy_dtype(name, dtype)
        if (place := self._places.get(device)) is None:
            if device.type not in ("cpu", "cuda"):
                raise InputError(f"{name} is on {device}; expected the CPU or a GPU")
            place = HOST if device.type == "cpu" else (int(tensor.__dlpack_device__()[0]), device.index)
            self._places[device] = place
        return Layout(tuple(shape), strides, known, place)

    def allocator(self, spec: TensorSpec, device: KernelDevice | None) -> Allocator:
        shape, strides = tuple(map(int, spec.shape)), tuple(map(int, spec.strides))
        index = device.dlpack_device[1] if device else None
        return partial(self._allocate, shape, strides, self._theirs[spec.dtype], index)

    def scratch_allocator(self, nbytes: int, device: KernelDevice) -> Allocator:
        # PyTorch's allocator knows its streams, and gives a graph that is being captured a pool of its own.
        return partial(self._allocate, (int(nbytes),), (1,), self._torch.uint8, device.dlpack_device[1])

    def _allocate(
        self, shape: Any, strides: Any, dtype: Any, index: int | None, stream: int
    ) -> tuple[Any, int]:
        if index is not None and self._current_gpu() == index:
            tensor = self._empty_here(shape, strides, dtype)
        else:
            where = "cpu" if index is None else f"cuda:{index}"
            tensor = self._torch.empty_strided(shape, strides, dtype=dtype, device=where)
        return tensor, tensor.data_ptr()

    def stream_getter(self, place: Place) -> Callable[[], int]:
        return partial(self._torch._C._cuda_getCurrentRawStream, place[1])  # The public call takes 7 us.

    def guard(self) -> Callable[[list[Any]], None]:
        return self._refuse_unseen

    def _refuse_unseen(self, values: list[Any]) -> None:
        """A trace would hold the output's allocation without the launch, and a tangent would be dropped."""
        if self._is_traced():
            raise InputError(f"this call {_TRACED}")
        if self._forward_ad._current_level >= 0 and self._torch._C._is_fwd_grad_enabled():
            tensors = (value for value in values if isinstance(value, self._torch.Tensor))
            if any(self._forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
                raise InputError(
                    "an argument carries a forward-mode gradient, which neither a dispatcher nor "
                    "dispatcher.torch.Operator can pass on; detach it"
                )

    def finisher(self, fresh: bool) -> Finisher | None:
        return None if fresh else self._note_change

    def _note_change(self, output: Any, like: Any) -> Any:
        if not output.is_inference():
            self._torch.autograd.graph.increment_version(output)  # Autograd may have saved the old values.
        return output


class OpaqueTorchFramework(TorchFramework):
    """For the subclasses whose memory may not be their value. Chosen by type, so others pay nothing."""

    def probe(self, tensor: Any) -> tuple[Any, int, Any]:
        raise InputError(_TRACED if self._is_traced() else subclass_refusal(type(tensor)))
