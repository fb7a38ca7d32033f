"""How near a correct result comes to each threshold."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from dispatcher.core.call.request import Request
from dispatcher.core.check.compare import judge
from dispatcher.plugin import rounding_bound


class Margin(NamedTuple):
    group: str
    case: str
    verdict: str
    element: float
    deviations: float
    trend: float


def margin(dispatcher, inputs, outputs, group, case):
    """By the full check. `deviations` is the most noise in an element, beyond drift and the last rounding."""
    call = Request(dispatcher.op, dispatcher.config, (), inputs, None).call
    outputs, most = dict(zip(call.outputs, outputs, strict=True)), 0.0
    parts = list(dispatcher.op.expected(call, inputs, None))
    for part in parts:
        if model := part.rounding:
            with np.errstate(all="ignore"):
                error = np.abs(outputs[part.output][part.index].astype(float) - part.value)
                beyond = (error - rounding_bound(part.value, model.drift, model.dtype)) / model.noise
            most = max(most, beyond.max(initial=0, where=np.isfinite(beyond) & np.isfinite(part.bound)))
    check = judge(outputs, parts)
    verdict = "passed" if check else "inconclusive" if check.inconclusive else str(check)
    return Margin(group, case, verdict, check.max_ratio, most, check.trend.ratio if check.trend else 0)


def summarise(title, margins):
    """Prints the worst of each group. True if none failed."""
    groups = defaultdict(list)
    for each in margins:
        groups[each.group].append(each)
    groups["all"] = margins
    print(f"\n{title:30} results failed inconclusive element/bound deviations/8 trend/threshold")
    for group, own in groups.items():
        unsure = sum(each.verdict == "inconclusive" for each in own)
        failed = sum(each.verdict != "passed" for each in own) - unsure
        element, deviations, trend = np.max([each[3:] for each in own], axis=0)
        print(
            f"{group:30} {len(own):7} {failed:6} {unsure:12}",
            f"{element:13.3f} {deviations / 8:12.2f} {trend:15.2f}",
        )
    odd = sorted(
        (each for each in margins if each.verdict != "passed"), key=lambda m: m.verdict == "inconclusive"
    )
    for each in [*odd[:20], max(margins, key=lambda m: m.deviations), max(margins, key=lambda m: m.trend)]:
        print(f"  {each.group}, {each.case}: {each.verdict}")
    return all(each.verdict in ("passed", "inconclusive") for each in margins)
