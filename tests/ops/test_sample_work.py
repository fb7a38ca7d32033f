"""The estimate of a sample call counts every tensor that is drawn, so that vast sizes are refused at once."""

import numpy as np
import pytest

from dispatcher import setup_dispatcher


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ({"op": "rope"}, {"angles": "tables", "max_position": 9999}),
        ({"op": "rope"}, {"nhead_q": 0, "nhead_k": 0}),
        ({"op": "gemv"}, {"k": 0, "m": 0}),
        ({"op": "reduce", "function": "layernorm"}, {"rows": 0}),
    ],
)
def test_tensors_beside_the_main_ones_count(config, sizes):
    dispatcher = setup_dispatcher(config, "emu")
    arguments = (dispatcher.config, np.random.default_rng(0))
    inputs = dispatcher.op.sample_inputs(*arguments, **sizes)
    drawn = sum(value.nbytes for value in inputs.values() if isinstance(value, np.ndarray))
    assert 0 < drawn <= dispatcher.op.sample_work(*arguments, **sizes).bytes
