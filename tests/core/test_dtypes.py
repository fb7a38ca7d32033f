import numpy as np
import pytest

from dispatcher import UnsupportedError
from dispatcher.core.contract.dtypes import DATA_TYPES, ELEMENT_TYPES, is_poison, poison
from dispatcher.plugin import cpp_type, is_float, rounding_bound


@pytest.mark.parametrize("row", ELEMENT_TYPES.values(), ids=ELEMENT_TYPES)
def test_poison_is_nan_or_no_usual_integer(row):
    poisoned = np.frombuffer(poison(row.dtype), row.dtype)
    assert is_poison(poisoned).all() and not is_poison(np.array([0, 1]).astype(row.dtype)).any()
    assert np.isnan(poisoned[0]) == is_float(row.dtype) and poisoned.astype(np.float64)[0] != -1


@pytest.mark.parametrize("name", ["fp8", "fp16"])
def test_the_rounding_bound_holds_and_is_reached(name):
    dtype = DATA_TYPES[name]
    every = np.arange(2 ** (8 * dtype.itemsize - 1), dtype=f"u{dtype.itemsize}").view(dtype)
    finite = every[np.isfinite(every)].astype(np.float64)
    halfway = (finite[1:] + finite[:-1]) / 2
    ratio = np.abs(halfway.astype(dtype).astype(np.float64) - halfway) / rounding_bound(halfway, 0, dtype)
    assert ratio.max() == 1 and ratio.min() > 0.5
    assert finite[-1] == ELEMENT_TYPES[dtype.name].largest


def test_a_type_outside_the_table_is_refused():
    assert cpp_type(DATA_TYPES["fp8"]) == "kd::fp8"
    with pytest.raises(UnsupportedError, match="no kernel takes the dtype complex64"):
        cpp_type(np.dtype(np.complex64))
