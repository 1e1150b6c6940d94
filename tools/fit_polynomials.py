"""Fits the polynomials of `rivloom.expr` and prints them, lowest power first."""

import math
from decimal import Decimal, getcontext

import numpy as np

HALF_LN2 = math.log(2) / 2 + 1e-4  # range reduction rounds, so it overshoots a little
erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def minimax(basis, target):
    """The least worst-case solution of `basis @ c = target`, by Lawson's reweighting."""
    emphasis = np.ones(len(target))
    for _ in range(300):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], target * root)[0]
        emphasis *= np.abs(basis @ solution - target) + 1e-30
        emphasis /= emphasis.sum()
    return solution


def fit(name, function, weight, low, high, terms):
    """Minimises `weight * |polynomial - function|`. Coefficients are rounded to f32 one at a time,
    so that the later ones make up for the rounding of the earlier."""
    x = low + (high - low) * (1 - np.cos(np.pi * (np.arange(2000) + 0.5) / 2000)) / 2
    basis = np.vander(x, terms, increasing=True) * weight(x)[:, None]
    rest = function(x) * weight(x)
    coefficients = []
    for power in range(terms):
        coefficients.append(np.float32(minimax(basis[:, power:], rest)[0]))
        rest = rest - basis[:, power] * coefficients[-1]
    listed = ", ".join(map(str, coefficients))
    print(f"{name} = ({listed})  # weighted error {np.abs(rest).max():.1e}")
    return coefficients


def fit_gelu(name, tail, root, terms):
    """A polynomial in |x| / 2 whose power `root` is `tail`, and the point where it reaches zero."""
    coefficients = fit(
        name,
        lambda h: (tail(2 * h) ** (1 / root) - 1) / h,
        lambda h: h * root * tail(2 * h) ** (1 - 1 / root) * np.maximum(h, 0.4),
        1e-6,
        3,
        terms,
    )
    zeros = np.roots([*map(float, coefficients[::-1]), 1])
    print(f"{name}_END = {np.float32(min(z.real for z in zeros if z.real > 0 and not z.imag))!s}")


def tanh_tail(x):
    return 2 / (1 + np.exp(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def log_erfc_over_x(x):
    """To far more digits than f64 has, from the series of erf."""
    term = total = x
    for n in range(1, 300):
        term *= -x * x / n
        total += term / (2 * n + 1)
    return (1 - 2 * total / pi().sqrt()).ln() / x


def pi():
    return 6 * sum(
        Decimal(math.comb(2 * n, n)) / (2 * 16**n * (2 * n + 1))
        for n in range(getcontext().prec * 2)
    )


def interpolate(name, function, high, terms):
    """For f64, where a least-squares fit would lose too much: through Chebyshev's points."""
    getcontext().prec = 80
    x = [Decimal(high * (1 - math.cos(math.pi * (k + 0.5) / terms)) / 2) for k in range(terms)]
    c = [function(point) for point in x]
    for order in range(1, terms):  # Newton's divided differences
        for k in reversed(range(order, terms)):
            c[k] = (c[k] - c[k - 1]) / (x[k] - x[k - order])
    for order in reversed(range(terms - 1)):  # multiplied out
        for k in range(order, terms - 1):
            c[k] -= x[order] * c[k + 1]
    print(f"{name} = {tuple(map(float, c))}")


def main():
    # Each weight turns the polynomial's error into the relative error of what is built on it.
    for name, high, terms in (("_EXP", 2 * HALF_LN2, 6), ("_EXP_NEAR_ZERO", HALF_LN2, 5)):
        fit(name, lambda r: np.expm1(r) / r, lambda r: r / np.exp(r), -HALF_LN2, high, terms)
    fit(
        "_EXPM1",
        lambda r: (np.expm1(r) - r) / r**2,
        lambda r: r**2 / np.expm1(r),
        -HALF_LN2,
        HALF_LN2,
        5,
    )
    fit(
        "_LOG1P",
        lambda f: (np.log1p(f) - f) / f**2,
        lambda f: f**2 / np.log1p(f),
        math.sqrt(0.5) - 1,
        math.sqrt(2) - 1,
        8,
    )
    fit(
        "_ERF",
        lambda a: 8 * (1 - erfc(a) ** (1 / 8)) / a - 1,
        lambda a: a * erfc(a) ** (7 / 8) / erf(a),
        1e-6,
        4,
        8,
    )
    fit_gelu("_GELU", lambda x: erfc(x * math.sqrt(0.5)), 8, 8)
    fit_gelu("_GELU_TANH", tanh_tail, 4, 11)
    # These five are in the square of the argument.
    octant, sqrt = (math.pi / 4) ** 2, np.sqrt
    fit(
        "_TANH",
        lambda s: (np.tanh(sqrt(s)) / sqrt(s) - 1) / s,
        lambda s: s,
        1e-6,
        HALF_LN2**2 / 4,
        2,
    )
    fit("_SIN", lambda s: (np.sin(sqrt(s)) / sqrt(s) - 1) / s, lambda s: s, 1e-6, octant, 3)
    fit("_COS", lambda s: (np.cos(sqrt(s)) - 1) / s, lambda s: s / np.cos(sqrt(s)), 1e-6, octant, 4)
    fit("_TAN", lambda s: (np.tan(sqrt(s)) / sqrt(s) - 1) / s, lambda s: s, 1e-6, octant, 6)
    slope = math.tan(math.pi / 8) ** 2
    fit("_ATAN", lambda s: (np.arctan(sqrt(s)) / sqrt(s) - 1) / s, lambda s: s, 1e-6, slope, 4)
    interpolate("double._LOG_ERFC", lambda u: log_erfc_over_x(4 * u / (1 - u)) * (1 - u), 0.6, 22)


if __name__ == "__main__":
    main()
