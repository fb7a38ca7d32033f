"""What kernels and variants may know about the hardware."""

from __future__ import annotations

from dataclasses import dataclass

_TERMS = {"float32": "3 terms"} | dict.fromkeys(("float16", "int16", "uint16"), "2 terms")


@dataclass(frozen=True)
class Architecture:
    """A GPU architecture. A unit is a multiprocessor or compute unit, and has four SIMDs."""

    name: str
    vendor: str
    family: str
    generation: int
    wave_size: int
    matrix: str
    """The family of matrix instructions that a single wave can issue. RDNA2 has only `dot` products."""
    shared_per_block: int
    shared_per_unit: int
    registers_per_simd: int
    """32-bit registers for each lane, shared by the waves on a SIMD."""
    waves_per_simd: int
    units: int
    """Of the device at hand, or of a typical one."""
    max_threads_x: int
    """The limit on the first grid dimension times the block size."""
    features: frozenset[str] = frozenset()

    def __hash__(self) -> int:
        return hash(self.name)  # Tables are looked up by it for each new shape.

    def describe_products(self, dtype: str, keep_subnormals: bool = False) -> str:
        """How the matrix unit multiplies that NumPy type, for `explain`: see arch/matrix_terms.h."""
        flushed = keep_subnormals and "matrix_flushes_subnormals" in self.features
        if dtype == "float16" and not flushed:
            return f"{self.matrix} in {dtype}"
        unit = "fma" if "matrix_lacks_bf16" in self.features else self.matrix
        terms = "" if dtype == "bfloat16" else f", {_TERMS.get(dtype, '1 term')} for each {dtype} value"
        return f"{unit} in bfloat16{terms}"

    @property
    def macros(self) -> dict[str, int]:
        """What the preprocessor is told. Macros of other vendors and families stay undefined, so 0."""
        return {
            f"KD_{self.vendor.upper()}": 1,
            f"KD_{self.family.upper()}": self.generation,
            "KD_WAVE_SIZE": self.wave_size,
        } | {f"KD_HAS_{feature.upper()}": 1 for feature in sorted(self.features)}
