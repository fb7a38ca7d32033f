"""The math functions, against NumPy's in extended precision. On `isa` they are those of transcendental_amd.h."""

# ruff: noqa: E501

import mpmath
import numpy as np
import pytest

from tests.authoring.helpers import probe, targets


def by_mpmath(function):
    def one(x):
        with mpmath.workprec(80):
            return np.longdouble(mpmath.nstr(function(float(np.clip(x, -40, 40))), 25))

    return lambda x: np.array([one(value) if value == value else value for value in x], np.longdouble)


UNARY = {name: getattr(np, name) for name in ["floor", "ceil", "trunc", "rint", "fabs", "sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]}  # fmt: skip
UNARY |= {
    "round": lambda x: np.trunc(x) + np.trunc(2 * np.modf(x)[0]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp10": lambda x: 10**x,
    "erf": by_mpmath(mpmath.erf),
    "erfc": by_mpmath(mpmath.erfc),
}
BINARY = {name: getattr(np, name) for name in ("pow", "atan2", "hypot", "fmod", "fmin", "fmax", "copysign")}
# In units of the last place. NVIDIA documents up to 4 for most, and more for erfc.
LIMIT, LIMITS = 4, {"erfc": 6}


def arguments(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    special = [0.0, -0.0, 1, -1, 0.5, -2, 3, np.inf, -np.inf, np.nan, info.max / 2, info.smallest_subnormal]
    pairs = np.array([(a, b) for a in special for b in special], dtype).T
    exponents = rng.uniform(info.minexp - 10, info.maxexp, (2, 256))
    drawn = [rng.uniform(-scale, scale, (2, 128)) for scale in (1, 1, 4, 30, 0.69 * info.maxexp)]
    drawn += [2**exponents * rng.choice((-1, 1), (2, 256)), 1 + rng.uniform(-1, 1, (2, 64)) ** 9]
    drawn += [np.pi / 2 * rng.integers(1, 10 ** rng.integers(1, 13, (2, 64)))]
    return np.concatenate([pairs, *drawn], axis=1).astype(dtype)


@targets("emu:gfx942", "isa:gfx942")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_accuracy(target, dtype):
    suffix = "f" if dtype == np.float32 else ""
    calls = [f"{name}{suffix}(a)" for name in UNARY] + [f"{name}{suffix}(b, c)" for name in BINARY]
    source = f"""template <class T> __global__ void probe(const T* x, const T* y, T* out, int n) {{
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i >= n) return;
      const T a = x[i], b = a, c = y[i];
      {" ".join(f"out[{row} * n + i] = {call};" for row, call in enumerate(calls))}
    }}"""
    x, y = arguments(dtype)
    signature = f"(n),(n)->({len(calls)},n)"
    rows = probe(source, target, signature, lambda x, y: None, grid=lambda n: -(-n // 128))(x, y)
    wide, wrong = (x.astype(np.longdouble), y.astype(np.longdouble)), {}
    for (name, function), got in zip((UNARY | BINARY).items(), rows, strict=True):
        with np.errstate(all="ignore"):
            exact = function(*wide[: 1 + (name in BINARY)])
            rounded = exact.astype(dtype)
            units = np.abs(got - exact) / np.spacing(np.minimum(np.abs(rounded), np.finfo(dtype).max / 2))
        units[(got == rounded) | (np.isnan(got) & np.isnan(rounded))] = 0
        worst = np.nan_to_num(units, nan=np.inf).argmax()
        if not units[worst] <= LIMITS.get(name, LIMIT):
            wrong[name] = (x[worst], y[worst], got[worst], rounded[worst])
    assert wrong == {}
