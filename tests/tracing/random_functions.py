"""Seeded random functions as source text, so that each can be built on `fn` and on plain NumPy."""

import random
from types import SimpleNamespace

import numpy as np


def _over_row(function):
    return lambda x: function(np.asarray(x, x.dtype if x.dtype.kind == "f" else float), -1, keepdims=True)


NUMPY = SimpleNamespace(
    **{
        name: getattr(np, name)
        for name in ("where", "maximum", "minimum", "abs", "exp", "log", "sqrt", "tanh")
    },
    **{name: _over_row(getattr(np, name)) for name in ("sum", "max", "min", "mean")},
    rsqrt=lambda x: 1 / np.sqrt(x),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    size=lambda x: x.shape[-1],
    reduce=lambda x, combine, identity: (
        np.frompyfunc(combine, 2, 1).reduce(x, -1, keepdims=True).astype(x.dtype)
    ),
)

# F stands for a float, V for a float that varies along the row, I for an integer, C for a condition.
_FLOAT = (
    "(F + F)", "(F - F)", "(F * F)", "(F / (0.5 + abs(F)))", "(-F)", "(F / 3)", "(F ** 2)", "(F ** 3 * 0.1)",
    "((1.5 + F ** 2) ** -0.7)", "(2 ** fn.tanh(F))", "((0.5 + fn.abs(F)) ** fn.tanh(F))",
    "fn.log(0.1 + F ** 2)", "fn.sqrt(0.1 + fn.abs(F))", "fn.rsqrt(1 + F ** 2)", "fn.tanh(F)",
    "fn.sigmoid(F)",
    "fn.maximum(F, F)", "fn.minimum(F, 0.3)", "fn.where(C, F, F)", "(F * C)", "fn.exp(-fn.abs(F))",
)  # fmt: skip
_OF_ROW = (
    "(fn.sum(V) / fn.size(x))", "fn.mean(V)", "fn.max(V)", "fn.min(V)", "fn.mean(V > 0.1)",
    "fn.reduce(V, lambda a, b: b + a, 0)", "fn.reduce(V, lambda a, b: fn.sqrt(a * a + b * b), 0.0)",
    "fn.reduce(1 + fn.tanh(V) / 64, lambda a, b: a * b, 1.0)",
)  # fmt: skip
_OF_INDICES = ("(I * 0.125)", "(I / 7)", "(F + I % 5)")
_INTEGER = (
    "(I + I)", "(I - I)", "(I * I)", "(I // I)", "(I % I)", "(I // 4)", "(I % 8)", "(I // -3)", "(I % 6)",
    "abs(I)", "(~I)", "(I & I)", "(I | 5)", "(I ^ I)", "(I >> 1)", "(I << 3)", "(I ** 2)", "(I * 2654435761)",
    "fn.maximum(I, I)", "fn.minimum(I, 9)", "fn.where(C, I, 2)", "(I + C)", "(-I)",
)  # fmt: skip
_LOGIC = ("(C & C)", "(C | C)", "(C ^ C)", "(~C)")
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


def _expand(rng, forms, leaves, kind, depth):
    form = rng.choice(forms[kind] if depth > 0 else leaves[kind])
    return "".join(_expand(rng, forms, leaves, c, depth - 1) if c in forms else c for c in form)


def row_function(seed):
    """Of the row `x`, a vector `w`, a tensor `t` and a scalar `s`."""
    varying = ("(x + F)", "(w * V)", "fn.tanh(V)", "(V - t)")
    forms = {"F": _FLOAT + _OF_ROW, "V": varying, "C": (*_LOGIC, "(F < F - 0.1)", "(F >= 0.2)")}
    leaves = {"F": ("x", "x", "w", "t", "s"), "V": ("x", "(x * w)"), "C": ("(x > 0)", "(t <= w)")}
    rng = random.Random(seed)
    form = f"{rng.choice(_OF_ROW)} + F" if seed % 3 else rng.choice(_OF_ROW)
    return "lambda x, w, t, s: " + _expand(rng, forms | {"R": [form]}, leaves, "R", 4)


def element_function(seed, kind):
    """Of a float `score` and the integers `h`, `i` and `j`. `kind` is "F" or "C"."""
    comparisons = tuple(f"(I {sign} I)" for sign in _COMPARISONS)
    forms = {"F": _FLOAT + _OF_INDICES * 3, "I": _INTEGER, "C": _LOGIC + comparisons}
    leaves = {"F": ("score",), "I": ("h", "i", "j", "(i - j)"), "C": ("(i >= j)", "(h != 1)")}
    return "lambda score, h, i, j: " + _expand(random.Random(seed), forms, leaves, kind, 3)


# Each of these has one right result in float32. N is a number, and W a whole one for each element.
_EXACT = (
    "(F + F)", "(F - F)", "(F * F)", "(F / F)", "(F / N)", "(N / F)", "(F * N + F)", "(F * F - F * F)",
    "(F / N * N)", "(F ** 2)", "(F ** -1)", "(abs(F) ** 0.5)", "fn.sqrt(abs(F))", "fn.maximum(F, F)",
    "fn.minimum(F, N)", "fn.where(C, F, F)", "fn.where(C, F, N)", "(F * C)", "(-F)",
)  # fmt: skip
_NUMBERS = ("0.1", "0.3", "3", "7.0", "10", "-49.0", "1e-38", "3e38", "(1 / 3)")


def _tie_forms(operands):
    comparisons = tuple(f"(F {sign} {other})" for sign in _COMPARISONS for other in "FN")
    ties = ("(F / 7.0 <= 3)", "(F * 0.1 <= 0.3)", *operands)
    return {"F": _EXACT, "C": _LOGIC + comparisons + ties * 2, "N": _NUMBERS}


def exact_row_function(seed):
    """Of a row `x`, a vector `w` of whole numbers, a tensor `t` and a scalar `s`."""
    reductions = ("fn.max(V)", "fn.min(V)", "fn.mean(W)", "fn.sum(W)", "fn.reduce(V, fn.maximum, 0.0)")
    forms = _tie_forms(("(x / fn.max(x) >= 1.0)", "(w >= fn.mean(w))", "(x * s < fn.max(x * s))"))
    forms |= {"F": _EXACT + reductions, "V": ("(x / N)", "(t * N)", "x"), "W": ("w", "(w * (x > t))")}
    leaves = {"F": ("x", "x", "w", "t", "s"), "C": ("(x > 0)", "(t <= w)"), "V": "x", "W": "w", "N": _NUMBERS}
    rng = random.Random(seed)
    forms["R"] = [rng.choice(("fn.where(C, x, F)", "(x / F)", "(x * F + F)"))]
    return "lambda x, w, t, s: " + _expand(rng, forms, leaves, "R", 3)


def exact_element_function(seed, kind):
    """As `element_function`. `real` turns an integer into a float."""
    forms = _tie_forms(("(real(i - j) / 7.0 <= 3)", "(real(j) >= real(i) - 16.0)"))
    leaves = {"F": ("score", "score", "real(i - j)", "real(j)"), "C": ("(i >= j)",), "N": _NUMBERS}
    return "lambda score, h, i, j: " + _expand(random.Random(seed), forms, leaves, kind, 3)


def build(source, namespace):
    return eval(source, {"fn": namespace, "real": np.float32 if namespace is NUMPY else lambda n: n * 1.0})
