import numpy as np

from dispatcher import ReduceConfig, fn, setup_dispatcher
from dispatcher.ops.reduce.tuning import RowTile
from dispatcher.ops.reduce.variants import PortableReduce
from tests.support import on_target, to_host

# Each sends short rows where only long ones would go.
IN_SHARED = PortableReduce(tiles=(RowTile("shared", 256, 9),))
IN_GLOBAL = PortableReduce(tiles=())


def total(x):
    return fn.sum(x)


def gated(x, weight, gate, eps):
    """Has an argument of each kind."""
    return x * fn.rsqrt(fn.mean(x * x) + eps) * weight + gate


def long_chain(x):
    """Too long to be inlined."""
    x = x / fn.max(abs(x))
    for _ in range(100):
        x = fn.tanh(0.5 * x + 0.1) - 0.05
    return x / fn.mean(x)


class Reduce:
    """A dispatcher that takes and gives NumPy arrays, but runs on views that lie on the target."""

    def __init__(self, function, target, data_type="bf16", variant=None):
        self.target = target
        self.dispatcher = setup_dispatcher(
            ReduceConfig(data_type=data_type, function=function), target, variant
        )

    def inputs(self, rows, length):
        rng, config = np.random.default_rng(length), self.dispatcher.config
        inputs = self.dispatcher.op.sample_inputs(config, rng, rows=rows, length=length)
        if config.function is gated:
            inputs["gate"] = rng.standard_normal((rows, length)).astype(inputs["x"].dtype)
        return inputs

    def run(self, check="full", **arguments):
        placed = {name: on_target(value, self.target) for name, value in arguments.items()}
        return to_host(self.dispatcher.run(check=check, **placed).output)

    def notes(self, **arguments):
        return self.dispatcher.explain(**arguments).notes
