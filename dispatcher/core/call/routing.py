"""Chooses the variant for a call, and says why."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dispatcher.core.contract.op import Call, Variant
from dispatcher.core.contract.plan import Plan
from dispatcher.core.contract.spec import TensorSpec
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

    def __str__(self) -> str:
        lines = [
            f"{self.variant or 'no variant'} on {self.target}" + (f" ({self.arch})" if self.arch else "")
        ]
        lines += [f"  {name}: {value}" for name, value in self.notes.items()]
        lines += [f"  launch {launch}" for launch in self.launches]
        lines += [f"  scratch: {self.scratch_bytes} bytes"] if self.scratch_bytes else []
        return "\n".join(lines + [f"  not {name}: {why}" for name, why in self.losers.items()])

    def __contains__(self, text: str) -> bool:
        return text in str(self)


@dataclass(frozen=True)
class Route:
    winner: Variant[Any, Any] | None
    losers: Mapping[str, str]

    def require(self, op: str, where: str) -> Variant[Any, Any]:
        if self.winner is None:
            reasons = "".join(f"\n  {name}: {why}" for name, why in self.losers.items())
            raise UnsupportedError(f"no variant of {op} can serve this call on {where}{reasons}")
        return self.winner


def route(
    variants: Sequence[Variant[Any, Any]],
    forced: Variant[Any, Any] | None,
    call: Call[Any, Any],
    arch: Architecture,
) -> Route:
    losers: dict[str, str] = {}
    able = []
    for variant in variants if forced is None else [forced]:
        refusal = scalar_refusal(variant, call) or variant.refusal(call, arch)
        if refusal is None:
            able.append((variant.rank(call, arch), variant))
        else:
            losers[variant.name] = refusal
    able.sort(key=lambda entry: (-entry[0], entry[1].name))
    for rank, variant in able[1:]:
        losers[variant.name] = f"it can, but ranks {rank:g} against {able[0][0]:g} for this call"
    if forced is not None:
        losers |= {v.name: f"{forced.name} was asked for" for v in variants if v.name != forced.name}
    return Route(able[0][1] if able else None, losers)


def scalar_refusal(variant: Variant[Any, Any], call: Call[Any, Any]) -> str | None:
    for name in () if variant.takes_scalars else call.scalars:
        if isinstance(call.arguments[name], TensorSpec):
            return f"it takes {name} only from the host"
    return None


def is_empty(call: Call[Any, Any]) -> bool:
    """Whether no output has an element. The other axes may still be vast, so nothing should walk them."""
    return not any(output.size for output in call.outputs.values())


def plan_of(variant: Variant[Any, Any], call: Call[Any, Any], arch: Architecture) -> Plan:
    return Plan() if is_empty(call) else variant.plan(call, arch)


def explain(chosen: Route, call: Call[Any, Any], target: str, arch: Architecture) -> Explanation:
    if chosen.winner is None:
        return Explanation(target, arch.name, None, chosen.losers)
    plan = plan_of(chosen.winner, call, arch)
    launches = tuple(
        f"{launch.kernel.entry}: {' x '.join(map(str, launch.grid))} blocks "
        f"of {launch.kernel.threads} threads, {launch.kernel.shared_bytes} bytes shared"
        for launch in plan.launches
    )
    return Explanation(
        target, arch.name, chosen.winner.name, chosen.losers, launches, plan.scratch_bytes, plan.notes
    )


def variant_named(op: str, known: Sequence[Variant[Any, Any]], given: Any) -> Variant[Any, Any]:
    if isinstance(given, Variant):
        if given.op != op:
            raise InputError(f"variant {given.name} is one of {given.op}; expected one of {op}")
        return given
    named = {variant.name: variant for variant in known}
    name = match(given, named) if isinstance(given, str) else None
    if name is None:
        raise InputError(f"{op} has no variant {given!r}{nearest(given, named)}")
    return named[name]
