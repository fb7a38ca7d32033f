"""The binding of a device that runs plans."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from dispatcher.core.call.binding import Binding
from dispatcher.core.call.limits import refuse_device_excess
from dispatcher.core.call.request import Request
from dispatcher.core.call.routing import Router, plan_of
from dispatcher.core.compile.program import Program, launch_once
from dispatcher.core.contract.backend import Device, KernelDevice
from dispatcher.core.contract.builder import PlanBuilder
from dispatcher.core.contract.dtypes import poison
from dispatcher.core.contract.op import Call, Op
from dispatcher.core.contract.plan import SCRATCH
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.tensors import NUMPY
from dispatcher.core.tensors.base import HOST, array_at, device_allocator
from dispatcher.core.tensors.dlpack import OWN
from dispatcher.core.tensors.lifetimes import keep_alive
from dispatcher.core.tensors.transfer import download, upload, uploaded_spec
from dispatcher.errors import LaunchError
from dispatcher.support.copies import shallow_copy


def is_staged(request: Request, device: Device) -> bool:
    """Whether the call's tensors are on the host, and the device cannot reach them there."""
    return request.from_host and isinstance(device, KernelDevice) and device.dlpack_device != HOST


def call_on(request: Request, device: Device) -> Call[Any, Any]:
    """The call as that device's kernels will see it."""
    call = request.call
    if not is_staged(request, device):
        return call
    hosted = [name for name in call.arguments if name in request.layouts and name not in request.resident]
    arguments = {**call.arguments, **{name: uploaded_spec(call.arguments[name]) for name in hosted}}
    outputs = {
        name: arguments.get(spec.buffer) or TensorSpec.dense(name, spec.shape, spec.dtype)
        for name, spec in call.outputs.items()
    }
    return replace(call, arguments=arguments, outputs=outputs)


