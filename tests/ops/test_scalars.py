"""NumPy's scalars count as Python's do: any float is a number, and no truth value is."""

import ml_dtypes
import numpy as np
import pytest
from pydantic import ValidationError

from dispatcher import FmhaKernelConfig, FmhaProblem, InputError, RopeConfig, fn, setup_dispatcher
from dispatcher.core.call.samples import sample_inputs
from dispatcher.core.tensors import probe_all

OPERANDS = [
    ({"op": "fmha"}, {"batch": 1, "seqlen_q": 5}, "scale"),
    ({"op": "gemv"}, {}, "weight_scale"),
    ({"op": "gemv"}, {}, "input_scale"),
    ({"op": "reduce", "function": "rmsnorm"}, {}, "eps"),
]


@pytest.mark.parametrize(("config", "sizes", "name"), OPERANDS)
@pytest.mark.filterwarnings("error:overflow")
def test_an_operand_is_any_float_and_no_truth_value(config, sizes, name):
    dispatcher = setup_dispatcher(config, "emu")
    inputs = sample_inputs(dispatcher.config, sizes, 0)
    want = dispatcher(**inputs | {name: 0.125})
    for kind in (ml_dtypes.bfloat16, np.float16):
        assert np.array_equal(dispatcher.run(**inputs | {name: kind(0.125)}).output, want)
    for wrong in (True, np.True_, ml_dtypes.bfloat16("nan")):
        with pytest.raises(InputError, match=f"{name} is"):
            dispatcher(**inputs | {name: wrong})


def test_the_two_zeros_of_bfloat16_share_no_plan():
    assert probe_all([ml_dtypes.bfloat16(0.0)])[0] != probe_all([ml_dtypes.bfloat16(-0.0)])[0]


def test_bfloat16_serves_in_a_config_and_in_a_function():
    half, zero = ml_dtypes.bfloat16(0.5), ml_dtypes.bfloat16(0)
    assert FmhaKernelConfig(softcap=half).softcap == 0.5

    def scaled_sum(x, factor=half):
        return factor * fn.reduce(x, lambda a, b: a + b, identity=zero)

    dispatcher = setup_dispatcher({"op": "reduce", "function": scaled_sum}, "emu")
    assert dispatcher.reference(np.ones(6, np.float16)) == 3


@pytest.mark.parametrize("truth", [True, np.True_])
@pytest.mark.parametrize(
    ("model", "field"),
    [
        (FmhaKernelConfig, "hdim_q"),
        (FmhaKernelConfig, "hdim_v"),
        (FmhaKernelConfig, "softcap"),
        (FmhaProblem, "batch"),
        (RopeConfig, "base"),
    ],
)
def test_a_truth_value_is_no_size(model, field, truth):
    with pytest.raises(ValidationError, match="number"):
        model(**{field: truth})


def test_numpys_truth_values_switch_a_samples_features():
    fmha = setup_dispatcher({"op": "fmha"}, "emu")
    inputs = fmha.op.sample_inputs(fmha.config, np.random.default_rng(0), sinks=np.True_, packed=np.False_)
    assert set(inputs) == {"q", "k", "v", "sinks"}
