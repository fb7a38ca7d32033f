"""Everything that a plugin needs. The built-in backends and ops use nothing else of the core."""

from dispatcher.architectures import ARCHITECTURES, architecture_of_device, get_architecture
from dispatcher.core.architecture import Architecture
from dispatcher.core.backend import (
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
from dispatcher.core.builder import PlanBuilder, copy_kernel
from dispatcher.core.cache import compile_cached
from dispatcher.core.config import OpConfig
from dispatcher.core.dtypes import DATA_TYPES, Array, DType, cpp_type, is_float, rounding_bound, unit_roundoff
from dispatcher.core.expect import (
    Symbolic,
    expect_choice,
    expect_integer,
    expect_number,
    expect_sizes,
    expect_tensor,
    expect_within,
)
from dispatcher.core.hookspecs import API_VERSION, hookimpl
from dispatcher.core.kernel import Constant, Kernel, Source
from dispatcher.core.lifetimes import keep_alive
from dispatcher.core.op import Call, Expected, Op, Output, Sample, Variant, Work
from dispatcher.core.plan import Launch, Plan, TensorMap
from dispatcher.core.spec import TensorSpec
from dispatcher.core.spelling import nearest

__all__ = [
    "API_VERSION", "ARCHITECTURES", "DATA_TYPES", "Allocation", "Architecture", "Array", "Backend",
    "BackendStatus", "Call", "Compiler", "Constant", "DType", "Device", "Expected", "Kernel", "KernelDevice",
    "Launch", "Launcher", "LibraryDevice", "Op", "OpConfig", "Output", "Plan", "PlanBuilder", "Resources",
    "Sample", "Source", "Symbolic", "TensorMap", "TensorSpec", "Variant", "Work", "architecture_of_device",
    "compile_cached", "copy_kernel", "cpp_type", "expect_choice", "expect_integer", "expect_number",
    "expect_sizes", "expect_tensor", "expect_within", "get_architecture", "hookimpl", "is_float",
    "keep_alive", "nearest", "rounding_bound", "unit_roundoff",
]  # fmt: skip
