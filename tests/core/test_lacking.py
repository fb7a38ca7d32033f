"""A real thing that we lack is called so, and no neighbour is offered in its place."""

from typing import get_args

import gguf
import ml_dtypes
import numpy as np
import pytest
from pydantic import ValidationError

from dispatcher import FmhaKernelConfig, GemvConfig, InputError, RopeConfig, setup_dispatcher
from dispatcher.plugin import ARCHITECTURES, get_architecture


def assert_lacking(kind, attempt, *arguments, **options):
    with pytest.raises((InputError, ValidationError), match=f"{kind}.* that is not supported") as caught:
        attempt(*arguments, **options)
    assert "did you mean" not in str(caught.value) and "unknown" not in str(caught.value)


def test_architectures():
    names = "sm_35 sm_61 sm_70 SM72 sm_88 sm_101a sm_110 gfx803 gfx906 gfx90c gfx940 gfx1010"
    for name in set(names.split()) - ARCHITECTURES.keys():
        assert_lacking("an architecture", get_architecture, name)
    assert_lacking("an architecture", setup_dispatcher, "rope_fp16", "emu:sm_70")


def test_every_gguf_type_and_mix():
    ours = {*get_args(GemvConfig.model_fields["weight_format"].annotation), "i8"}
    for name in [each.name for each in gguf.GGMLQuantizationType if each.name.lower() not in ours]:
        assert_lacking("(a weight format|a data type)", GemvConfig, weight_format=name)
    assert_lacking("mix of weight formats", GemvConfig, weight_format="Q4_K_M")


def test_data_types_and_layouts():
    for data_type in ["fp8", "fp64", "tf32", "double", "e5m2", "int16", np.float64, ml_dtypes.float8_e4m3fn]:
        assert_lacking("a data type", RopeConfig, data_type=data_type)
    assert_lacking("a data type", GemvConfig, data_type="float64")
    assert_lacking("a layout", FmhaKernelConfig, layout="sbhd")
    gemv = setup_dispatcher(GemvConfig(), "emu")
    assert_lacking("a data type", gemv.op.sample_inputs, gemv.config, None, x_type="int16")


@pytest.mark.parametrize(
    ("field", "slip", "meant"), [("weight_format", "q4_o", "q4_"), ("data_type", "fp61", "fp")]
)
def test_a_slip_still_gets_its_suggestion(field, slip, meant):
    with pytest.raises(ValidationError, match=f"did you mean '{meant}"):
        GemvConfig(**{field: slip})
