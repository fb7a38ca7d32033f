"""Everything that a plugin needs. The built-in backends and ops use nothing else of the core."""

from dispatcher.core.compile.cache import compile_cached
from dispatcher.core.contract.backend import (
    Allocation,
    Backend,
    BackendStatus,
    Compiler,
    Device,
    KernelDevice,
    Launcher,
    LibraryDevice,
    Resources,
)
from dispatcher.core.contract.builder import PlanBuilder, copy_kernel
from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.dtypes import (
    DATA_TYPES,
    REAL_TYPES,
    Array,
    DType,
    cpp_type,
    element_type,
    is_float,
    rounding_bound,
    unit_roundoff,
)
from dispatcher.core.contract.expect import (
    Symbolic,
    expect_choice,
    expect_integer,
    expect_number,
    expect_sizes,
    expect_tensor,
    expect_within,
)
from dispatcher.core.contract.gradient import Gradient
from dispatcher.core.contract.hookspecs import API_VERSION, hookimpl
from dispatcher.core.contract.kernel import Constant, Kernel, Source
from dispatcher.core.contract.mistake import Axis, Mistake
from dispatcher.core.contract.op import Call, Expected, Op, Output, Rounding, Sample, Screen, Variant
from dispatcher.core.contract.option import Option
from dispatcher.core.contract.plan import Launch, Plan, TensorMap
from dispatcher.core.contract.scalars import Scalar
from dispatcher.core.contract.sizes import Extent, Sizes
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.contract.steering import Offer, tuned_choice
from dispatcher.core.contract.work import Work
from dispatcher.core.plugins.derived import DerivedVariant
from dispatcher.core.tensors.lifetimes import keep_alive
from dispatcher.hardware.architecture import Architecture
from dispatcher.hardware.architectures import ARCHITECTURES, architecture_of_device, get_architecture
from dispatcher.support.resources import KERNEL_DIR
from dispatcher.support.spelling import nearest

__all__ = [
    "API_VERSION", "ARCHITECTURES", "DATA_TYPES", "KERNEL_DIR", "REAL_TYPES", "Allocation", "Architecture",
    "Array", "Axis", "Backend", "BackendStatus", "Call", "Compiler", "Constant", "DType", "DerivedVariant",
    "Device", "Expected", "Extent", "Gradient", "Kernel", "KernelDevice", "Launch", "Launcher",
    "LibraryDevice", "Mistake", "Offer", "Op", "OpConfig", "Option", "Output", "Plan", "PlanBuilder",
    "Resources", "Rounding", "Sample", "Scalar", "Screen", "Sizes", "Source", "Symbolic", "TensorMap",
    "TensorSpec", "Variant", "Work", "architecture_of_device", "compile_cached", "copy_kernel", "cpp_type",
    "element_type", "expect_choice", "expect_integer", "expect_number", "expect_sizes", "expect_tensor",
    "expect_within", "get_architecture", "hookimpl", "is_float", "keep_alive", "nearest", "rounding_bound",
    "tuned_choice", "unit_roundoff",
]  # fmt: skip
