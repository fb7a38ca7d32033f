"""Chooses the variant for a call, and says why."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dispatcher.core.call.winners import SHIPPED, Winners, winners_for
from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.kernel import Kernel
from dispatcher.core.contract.op import Call, Variant
from dispatcher.core.contract.plan import Plan
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.plugins.registry import registry
from dispatcher.errors import InputError, UnsupportedError
from dispatcher.hardware.architecture import Architecture
from dispatcher.support.spelling import match, nearest


@dataclass(frozen=True)
class Explanation:
    """What a call would run. `variant` is None where nothing can."""

    target: str
    arch: str | None
    variant: str | None
    losers: Mapping[str, str]
    """Why each other candidate is not the one."""
    launches: tuple[str, ...] = ()
    scratch_bytes: int = 0
    notes: Mapping[str, Any] = field(default_factory=dict)
    tuning: str | None = None
    """Where the choices come from: the library, or a stored winner of `dispatcher tune`."""

    def __str__(self) -> str:
        lines = [
            f"{self.variant or 'no variant'} on {self.target}" + (f" ({self.arch})" if self.arch else "")
        ]
        lines += [f"  {name}: {value}" for name, value in self.notes.items()]
        lines += [f"  tuning: {self.tuning}"] if self.tuning else []
        lines += [f"  launch {launch}" for launch in self.launches]
        lines += [f"  scratch: {self.scratch_bytes} bytes"] if self.scratch_bytes else []
        return "\n".join(lines + [f"  not {name}: {why}" for name, why in self.losers.items()])

    def __contains__(self, text: str) -> bool:
        return text in str(self)


class Router:
    """Chooses among an op's variants, or takes the one that is `asked` for, as itself or by name."""

    def __init__(self, op: str, asked: str | Variant[Any, Any] | None = None) -> None:
        self._op, self._named = op, {variant.name: variant for variant in registry().variants(op)}
        if isinstance(asked, str):
            asked = self._named.get(match(asked, self._named) or "", asked)
        if not (asked is None or isinstance(asked, Variant)):
            raise InputError(f"{op} has no variant {asked!r}{nearest(asked, self._named)}")
        if asked and asked.op != op:
            raise InputError(f"variant {asked.name} is one of {asked.op}; expected one of {op}")
        self.forced = asked
        self.asked = asked.name if asked and self._named.get(asked.name) == asked else asked
        """For a pickle: a registered variant by its name."""
        self._is_plain = asked is None or isinstance(self.asked, str)
        self._candidates = [asked] if asked else list(self._named.values())
        self.plans_by_value = not all(variant.takes_scalars for variant in self._candidates)

    def steer(self, wrap: Callable[[Variant[Any, Any]], Variant[Any, Any]]) -> None:
        """Before the first call: each variant plans as `wrap` makes it, and no stored winner counts."""
        self._candidates, self._is_plain = list(map(wrap, self._candidates)), False

    def winners(self, config: OpConfig, device: KernelDevice) -> Winners | None:
        return (
            winners_for(config, device, self.forced.name if self.forced else None) if self._is_plain else None
        )

    def choose(self, call: Call[Any, Any], arch: Architecture, where: str) -> Variant[Any, Any]:
        if able := self._sort(call, arch)[0]:
            return able[0][2]
        reasons = "".join(f"\n  {name}: {why}" for name, why in self.route(call, arch)[1].items())
        raise UnsupportedError(f"no variant of {self._op} can serve this call on {where}{reasons}")

    def route(
        self, call: Call[Any, Any], arch: Architecture
    ) -> tuple[Variant[Any, Any] | None, dict[str, str]]:
        """The winner, and why each other variant lost."""
        able, losers = self._sort(call, arch)
        for rank, name, _ in able[1:]:
            losers[name] = f"it can, but ranks {-rank:g} against {-able[0][0]:g} for this call"
        if forced := self.forced:
            losers |= {name: f"{forced.name} was asked for" for name in self._named if name != forced.name}
        return able[0][2] if able else None, losers

    def _sort(
        self, call: Call[Any, Any], arch: Architecture
    ) -> tuple[list[tuple[float, str, Variant[Any, Any]]], dict[str, str]]:
        """Those that can, the best first, each after its negated rank; and why the others cannot."""
        losers, able = {}, []
        for variant in self._candidates:
            refusal = None if variant.takes_scalars else _scalar_refusal(variant, call)
            if (refusal := refusal or variant.refusal(call, arch)) is None:
                able.append((-variant.rank(call, arch), variant.name, variant))
            else:
                losers[variant.name] = refusal
        able.sort()
        return able, losers

    def kernels(self, call: Call[Any, Any], arch: Architecture) -> list[Kernel]:
        self.choose(call, arch, arch.name)
        able = [variant for variant in self._candidates if not _scalar_refusal(variant, call)]
        return list({kernel.key: kernel for each in able for kernel in each.kernels(call, arch)}.values())

    def explain(self, call: Call[Any, Any], device: KernelDevice) -> Explanation:
        arch, target, stored = device.arch, device.target, self.winners(call.config, device)
        winner, losers = self.route(call, arch)
        if winner is None:
            return Explanation(target, arch.name, None, losers)
        tuned = stored and stored.plan(call, winner.name)
        name, plan = tuned or (winner.name, plan_of(winner, call, arch))
        if name != winner.name:
            losers = {**losers, winner.name: f"{name} was faster when this call was tuned"}
            del losers[name]
        tuning = stored.origin(call, bool(tuned)) if stored else SHIPPED if self._is_plain else None
        launches = tuple(
            f"{launch.kernel.entry}: {' x '.join(map(str, launch.grid))} blocks "
            f"of {launch.kernel.threads} threads, {launch.kernel.shared_bytes} bytes shared"
            for launch in plan.launches
        )
        return Explanation(target, arch.name, name, losers, launches, plan.scratch_bytes, plan.notes, tuning)


def _scalar_refusal(variant: Variant[Any, Any], call: Call[Any, Any]) -> str | None:
    for name in () if variant.takes_scalars else call.scalars:
        if isinstance(call.arguments[name], TensorSpec):
            return f"it takes {name} only from the host"
    return None


def is_empty(call: Call[Any, Any]) -> bool:
    """Whether no output has an element. The other axes may still be vast, so nothing should walk them."""
    for output in call.outputs.values():  # noqa: SIM110  (A generator takes a microsecond.)
        if 0 not in output.shape:
            return False
    return True


def plan_of(variant: Variant[Any, Any], call: Call[Any, Any], arch: Architecture) -> Plan:
    return Plan() if is_empty(call) else variant.plan(call, arch)