class KernelBinding(Binding):
    def __init__(
        self,
        op: Op[Any, Any],
        request: Request,
        device: KernelDevice,
        router: Router,
        reread: bool,
        flips_poison: bool = False,
    ) -> None:
        super().__init__(op, request, device)
        self._op, self._device, self._router, self._flips_poison = op, device, router, flips_poison
        self._winners = router.winners(request.call.config, device)
        self._staged, self._resident = is_staged(request, device), request.resident
        self._outputs_at = list(request.call.outputs), request.written
        self._places = request.slots | self._slots | {SCRATCH: self._given + len(self._fresh)}
        place = device.dlpack_device
        self._stream = (NUMPY if self.on_host else request.framework).stream_getter(place)
        # `pack` has waited for its upload, and the backend's allocator waits for stream 0.
        settled = {name for name in request.packed if request.frameworks[name] is OWN}
        guests = {request.frameworks[name] for name in request.resident - settled} - {request.framework}
        self._guest_streams = [guest.stream_getter(place) for guest in guests]
        # Nothing can tell a library with unknown streams when its own tensor has been written.
        self._waits = self.on_host or any(
            not request.frameworks[name].knows_streams for name in request.written.values()
        )
        # Nor will its allocator wait for our launches.
        unaware = {name for name, library in request.frameworks.items() if not library.knows_streams}
        self._held = [request.slots[name] for name in unaware]
        self._held_on_stream_0 = [request.slots[name] for name in unaware - settled]
        self._plan(request, reread)

    def resized(self, request: Request) -> KernelBinding:
        """The binding of a request of the same kind, for the hot path alone."""
        if (list(request.call.outputs), request.written) != self._outputs_at:  # An op may choose by sizes.
            return KernelBinding(self._op, request, self._device, self._router, reread=False)
        new = shallow_copy(self)
        new._plan(request, reread=False)
        if not self._waits:  # Hundreds of bindings are kept, and the garbage collector walks all they hold.
            del new.call, new._seen
        return new

    def _plan(self, request: Request, reread: bool) -> None:
        device = self._device
        self._take_sizes(request.call)
        self._seen = seen = call_on(request, device) if self._staged else request.call
        variant = self._router.choose(seen, device.arch, device.target)
        if self._winners and (tuned := self._winners.plan(seen, variant.name)):
            self.variant, plan = tuned
        else:
            self.variant, plan = variant.name, plan_of(variant, seen, device.arch)
        nbytes = self._scratch_bytes = plan.scratch_bytes
        for name in self._slots if self._staged else self._fresh:
            low, high = (seen.arguments.get(name) or seen.outputs[name]).span
            nbytes += high - low
        refuse_device_excess(nbytes, device)
        if plan.scratch_bytes:
            allocator = device_allocator if self.on_host else self._framework.scratch_allocator
            self._allocators.append(allocator(plan.scratch_bytes, device))
        self._program = Program(plan, device, self._places, self._stream(), reread)
        self.edition = self._program.edition

    def is_current(self) -> bool:
        return self._program.is_current(self._stream())

    @property
    def _buffers(self) -> dict[str, TensorSpec]:
        """As they lie on the device."""
        scratch = {SCRATCH: TensorSpec.of_bytes(SCRATCH, self._scratch_bytes)} if self._scratch_bytes else {}
        return self._specs(self._seen) | scratch

    def execute(
        self, values: list[Any], addresses: list[int], owners: list[Any], measure: bool = False
    ) -> tuple[list[Any], float]:
        stream = self._stream()
        self._allocate(values, addresses, stream)
        others = self._other_streams(stream) if self._guest_streams else ()
        for other in others:
            self._device.follow(stream, other)
        if measure or self._waits:
            time_ms = self._run_and_wait(addresses, stream, measure)
        else:
            self._program.launch(addresses, stream)
            time_ms = math.nan
            if held := self._held if stream else self._held_on_stream_0:
                keep_alive(self._device, stream, [owners[slot] for slot in held])
        for other in others:
            self._device.follow(other, stream)
        return self._outputs(values), time_ms

    def _other_streams(self, stream: int) -> set[int]:
        """Those of the call's other libraries, which may be filling a tensor, and may reuse it afterwards."""
        others = {current() for current in self._guest_streams} - {stream}
        if others and self._device.is_capturing(stream):  # A graph cannot wait for work outside it.
            return set(filter(self._device.is_capturing, others))
        return others

    def _run_and_wait(self, addresses: list[int], stream: int, measure: bool) -> float:
        device = self._device
        there, _allocations = self._stage(addresses, stream) if self._staged else (addresses, [])
        if measure:
            self._poison(there, stream)
        spans = {name: (there[self._places[name]], spec.span) for name, spec in self._buffers.items()}
        with (
            self._keeping_inputs(there, stream) if measure and self._op.untrusted else nullcontext(),
            device.regions({name: (ptr + low, ptr + high) for name, (ptr, (low, high)) in spans.items()}),
        ):
            if measure:
                self._program.pack(there)  # The device would sit idle meanwhile, with the clock running.
                time_ms = device.time(lambda: self._program.launch(there, stream), stream)
            else:
                self._program.launch(there, stream)
                device.synchronize(stream)
                time_ms = math.nan
        for name, spec in self._seen.outputs.items() if self._staged else ():
            self._host_view(self.call.outputs[name], addresses)[...] = download(
                there[self._slots[spec.buffer]], spec, device, stream
            )
        return time_ms

    @contextmanager
    def _keeping_inputs(self, addresses: list[int], stream: int) -> Iterator[None]:
        """It looks on the device, where the upload of a host array would hide a change."""
        written = {spec.buffer for spec in self._seen.outputs.values()}

        def content(name: str) -> bytes:
            return download(addresses[self._slots[name]], self._buffers[name], self._device, stream).tobytes()

        before = {name: content(name) for name in self._slots if name not in written}
        yield
        changed = [name for name in before if content(name) != before[name]]
        for name in changed:
            if self._buffers[name].is_dense:  # A @kernel gets any other as a copy.
                old = np.frombuffer(before[name], np.uint8)
                self._device.upload(addresses[self._slots[name]], old, stream)
        if changed:
            raise LaunchError(
                f"{self._op.title(self.call.config)} overwrites its input {' and '.join(changed)}; "
                "if that is meant, make it an output, and name it in in_place"
            )

    def _stage(self, addresses: list[int], stream: int) -> tuple[list[int], list[Any]]:
        there, allocations = list(addresses), []
        for name, spec in self._specs(self.call).items():
            slot = self._slots[name]
            if name in self._resident:
                continue
            if name in self.call.arguments:
                allocation, there[slot] = upload(addresses[slot], spec, self._device, stream)
            else:
                allocation, there[slot] = device_allocator(spec.nbytes, self._device)(stream)
            allocations.append(allocation)
        return there, allocations

    def _poison(self, addresses: list[int], stream: int) -> None:
        """So that an element that no kernel writes, or one made from old scratch, cannot pass as right."""
        fresh = {name: spec for name, spec in self._seen.outputs.items() if spec.buffer == name}
        if self._scratch_bytes:
            fresh[SCRATCH] = self._buffers[SCRATCH]
        for name, spec in fresh.items():
            ptr = addresses[self._places[name]]
            element = bytes(byte ^ 0xFF * self._flips_poison for byte in poison(spec.dtype))
            if self._device.dlpack_device == HOST:
                array_at(ptr, spec).view(f"u{spec.dtype.itemsize}")[...] = int.from_bytes(element)
            else:
                builder = PlanBuilder()
                builder.fill(spec, element)
                launch_once(builder.build(), self._device, {name: (ptr, spec)}, stream)
