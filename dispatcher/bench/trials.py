"""What the worker with the GPU does while one call is tuned: it plans, checks and times candidates."""

from __future__ import annotations

import math
import pickle
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from dispatcher import Dispatcher, FmhaBackwardConfig, FmhaKernelConfig, setup_dispatcher
from dispatcher.bench.calls import on_device
from dispatcher.bench.candidates import Candidate, Planned, Subject, TuneJob
from dispatcher.bench.compiling import kernel_device
from dispatcher.bench.gpu import Replay
from dispatcher.bench.measure import samples_in_turns, set_count
from dispatcher.bench.row import Arguments
from dispatcher.core.call.request import Request, Tensors
from dispatcher.core.call.routing import Router, is_empty
from dispatcher.core.call.samples import read_sizes
from dispatcher.core.call.winners import digests_of, scope_of
from dispatcher.core.check.compare import judge
from dispatcher.core.contract.steering import Choice, SteeredVariant, can_launch
from dispatcher.core.plugins.registry import registry
from dispatcher.errors import InputError, MismatchError, UnsupportedError
from dispatcher.ops.common.attention.config import AttentionConfig
from dispatcher.ops.fmha_bwd import samples as backward_samples
from dispatcher.plugin import Kernel, Offer, Op, Sample, Source
from dispatcher.validation.case import Case

_MATRIX_INTENSITY = 100
"""Operations for each byte, above which the matrix units bound a call, and throttle the card."""
_GRAPH_SECONDS, _GLANCE_SECONDS = 1e-3, 1e-2
_MAX_CALLS = 256


@lru_cache(maxsize=1)
def trials_of(job: TuneJob) -> Trials:
    return Trials(job)


