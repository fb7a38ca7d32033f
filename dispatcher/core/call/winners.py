"""Applies the stored winners of `dispatcher tune` to the calls that they are for."""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from dispatcher.core.config.tuning_file import VARIABLE, Scope, Winner, read_winners, tuning_path
from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.kernel import Kernel
from dispatcher.core.contract.op import Call, Variant
from dispatcher.core.contract.plan import Plan
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.contract.steering import Choice, Offer, SteeredVariant, can_launch, describe_picks
from dispatcher.core.plugins.registry import registry
from dispatcher.errors import InputError, UnsupportedError
from dispatcher.hardware.architecture import Architecture
from dispatcher.support.json_values import jsonable

SHIPPED = "the shipped choices"


def scope_of(call: Call[Any, Any], device: KernelDevice) -> Scope:
    sizes = _size_class(registry().op(call.config.op).tuning_sizes(call))
    return Scope(_gpu(device), _fields(call.config), dict(_tensors(call)), dict(sizes))


def digests_of(kernels: Iterable[Kernel], arch: Architecture, picks: Mapping[str, Choice]) -> dict[str, str]:
    """Of what was checked. The picks count, since offered values can combine into a kernel that hangs.

    Generated files and white space are left out, since sizes and a script's other lines change those.
    """
    digests = {}
    for kernel in kernels:
        texts = [text for name, text in kernel.source(arch).headers.items() if name not in kernel.headers]
        texts.append(json.dumps(picks, sort_keys=True))
        digests[kernel.entry] = hashlib.sha256(" ".join("".join(texts).split()).encode()).hexdigest()[:16]
    return digests


def winners_for(config: OpConfig, device: KernelDevice, forced: str | None) -> Winners | None:
    """None where nothing is stored for this config on this GPU, so that other calls pay nothing."""
    path, stored = stored_winners(os.environ.get(VARIABLE))
    if not (stored := [each for each in stored if each.scope.config.get("op") == config.op]):
        return None
    own = _gpu(device), _fields(config)
    stored = [each for each in stored if (each.scope.gpu, each.scope.config) == own]
    return Winners(config.op, [_Tuned(each, path, device) for each in stored], forced) if stored else None


@cache
def stored_winners(variable: str | None) -> tuple[Path | None, list[Winner]]:
    """A process reads the file once, so a captured graph and a later call have the same kernels."""
    path = tuning_path()
    try:
        if path and variable and not path.exists():
            raise InputError(f"{VARIABLE} names {path}, which does not exist")
        return path, read_winners(path) if path else []
    except (InputError, OSError) as error:
        warnings.warn(f"{error}; using {SHIPPED}", RuntimeWarning, stacklevel=1)
        return path, []


class Winners:
    """Those of one config on one GPU. `forced` is the name of the variant that was asked for."""

    def __init__(self, op: str, tuned: Iterable[_Tuned], forced: str | None) -> None:
        self._sizes, self._forced = registry().op(op).tuning_sizes, forced
        self._tuned = {(each.tensors, frozenset(each.winner.scope.sizes.items())): each for each in tuned}

    def plan(self, call: Call[Any, Any], routed: str) -> tuple[str, Plan] | None:
        """The variant's name and the plan, if a winner is for this call and can serve it."""
        tuned = self._find(call)
        if tuned and routed == (tuned.winner.variant if self._forced else tuned.winner.usual_variant):
            return tuned.plan(call)
        return None

    def kernels(self, call: Call[Any, Any]) -> list[Kernel]:
        """Of the winners for such tensors, whatever their sizes."""
        alike = [each for each in self._tuned.values() if each.tensors == _tensors(call)]
        allowed = [each for each in alike if self._forced in (None, each.winner.variant)]
        return [kernel for each in allowed for kernel in each.kernels(call)]

    def origin(self, call: Call[Any, Any], is_used: bool) -> str:
        """For `explain`."""
        if (tuned := self._find(call)) is None:
            return f"{SHIPPED}; this config was tuned, but for other tensors or sizes"
        winner = tuned.winner
        if not is_used:
            why = f"is stale: {tuned.stale}" if tuned.stale else "does not suit this call"
            return f"{SHIPPED}; the winner in {tuned.path} {why}"
        picks = describe_picks(winner.picks) or f"{winner.variant} in place of {winner.usual_variant}"
        return f"the winner in {tuned.path} ({picks})"

    def _find(self, call: Call[Any, Any]) -> _Tuned | None:
        return self._tuned.get((call.for_any_sizes(_tensors), frozenset(_size_class(self._sizes(call)))))


