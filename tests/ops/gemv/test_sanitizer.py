"""No access outside a buffer, no unwritten shared memory and no race, at the edges of every kernel."""

import numpy as np
import pytest
from dispatcher_emu import sanitize

from tests.ops.gemv.helpers import KINDS, Gemv


@pytest.mark.one_in(2)
@pytest.mark.parametrize("kind", KINDS)
def test_clean(kind):
    for packed in (False, True):
        gemv = Gemv(kind, ["emu:sm_80", "emu:gfx942"][(KINDS.index(kind) + packed) % 2])
        for k in (33, 2405):
            inputs = gemv.inputs(n=19, k=k + -k % gemv.block, m=3 if packed else 1)
            shifted = np.append(inputs["weight"].flat[:3], inputs["weight"])[3:].reshape(19, -1)
            with sanitize():
                assert np.array_equal(
                    gemv.run(inputs, packed), gemv.run(inputs | {"weight": shifted}, packed)
                )
