"""Plans that hold other plans, and zeroed scratch memory."""

from dataclasses import replace

import numpy as np
import pytest

from dispatcher.core.call import dispatcher as dispatcher_module
from dispatcher.plugin import PlanBuilder
from tests.core.lab import Dense, numbers


class Twice(Dense):
    """`scale * x + y` as two whole plans: `scale * x + 0` into scratch memory, and then that plus y."""

    def plan(self, call, arch):
        x, builder = call.problem[0], PlanBuilder()
        # Transposed, so that the included plans stage them in scratch memory of their own.
        zeros, scaled = (builder.scratch(x.shape[::-1], x.dtype, zeroed=flag) for flag in (True, False))
        zeros, scaled = zeros.transpose(1, 0), scaled.transpose(1, 0)
        first = replace(call, arguments={"x": x, "y": zeros}, outputs={"sum": scaled})
        second = replace(call, problem=(x, 1, None), arguments=call.arguments | {"x": scaled})
        for part in (first, second):
            builder.include(super().plan(part, arch))
        return builder.build()


@pytest.mark.parametrize("where", ["emu:sm_80", "remote"])
def test_a_plan_includes_others_and_hands_them_its_scratch(axpy, remote, where):
    add, x = axpy(where, Twice()), numbers()
    assert np.array_equal(add.run(x, x + 1, 2.0).output, 3 * x + 1)  # It poisons the scratch memory first.
    assert add.explain(x, x).scratch_bytes == 5 * 256


def test_a_plan_that_is_in_use_outlasts_newer_ones(axpy, monkeypatch, plans):
    monkeypatch.setattr(dispatcher_module, "_REMEMBERED_SIGNATURES", 3)
    add = axpy("emu:sm_80")
    for rows in (1, 2, 3, 1, 4, 1, 3, 4, 2):
        add(numbers(rows))
    assert [call.problem[0].shape[0] for call in plans] == [1, 2, 3, 4, 2]