class _StaleError(Exception):
    pass


class _Tuned:
    """A winner, which is held against today's code when it is first used."""

    def __init__(self, winner: Winner, path: Path | None, device: KernelDevice) -> None:
        self.winner, self.path, self._device = winner, path, device
        self.tensors = tuple(sorted(winner.scope.tensors.items()))
        self.stale: str | None = None
        self._variant: SteeredVariant | None = None
        self._offered: set[str] = set()
        self._is_fresh = False

    def plan(self, call: Call[Any, Any]) -> tuple[str, Plan] | None:
        plan = None

        def kernels(variant: Variant[Any, Any], arch: Architecture) -> list[Kernel]:
            nonlocal plan
            on_device = any(isinstance(call.arguments[name], TensorSpec) for name in call.scalars)
            if (on_device and not variant.takes_scalars) or variant.refusal(call, arch):
                return []
            plan = variant.plan(call, arch)
            return [launch.kernel for launch in plan.launches]

        return (self.winner.variant, plan) if self._usable(kernels) and plan else None

    def kernels(self, call: Call[Any, Any]) -> list[Kernel]:
        return self._usable(lambda variant, arch: list(variant.kernels(call, arch)))

    def _usable(self, kernels_of: Callable[[Variant[Any, Any], Architecture], list[Kernel]]) -> list[Kernel]:
        """Those kernels, or none."""
        if self.stale:
            return []
        arch = self._device.arch
        try:
            kernels = kernels_of(self._variant or self._steered(), arch)
            if not self._offered.issuperset(self.winner.picks):  # This call reads another entry of a table.
                return []
            if kernels and not self._is_fresh:
                digests, stored = digests_of(kernels, arch, self.winner.picks), self.winner.sources
                if {digests[name] == stored[name] for name in digests.keys() & stored.keys()} != {True}:
                    raise _StaleError("its choices were edited, or the kernel's source has changed")
                self._is_fresh = True
        except UnsupportedError:
            return []
        except _StaleError as error:
            self.stale, op = str(error), self.winner.scope.config["op"]
            message = f"a winner for {op} in {self.path} is stale: {error}; using {SHIPPED}. Tune it again"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return []
        return kernels if can_launch(kernels, arch) else []

    def _steered(self) -> SteeredVariant:
        winner = self.winner
        if winner.compiler != self._device.compiler.name:
            raise _StaleError(
                f"it was checked with {winner.compiler}, and this is {self._device.compiler.name}"
            )
        named = {variant.name: variant for variant in registry().variants(winner.scope.config["op"])}
        if winner.variant not in named:
            raise _StaleError(f"there is no variant {winner.variant}")
        self._variant = SteeredVariant(named[winner.variant], self._pick)
        return self._variant

    def _pick(self, offer: Offer) -> Choice | None:
        """Only values that the code itself offers reach a kernel, whoever wrote the file."""
        self._offered.add(offer.name)
        if (stored := self.winner.picks.get(offer.name)) is None:
            return None
        if (choice := offer.admitted(stored)) is None:
            raise _StaleError(f"{offer.name} no longer has such a choice")
        return choice


def _gpu(device: KernelDevice) -> str:
    """A partition has its card's name, and fewer units."""
    return f"{device.name}, {device.arch.name}, {device.arch.units} units"


def _fields(config: OpConfig) -> dict[str, Any]:
    """Without those at their default, so that a new field changes nothing. A function goes by its name."""
    declared = type(config).model_fields
    given = {name: value for name, value in config if name != "target" and value != declared[name].default}
    return {"op": config.op} | {name: jsonable(_named(value)) for name, value in given.items()}


def _named(value: Any) -> Any:
    name = getattr(value, "__name__", type(value).__name__) if callable(value) else value
    return getattr(value, "tuning_name", name)


def _tensors(call: Call[Any, Any]) -> tuple[tuple[str, str], ...]:
    specs = {
        name: each for name, each in call.arguments.items() if isinstance(each, TensorSpec) and each.ndim
    }
    return tuple(
        sorted((name, "packed" if each.packing else each.dtype.name) for name, each in specs.items())
    )


def _size_class(sizes: Mapping[str, int | str]) -> list[tuple[str, int | str]]:
    return [
        (name, size if isinstance(size, str) else size and 1 << (size - 1).bit_length())
        for name, size in sizes.items()
    ]
