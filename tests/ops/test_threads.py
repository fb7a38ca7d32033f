"""One dispatcher of each op, called from several threads at once."""

import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

from dispatcher import setup_dispatcher

THREADS = 4


@pytest.mark.parametrize(
    ("config", "sizes", "varied"),
    [
        ({"op": "fmha"}, {"batch": 1, "seqlen_k": 70, "num_splits": 2}, "seqlen_q"),
        ({"op": "rope"}, {}, "seqlen"),
        ({"op": "gemv", "weight_format": "q4_0"}, {}, "n"),
        ({"op": "reduce", "function": "softmax"}, {}, "rows"),
    ],
    ids=["fmha", "rope", "gemv", "reduce"],
)
def test_each_thread_gets_its_own_answer(target, config, sizes, varied):
    """Two threads share each shape, and so its plan. None is planned before they start."""
    dispatcher, start = setup_dispatcher(config, target), Barrier(THREADS, timeout=60)

    def work(number):
        rng = np.random.default_rng(number)
        inputs = dispatcher.op.sample_inputs(dispatcher.config, rng, **sizes, **{varied: 5 + number % 2})
        start.wait()
        return inputs, [*(dispatcher(**inputs) for _ in range(3)), dispatcher.run(**inputs).output]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            results = list(pool.map(work, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)
    for inputs, outputs in results:
        assert all(dispatcher.verify(output, **inputs) for output in outputs)
