"""The ratios as a picture."""

from __future__ import annotations

import io

from matplotlib.figure import Figure

from dispatcher.bench.results import BenchReport, summary

_FASTER, _SLOWER = "#2a7ab0", "#d9822b"


def plot(report: BenchReport, image_format: str) -> bytes:
    """A bar for each row that has a ratio, and a panel for each group."""
    groups = {name: [row for row in rows if row.ratio] for name, rows in report.groups.items()}
    groups = {name: rows for name, rows in groups.items() if rows}
    heights = [len(rows) + 1 for rows in groups.values()] or [1]
    figure = Figure(figsize=(9, 1 + 0.22 * sum(heights) + 0.5 * len(heights)), layout="constrained")
    figure.suptitle(f"The fastest peer's time over ours, on {report.machine.device}")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, rows) in zip(panels, groups.items(), strict=False):
        ratios = [row.ratio or 0 for row in rows]
        colors = [_FASTER if ratio >= 1 else _SLOWER for ratio in ratios]
        bars = axes.barh(range(len(rows)), ratios, color=colors, tick_label=[row.name for row in rows])
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(f"{name}: {summary(rows)['geometric_mean']:.2f}x", loc="left", fontsize=10)
        axes.set_xlim(0, 1.12 * max(1, *ratios))
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format=image_format, dpi=120)
    return image.getvalue()
