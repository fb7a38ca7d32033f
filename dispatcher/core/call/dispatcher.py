"""The object that users call."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from dispatcher.core.call.binding import Binding, LibraryBinding
from dispatcher.core.call.kernel_binding import KernelBinding, call_on
from dispatcher.core.call.limits import refuse_host_excess, refuse_hours, refuse_reference_excess
from dispatcher.core.call.numbers import NumberSlot, take_numbers
from dispatcher.core.call.request import HostInputs, Request, Tensors, flatten, kind_of
from dispatcher.core.call.result import Result, one_or_tuple
from dispatcher.core.call.routing import Explanation, Router, is_empty
from dispatcher.core.call.sanitizing import first_run, run_again, sanitizer_finding
from dispatcher.core.call.screening import screen_distances, screening_gpu
from dispatcher.core.call.unwritten import expect_written
from dispatcher.core.check.compare import check_outputs, expect_mode, judge
from dispatcher.core.check.diagnosis.diagnose import diagnosed
from dispatcher.core.check.diagnosis.error_map import ErrorMap
from dispatcher.core.check.verdict import Check
from dispatcher.core.compile.loaded import Edition, load_kernels
from dispatcher.core.config.loading import load_config
from dispatcher.core.contract.backend import Device, KernelDevice, LibraryDevice
from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.dtypes import Array, DType
from dispatcher.core.contract.expect import describe, expect_tensor
from dispatcher.core.contract.kernel import Kernel
from dispatcher.core.contract.op import Call, Op, Variant
from dispatcher.core.contract.work import Work
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import (
    choose_target,
    device_for,
    emulates_kernels,
    get_device,
    parse_target,
)
from dispatcher.core.tensors import probe_all
from dispatcher.core.tensors.base import HOST
from dispatcher.core.tensors.dlpack import OWN
from dispatcher.core.tensors.lifetimes import release_finished
from dispatcher.core.tensors.packed import Packed, pack_on_device, tensor_of
from dispatcher.errors import InconclusiveError, InputError, MismatchError, UnsupportedError
from dispatcher.hardware.architecture import Architecture
from dispatcher.hardware.architectures import get_architecture
from dispatcher.support.forks import delays_forks

_REMEMBERED_SIGNATURES = 512
_REMEMBERED_KINDS = 64


@delays_forks()
def setup_dispatcher(
    config: Any, target: str | None = None, variant: str | Variant[Any, Any] | None = None
) -> Dispatcher:
    """A dispatcher for `config`: a model, a dict, the path of a TOML or JSON file, or a shipped name.

    `target` is `backend[:device]`, such as `cuda:1` or `emu:gfx942`; without one, the config's `target`
    counts, then `DISPATCHER_TARGET`. `variant` forces one variant. No GPU is touched until the first call.
    """
    loaded = load_config(config)
    return Dispatcher(loaded, choose_target(target, loaded.target, config), variant)


class Dispatcher:
    """Runs one config. It may be called from several threads at once."""

    config: OpConfig
    op: Op[Any, Any]
    """Its `sample_inputs` makes arguments for a trial."""

    def __init__(self, config: OpConfig, target: str | None, variant: str | Variant[Any, Any] | None) -> None:
        self.config = config
        self.op = registry().op(config.op)
        self._target = target
        self._bindings: OrderedDict[Any, Binding] = OrderedDict()
        self._kinds: OrderedDict[Any, tuple[Request, KernelBinding]] = OrderedDict()
        """An earlier call of each kind, for what its sizes have no bearing on."""
        self._number_slots: dict[Any, set[NumberSlot]] = {}
        """For each `Request.form`, the scalars that have come from the host."""
        if target is not None and parse_target(target)[0].priority <= 0:
            get_device(target)  # No GPU, so a wrong name can be told now.
        self._router = Router(config.op, variant)

    def __call__(self, /, *tensors: Any, out: Any = None, **operands: Any) -> Any:
        """The hot path: unchecked, asynchronous on the caller's stream, and safe to capture in a graph."""
        values = [*tensors, *operands.values()] if out is None else flatten(tensors, operands, out)
        form = (len(tensors), *operands)
        try:
            signatures, addresses, owners = probe_all(values)
            if slots := self._number_slots.get(form):
                take_numbers(slots, values, signatures, addresses)
            binding = self._bindings.get((form, *signatures))
            if binding is not None and binding.edition is not Edition.current and not binding.is_current():
                binding = None
            if binding is None or binding.checks_values:
                earlier = self._kinds.get((form, Edition.current, *kind_of(signatures)))
        except (InputError, TypeError):  # The request will name a bad tensor, and hashes nothing.
            binding = earlier = None
        if binding is None or binding.checks_values:
            with delays_forks():
                if earlier:
                    request = earlier[0].resized(values, signatures, addresses, owners)
                    device: Device = earlier[1].device
                else:
                    request = self._request(tensors, operands, out)
                    device = self._device(request) if binding is None else binding.device
                    addresses, owners = list(request.pointers), request.owners
                inputs = request.checked_inputs() if request.from_host else None
                if emulates_kernels(device):
                    refuse_hours(self._work(request.call, inputs), device.target)
                if binding is None and earlier:
                    binding = self._remember(request, earlier[1].resized(request))
                binding = binding or self._bind(request, device)
        else:
            binding.was_used = True
        outputs, _ = binding.execute(values, addresses, owners)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @delays_forks()
    def run(
        self, /, *tensors: Any, check: str = "auto", seed: int | None = None, out: Any = None, **operands: Any
    ) -> Result:
        """Runs, times and checks one call. Raises `MismatchError` unless the check passes.

        `check` is `"full"`, `"sample"`, `"off"`, or `"auto"`: full where that takes under about a second.
        `seed` repeats an earlier sample.
        """
        expect_mode(check, seed)
        request = self._request(tensors, operands, out)
        call, device = request.call, self._device(request)
        if isinstance(device, KernelDevice) and device.is_capturing(request.stream()):
            raise UnsupportedError(
                "run() waits for the device, so it cannot be captured; call the dispatcher itself"
            )
        inputs = request.checked_inputs()
        work = self._work(call, inputs)
        if emulates_kernels(device):
            refuse_hours(work, device.target)
        if check != "off":
            refuse_reference_excess(work)
        binding = self._bind(request, device, reread=True)
        for name in (spec.buffer for spec in call.outputs.values()):
            if name in inputs and check != "off":
                inputs[name] = inputs[name].copy()  # The reference needs its old values.
        with first_run(self.op, call, device):
            produced, time_ms = binding.execute(
                list(request.values), list(request.pointers), request.owners, measure=True
            )
        report, arch = None, device.arch if isinstance(device, KernelDevice) else None
        if check != "off":
            given = _given_outputs(call, produced)
            report, outputs = self._check(request, inputs, given, work, check, seed, arch)
            if report.passed and self.op.untrusted:
                expect_written(request, inputs, outputs, device, self._router)
            if report.diagnosis:
                found = sanitizer_finding(self.op, device, work, lambda: run_again(binding, request))
                report = replace(report, diagnosis=replace(report.diagnosis, sanitizer=found))
        result = Result(
            outputs=dict(zip(call.outputs, produced, strict=True)),
            time_ms=time_ms,
            tflops=work.flops / 1e9 / time_ms if time_ms else math.nan,
            gbps=work.bytes / 1e6 / time_ms if time_ms else math.nan,
            target=device.target,
            arch=arch.name if arch else None,
            variant=binding.variant,
            emulated=device.emulated,
            check=report,
            _side_outputs=self.op.side_outputs,
        )
        if report is not None and not report.passed:
            subject = f"{self.op.title(self.config)} by {binding.variant} on {device.target}"
            if report.inconclusive:
                raise InconclusiveError(f'{subject} is {report}. check="off" runs it unchecked', result)
            raise MismatchError(f"{subject} {report}", result)
        return result

    @delays_forks()
    def reference(self, /, *tensors: Any, **operands: Any) -> Any:
        """The answer in float64, as NumPy arrays."""
        request = self._request(tensors, operands)
        refuse_host_excess(8 * sum(spec.size for spec in request.call.outputs.values()))
        inputs, _ = self._for_reference(request)
        answers = {name: np.zeros(spec.shape) for name, spec in request.call.outputs.items()}
        for part in () if is_empty(request.call) else self.op.expected(request.call, inputs, None):
            answers[part.output][part.index] = part.value
        return one_or_tuple(list(answers.values()))

    @delays_forks()
    def verify(
        self, output: Any, /, *tensors: Any, check: str = "auto", seed: int | None = None, **operands: Any
    ) -> Check:
        """Judges an output from anywhere, in the form that the hot path gives. A failure is not raised."""
        expect_mode(check, seed, allow_off=False)
        request = self._request(tensors, operands)
        outputs = _given_outputs(request.call, flatten((), {}, output))
        for name, source in request.written.items():  # Held against itself, any stray write would pass.
            is_same = outputs.pointers[outputs.slots[name]] == request.pointers[request.slots[source]]
            if is_same and request.call.outputs[name].size:
                raise InputError(f"{source} is the output itself; expected a copy of it from before the call")
        inputs, work = self._for_reference(request)
        return self._check(request, inputs, outputs, work, check, seed)[0]

    @delays_forks()
    def explain(self, /, *tensors: Any, out: Any = None, **operands: Any) -> Explanation:
        """What that call would run, and why each other candidate lost; bare, a typical call."""
        request = self._request_or_typical(tensors, operands, out)
        device = self._device(request)
        if isinstance(device, LibraryDevice):
            name, refusal = device.target.partition(":")[0], device.refusal(self.op.name, request.call)
            if refusal is not None:
                return Explanation(device.target, None, None, {name: refusal})
            return Explanation(device.target, None, name, {})
        assert isinstance(device, KernelDevice)
        return self._router.explain(call_on(request, device), device)

    @delays_forks()
    def prepare(self, /, *tensors: Any, out: Any = None, **operands: Any) -> None:
        """Compiles and loads every kernel that calls like this one can need, whatever their sizes."""
        request = self._request_or_typical(tensors, operands, out)
        device = self._device(request)
        if isinstance(device, KernelDevice):
            call, stored = call_on(request, device), self._router.winners(self.config, device)
            kernels = self._router.kernels(call, device.arch) + (stored.kernels(call) if stored else [])
            load_kernels(device, kernels, request.stream())

    @delays_forks()
    def kernels(
        self, arch: Architecture | str, /, *tensors: Any, out: Any = None, **operands: Any
    ) -> list[Kernel]:
        """The kernels that `prepare` would compile on that architecture. Needs no device."""
        request = self._request_or_typical(tensors, operands, out)
        return self._router.kernels(
            request.call, arch if isinstance(arch, Architecture) else get_architecture(arch)
        )

    @delays_forks()
    def pack(self, weight: Any) -> Packed:
        """Rearranges a weight once, on the device. `run` and the hot path take the result in its place.

        One that is packed already is only copied there.
        """
        given = Tensors(["weight"], [weight])
        if "weight" not in given.layouts:
            raise InputError(f"weight is {describe(weight)}; expected a tensor")
        home = given.device_of("weight")
        device = device_for(self._target, home)
        if not isinstance(device, KernelDevice):
            raise UnsupportedError(f"{device.target} takes weights as they are, and packs none")
        release_finished()  # The weight that this one replaces, perhaps.
        library = given.frameworks["weight"] if home or device.dlpack_device == HOST else OWN
        spec = given.described["weight"]
        if packed := pack_on_device(
            self.op, self.config, (given.pointers[0], spec), not home, library, device
        ):
            return packed
        array, tag = given.on_host("weight"), spec.packing
        if tag is None:
            array, tag = self.op.pack(self.config, array, device.arch)
        return Packed(tensor_of(array, library, device), tag)

    def as_dispatcher_config(self) -> OpConfig:
        """So that it serves wherever a config does. Its target and variant are no part of that."""
        return self.config

    def __reduce__(self) -> Any:
        """A copy, in this process or another, starts with no kernel bound."""
        return Dispatcher, (self.config, self._target, self._router.asked)

    def __repr__(self) -> str:
        return f"Dispatcher({self.config!r}, target={self._target!r})"

    def _request(self, tensors: Sequence[Any], operands: Mapping[str, Any], out: Any = None) -> Request:
        return Request(self.op, self.config, tensors, operands, out, self._router.plans_by_value)

    def _request_or_typical(self, tensors: Sequence[Any], operands: Mapping[str, Any], out: Any) -> Request:
        if not tensors and not operands:
            operands = self.op.sample_inputs(self.config, np.random.default_rng(0))
        return self._request(tensors, operands, out)

    def _for_reference(self, request: Request) -> tuple[HostInputs, Work]:
        inputs = request.checked_inputs()
        work = self._work(request.call, inputs)
        refuse_reference_excess(work)
        return inputs, work

    def _work(self, call: Call[Any, Any], inputs: HostInputs | None) -> Work:
        if is_empty(call):
            return Work(0, 0, 0)
        return self.op.work(call) if inputs is None else self.op.work_of_values(call, inputs)

    def _check(
        self,
        request: Request,
        inputs: HostInputs,
        given: Tensors,
        work: Work,
        mode: str,
        seed: int | None,
        arch: Architecture | None = None,
    ) -> tuple[Check, dict[str, Array]]:
        """Also gives the outputs, on the host."""
        outputs = {name: given.on_host(name) for name in request.call.outputs}
        if is_empty(request.call):
            return judge(outputs, ()), outputs

        def screen() -> Mapping[str, Any]:
            return screen_distances(
                self.op, request, inputs, given, screening_gpu(self._target, request, given)
            )

        errors = ErrorMap(outputs)
        check = check_outputs(self.op, request.call, inputs, outputs, work, mode, seed, screen, errors)
        return diagnosed(check, errors, self.op, request.call, inputs, arch), outputs

    def _device(self, request: Request) -> Device:
        device = device_for(self._target, request.home())
        if (forced := self._router.forced) and not isinstance(device, KernelDevice):
            raise UnsupportedError(f"{device.target} runs whole ops, so not the variant {forced.name}")
        return device

    def _bind(self, request: Request, device: Device, reread: bool = False) -> Binding:
        """Plans the call anew, and remembers that. With `reread`, no loaded kernel is taken on trust."""
        binding: Binding
        if isinstance(device, LibraryDevice):
            binding = LibraryBinding(self.op, request, device)
            if request.number_slots:  # It is handed their values with the call, and may refuse some.
                return binding
        else:
            assert isinstance(device, KernelDevice)
            binding = KernelBinding(self.op, request, device, self._router, reread)
            with suppress(TypeError):  # An op may take a value that cannot be hashed.
                kind = (request.form, Edition.current, *kind_of(request.signatures))
                self._kinds[kind] = request.without_values(), binding
            if len(self._kinds) > _REMEMBERED_KINDS:
                self._kinds.popitem(last=False)
        if slots := request.number_slots:
            self._number_slots[request.form] = slots.union(self._number_slots.get(request.form, ()))
        return self._remember(request, binding)

    def _remember(self, request: Request, binding: Binding) -> Binding:
        """One goes for each that comes. Dropping many at once would set the garbage collector going."""
        try:
            while len(self._bindings) >= _REMEMBERED_SIGNATURES:
                key, oldest = self._bindings.popitem(last=False)
                if oldest.was_used:
                    oldest.was_used, self._bindings[key] = False, oldest
            binding.was_used, self._bindings[(request.form, *request.signatures)] = False, binding
        except (TypeError, KeyError):  # A value has no hash, or other threads have taken the last.
            pass
        return binding


def _given_outputs(call: Call[Any, Any], produced: Sequence[Any]) -> Tensors:
    if len(produced) != len(call.outputs) or any(tensor is None for tensor in produced):
        raise InputError(
            f"output has {len(produced)} tensors; expected {len(call.outputs)}: {', '.join(call.outputs)}"
        )
    tensors = Tensors(list(call.outputs), produced)
    for name, spec in call.outputs.items():
        wide: list[DType] = [np.dtype(np.float32), np.dtype(np.float64)]
        expect_tensor(tensors.described, name, list(dict.fromkeys([spec.dtype, *wide])), spec.shape)
    return tensors
