"""Tensors of any rank and strides as rows that a kernel can count."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dispatcher.plugin import TensorSpec


def merge_rows(views: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The same rows with the fewest axes before the last, but at least one. All views share those axes."""
    extents: list[int] = []
    strides: list[tuple[int, ...]] = []
    # Innermost first by the first view's memory: the order of the rows does not matter.
    for axis in sorted(range(views[0].ndim - 1), key=lambda axis: (abs(views[0].strides[axis]), -axis)):
        extent, steps = views[0].shape[axis], tuple(view.strides[axis] for view in views)
        if strides and steps == tuple(extents[0] * step for step in strides[0]):
            extents[0] *= extent
        elif extent != 1:
            extents.insert(0, extent)
            strides.insert(0, steps)
    if not extents:
        extents, strides = [1], [(0,) * len(views)]
    return [
        view.view((*extents, view.shape[-1]), (*steps, view.strides[-1]))
        for view, steps in zip(views, zip(*strides, strict=True), strict=True)
    ]


def pieces(views: Sequence[TensorSpec], max_rows: int) -> Iterator[list[TensorSpec]]:
    """Parts of at most `max_rows` rows. Only tensors of many gigabytes have more than one."""
    shape, rows = views[0].shape, 1
    for axis in reversed(range(len(shape) - 1)):
        if rows * shape[axis] > max_rows:
            step = max_rows // rows
            for start in range(0, shape[axis], step):
                count = min(step, shape[axis] - start)
                yield from pieces([view.narrow(axis, start, count) for view in views], max_rows)
            return
        rows *= shape[axis]
    yield list(views)