class Trials:
    def __init__(self, job: TuneJob) -> None:
        self._job, self._gpu = job, job.gpu()
        self._gpu.release_memory()
        self._case: Case = pickle.loads(job.case)
        self._device, self._op = kernel_device(self._gpu.target), registry().op(self._case.config.op)
        self._variants = {variant.name: variant for variant in registry().variants(self._op.name)}
        self._host = self._arguments(self._case)
        request = Request(self._op, self._case.config, (), self._host, None)
        if is_empty(request.call):
            raise InputError("the outputs are empty, so there is nothing to time")
        inputs = request.checked_inputs()
        work = self._op.work_of_values(request.call, inputs)
        # One reference serves every candidate. A winner gets the whole check besides.
        none = {name: np.zeros((0, spec.ndim), np.int64) for name, spec in request.call.outputs.items()}
        self._expected = list(self._op.expected(request.call, inputs, Sample(np.random.default_rng(0), none)))
        self._is_sustained = work.flops > _MATRIX_INTENSITY * work.bytes
        first = self._placed(self._host)
        if isinstance(self._case.config, FmhaKernelConfig) and self._case.inputs is None:
            # The sample's scores are made to outgrow each row's maximum, which would favour other tiles.
            for name in "qk":
                first[name].copy_(first[name].float().normal_())
        self._call = Request(self._op, self._case.config, (), first, None).call
        nbytes = sum(getattr(value, "nbytes", 0) for value in first.values())
        nbytes += sum(spec.nbytes for name, spec in self._call.outputs.items() if spec.buffer == name)
        count = set_count(self._gpu, nbytes or 1, self._is_sustained)
        self._sets = [first, *(deepcopy(first) for _ in range(count - 1))]

    def subject(self) -> Subject:
        arch, router = self._device.arch, Router(self._op.name, self._case.variant)
        usual = router.choose(self._call, arch, self._gpu.target).name
        others = [] if self._case.variant else [name for name in self._variants if name != usual]
        scope = scope_of(self._call, self._device)
        return Subject(scope, self._gpu.target, arch, self._device.compiler.name, [usual, *others])

    def plan(self, candidates: Sequence[Candidate]) -> list[Planned | None]:
        """None for one that cannot serve the call."""
        return [self._plan(candidate)[0] for candidate in candidates]

    def sources(self, candidates: Sequence[Candidate]) -> list[list[Source]]:
        return [[each.source(self._device.arch) for each in self._plan(it)[1]] for it in candidates]

    def glance(self, candidate: Candidate) -> float:
        """Checks it, and gives its microseconds after a short look."""
        self._gpu.release_memory()  # The graphs of earlier candidates.
        dispatcher = self._dispatcher(candidate)
        # On inputs of its own, which it may overwrite. `run` poisons the outputs first.
        outputs = dispatcher.run(**self._placed(self._host), check="off").outputs
        given = Tensors(list(outputs), list(outputs.values()))
        check = judge({name: given.on_host(name) for name in outputs}, self._expected, "sample", 0)
        if not check.passed:
            raise MismatchError(f"the check {'is ' * check.inconclusive}{check}")
        replay, calls, seconds = self._graph(dispatcher)
        samples = self._gpu.time([replay] * min(math.ceil(_GLANCE_SECONDS / seconds), 9))
        return statistics.median(samples) / calls * 1e6

    def race(self, candidates: Sequence[Candidate]) -> list[float]:
        """Their microseconds by the method of `bench`."""
        self._gpu.release_memory()
        replays, calls, _ = zip(*(self._graph(self._dispatcher(each)) for each in candidates), strict=True)
        samples = samples_in_turns(self._gpu.time, replays, self._job.seconds, self._is_sustained)
        return [statistics.median(own) / count * 1e6 for own, count in zip(samples, calls, strict=True)]

    def confirm(self, candidate: Candidate) -> dict[str, str]:
        """Gives it the check of `run`, also on ragged sizes, and returns the digests of its sources."""
        dispatcher = self._dispatcher(candidate)
        dispatcher.run(**self._placed(self._host))
        if not self._op.untrusted:  # A user's kernel keeps its winner for the very same sizes.
            with suppress(UnsupportedError):
                dispatcher.run(**self._placed(self._ragged))
        return digests_of(self._plan(candidate)[1], self._device.arch, candidate.picks)

    @cached_property
    def _ragged(self) -> Arguments:
        """The winner will also serve sizes that fill no tile. Recorded inputs leave the op's usual sample."""
        case, sizes = self._case, dict(self._case.sizes)
        for name, extent in case.extents().items():
            for step in (3, 32) if name in sizes and extent > 64 else ():
                with suppress(InputError):
                    sizes = read_sizes(case.config, sizes | {name: extent - step})
                    break
        return self._arguments(replace(case, sizes=sizes, inputs=None))

    def _arguments(self, case: Case) -> Arguments:
        if case.inputs is not None or not isinstance(case.config, FmhaBackwardConfig):
            return case.arguments()
        rng = np.random.default_rng(case.seed)
        return backward_samples.sample_inputs(case.config, rng, case.sizes, self._forward_results)

    def _forward_results(self, config: FmhaBackwardConfig, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The sample's own, in float64, would take minutes."""
        fields = {name: getattr(config, name) for name in AttentionConfig.model_fields}
        forward = config._related(FmhaKernelConfig, fields | {"op": "fmha", "lse": True})
        return dict(zip(("o", "lse"), setup_dispatcher(forward, self._gpu.target)(**inputs), strict=True))

    def _placed(self, host: Arguments) -> Arguments:
        arguments = {name: on_device(value, self._gpu.device) for name, value in host.items()}
        if self._job.packs and "weight" in arguments and type(self._op).pack is not Op.pack:
            packer = setup_dispatcher(self._case.config, self._gpu.target)
            arguments["weight"] = packer.pack(arguments["weight"])
        return arguments

    def _plan(self, candidate: Candidate) -> tuple[Planned | None, list[Kernel]]:
        offers: dict[str, Offer] = {}

        def pick(offer: Offer) -> Choice | None:
            offers[offer.name] = offer
            return candidate.picks.get(offer.name)

        variant, arch = SteeredVariant(self._variants[candidate.variant], pick), self._device.arch
        try:
            launches = () if variant.refusal(self._call, arch) else variant.plan(self._call, arch).launches
        except Exception:  # A table's row for another kind of call may break any rule of this one.
            if not candidate.picks:
                raise
            return None, []
        kernels = [launch.kernel for launch in launches]
        if not kernels or (candidate.picks and not can_launch(kernels, arch)):
            return None, []
        traits = [
            (k.entry, k.threads, k.shared_bytes, k.min_blocks, k.cluster, k.constants, launch.grid)
            for k, launch in zip(kernels, launches, strict=True)
        ]
        # A table's rows would travel with each of its candidates.
        return Planned(repr(traits), [] if candidate.picks else list(offers.values())), kernels

    def _dispatcher(self, candidate: Candidate) -> Dispatcher:
        variant = SteeredVariant(
            self._variants[candidate.variant], lambda offer: candidate.picks.get(offer.name)
        )
        return setup_dispatcher(self._case.config, self._gpu.target, variant)

    def _graph(self, dispatcher: Dispatcher) -> tuple[Replay, int, float]:
        """With its calls and its seconds. The outputs rotate as the inputs do."""
        outputs = [dispatcher(**self._sets[0])] * len(self._sets)

        def captured(calls: int) -> tuple[Replay, int, float]:
            def work() -> None:
                for index in range(calls):
                    outputs[index % len(outputs)] = dispatcher(**self._sets[index % len(outputs)])

            replay = self._gpu.capture(work)
            return replay, calls, self._gpu.time([replay])[0]

        graph = _, calls, seconds = captured(len(self._sets))
        rounds = min(math.ceil(_GRAPH_SECONDS / seconds), _MAX_CALLS // calls)
        return captured(rounds * calls) if rounds > 1 else graph
