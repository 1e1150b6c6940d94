"""The simulator's exact floating point, against rational arithmetic and against NumPy.

The oracle takes exact results from `Fraction`, the results of infinities, zeros and NaNs from the
host's floats, and rounds by the definitions of IEEE 754.
"""

import ctypes
import enum
import itertools
import math
import operator
import random
import subprocess
import sys
from dataclasses import dataclass
from fractions import Fraction
from importlib.resources import files

import ml_dtypes
import numpy as np
import pytest

INEXACT, UNDERFLOW, OVERFLOW, DIVIDE_BY_ZERO, INVALID = 1, 2, 4, 8, 16
TWO = Fraction(2)


class Rounding(enum.IntEnum):
    NEAREST_EVEN = 0
    TOWARD_ZERO = 1
    DOWN = 2
    UP = 3
    NEAREST_AWAY = 4
    ODD = 8


@dataclass(frozen=True)
class Format:
    code: int
    dtype: type
    width: int
    fraction_bits: int
    canonical_nan: int

    @property
    def info(self):
        return ml_dtypes.finfo(self.dtype)

    @property
    def sign(self):
        return 1 << (self.width - 1)

    def decode(self, bits):
        return float(np.array(bits, f"u{self.width // 8}").view(self.dtype))

    def encode(self, value):
        if math.isnan(value):
            return self.canonical_nan
        return int(np.array(value, self.dtype).view(f"u{self.width // 8}"))

    def is_signalling(self, bits):
        return math.isnan(self.decode(bits)) and not bits >> (self.fraction_bits - 1) & 1


F16 = Format(0, np.float16, 16, 10, 0x7E00)
BF16 = Format(1, ml_dtypes.bfloat16, 16, 7, 0x7FC0)
F32 = Format(2, np.float32, 32, 23, 0x7FC0_0000)
F64 = Format(3, np.float64, 64, 52, 0x7FF8_0000_0000_0000)
FORMATS = (F16, BF16, F32, F64)

every_format = pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.dtype.__name__)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on overflow and NaN


class Status(ctypes.Structure):
    _fields_ = (("rounding", ctypes.c_uint8), ("flags", ctypes.c_uint8))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("softfloat") / "softfloat.so"
    source = files("rivloom") / "sim" / "core" / "softfloat.c"
    options = ["-std=c11", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-nostdlib"]
    subprocess.run(
        [sys.executable, "-m", "ziglang", "cc", *options, source, "-o", path], check=True
    )
    return ctypes.CDLL(path)


@pytest.fixture(scope="module")
def soft(library):
    def call(name, *arguments, rounding=Rounding.NEAREST_EVEN, flags=0):
        function = getattr(library, f"soft_{name}")
        function.restype = ctypes.c_bool if name in ("eq", "lt", "le") else ctypes.c_uint64
        status = Status(rounding, flags)
        return function(ctypes.byref(status), *map(ctypes.c_uint64, arguments)), status.flags

    return call


# Operands


def special_values(form):
    """Zero, one, infinity, both kinds of NaN and the ends of each range, with either sign."""
    infinity, normal = form.encode(math.inf), form.encode(form.info.smallest_normal)
    magnitudes = [0, 1, normal - 1, normal, form.encode(1), infinity - 1, infinity]
    magnitudes += [infinity + 1, form.canonical_nan + 1]
    return [sign | magnitude for magnitude in magnitudes for sign in (0, form.sign)]


def awkward_integer(rng, width):
    """Runs of ones and lone bits make the ties and long carries that uniform bits seldom do."""
    run = (1 << rng.randint(0, width)) - (1 << rng.randint(0, width))
    lone_bit = 1 << rng.randrange(width)
    return rng.choice([0, -1, run, run ^ lone_bit, lone_bit, rng.getrandbits(width)]) % 2**width


def awkward_float(rng, form):
    bias, spread = form.info.maxexp - 1, form.fraction_bits + 3
    centre = rng.choice([0, bias, bias, 2 * bias, rng.randint(0, 2 * bias)])
    exponent = min(max(centre + rng.randint(-spread, spread), 0), 2 * bias)
    fraction = awkward_integer(rng, form.fraction_bits)
    return rng.choice([0, form.sign]) | exponent << form.fraction_bits | fraction


def near(rng, form, value):
    return (form.encode(value) + rng.randint(-2, 2)) % 2**form.width


def operand_pairs(form):
    rng = random.Random(form.code)
    yield from itertools.product(special_values(form), repeat=2)
    for _ in range(120):
        a = awkward_float(rng, form)
        yield a, awkward_float(rng, form)
        yield a, near(rng, form, rng.choice([1, -1]) * form.decode(a))
        # Partners that put a product or a quotient at the threshold of underflow or overflow.
        threshold = np.float64(rng.choice([form.info.smallest_normal, form.info.max]))
        yield a, near(rng, form, threshold / form.decode(a))
        yield a, near(rng, form, form.decode(a) / threshold)


def operand_triples(form):
    rng = random.Random(form.code)
    specials = [form.encode(value) for value in (0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan)]
    yield from itertools.product([*specials, form.encode(math.inf) + 1], repeat=3)
    for a, b in operand_pairs(form):
        cancelling = near(rng, form, -form.decode(a) * form.decode(b))
        yield a, b, rng.choice([awkward_float(rng, form), cancelling])


def single_operands(form, landmarks=()):
    rng = random.Random(form.code)
    yield from special_values(form)
    yield from (awkward_float(rng, form) for _ in range(100))
    for landmark, step, sign in itertools.product(landmarks, (-1, 0, 1), (0, form.sign)):
        yield sign | (form.encode(landmark) + step) % form.sign


# The oracle


def round_to_integer(value, rounding):
    below, above = math.floor(value), math.ceil(value)
    inward, outward = sorted((below, above), key=abs)
    match rounding:
        case Rounding.NEAREST_EVEN:
            return round(value)
        case Rounding.NEAREST_AWAY:
            return outward if value.denominator == 2 else round(value)
        case Rounding.TOWARD_ZERO:
            return inward
        case Rounding.DOWN:
            return below
        case Rounding.UP:
            return above
        case Rounding.ODD:
            return below if below % 2 else above


def round_to_format(form, exact, rounding):
    """The bits and flags for a rational number that is not zero."""
    info, sign = form.info, 1 if exact > 0 else -1
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < TWO**exponent

    def rounded_in_binade(exponent):
        unit = TWO ** (exponent - form.fraction_bits)
        return round_to_integer(exact / unit, rounding) * unit

    result = unbounded = rounded_in_binade(exponent)
    if abs(unbounded) > float(info.max):
        outward = Rounding.UP if sign > 0 else Rounding.DOWN
        infinite = rounding in (Rounding.NEAREST_EVEN, Rounding.NEAREST_AWAY, outward)
        return form.encode(sign * (math.inf if infinite else info.max)), OVERFLOW | INEXACT
    if exponent < info.minexp:
        result = rounded_in_binade(info.minexp)
    tiny = abs(unbounded) < float(info.smallest_normal)
    flags = 0 if result == exact else INEXACT | (UNDERFLOW if tiny else 0)
    return form.encode(math.copysign(result, sign)), flags


def square_root(value):
    """A rational root, or the middle of an interval too narrow to hold a rounding boundary."""
    scale = 2**64 * value.denominator
    square = int(value * scale**2)
    root = math.isqrt(square)
    return Fraction(2 * root + (root * root != square), 2 * scale)


def multiply_add(a, b, c):
    return a * b + c


def signalling_flag(form, *operands):
    return INVALID if any(map(form.is_signalling, operands)) else 0


def stand_in(value):
    """A number of the same kind and sign, on which the host cannot overflow or underflow."""
    return np.float64(math.copysign(1, value) if value and math.isfinite(value) else value)


def expected_arithmetic(operation, form, operands):
    """The bits and flags in each rounding mode."""
    values = [form.decode(bits) for bits in operands]
    finite = all(map(math.isfinite, values))
    host = (np.sqrt if operation is square_root else operation)(*map(stand_in, values))
    if math.isnan(host):
        created = not any(map(math.isnan, values))
        created |= operation is multiply_add and {abs(values[0]), abs(values[1])} == {0, math.inf}
        flags = INVALID if created else signalling_flag(form, *operands)
        return [(form.canonical_nan, flags)] * len(Rounding)
    if math.isinf(host) or not finite:
        return [(form.encode(host), DIVIDE_BY_ZERO if finite else 0)] * len(Rounding)
    if exact := operation(*map(Fraction, values)):
        return [round_to_format(form, exact, rounding) for rounding in Rounding]

    zeros = dict.fromkeys(Rounding, host)
    if operation in (operator.add, operator.sub, multiply_add):
        # Rounding down mirrors the host's rounding, which prefers +0: negate every term.
        mirrored = [-stand_in(values[0]), *map(stand_in, values[1:-1]), -stand_in(values[-1])]
        zeros[Rounding.DOWN] = -operation(*mirrored)
    return [(form.encode(zero), 0) for zero in zeros.values()]


def expected_integer(value, rounding, lowest, highest):
    if not math.isfinite(value):
        return lowest if value < 0 else highest, INVALID
    result = round_to_integer(Fraction(value), rounding)
    if not lowest <= result <= highest:
        return min(max(result, lowest), highest), INVALID
    return result, INEXACT if result != value else 0


# Tests


@every_format
@pytest.mark.parametrize(
    ("name", "operation", "cases"),
    [
        ("add", operator.add, operand_pairs),
        ("sub", operator.sub, operand_pairs),
        ("mul", operator.mul, operand_pairs),
        ("div", operator.truediv, operand_pairs),
        ("fma", multiply_add, operand_triples),
        ("sqrt", square_root, lambda form: zip(single_operands(form, (2, 2.25, 4, 49)))),
    ],
    ids=["add", "sub", "mul", "div", "fma", "sqrt"],
)
def test_arithmetic_rounds_the_exact_result_once(soft, form, name, operation, cases):
    for operands in cases(form):
        results = [soft(name, form.code, *operands, rounding=rounding) for rounding in Rounding]
        assert results == expected_arithmetic(operation, form, operands), list(map(hex, operands))


@every_format
def test_rounding_to_nearest_even_agrees_with_numpy(soft, form):
    functions = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
    for a, b in operand_pairs(form):
        x, y = form.dtype(form.decode(a)), form.dtype(form.decode(b))
        assert soft("sqrt", form.code, b)[0] == form.encode(np.sqrt(y))
        for name, function in functions.items():
            assert soft(name, form.code, a, b)[0] == form.encode(function(x, y)), (name, x, y)


@every_format
def test_comparisons_signal_on_any_nan_except_for_equality(soft, form):
    for a, b in operand_pairs(form):
        x, y = form.decode(a), form.decode(b)
        unordered = INVALID if math.isnan(x) or math.isnan(y) else 0
        assert soft("eq", form.code, a, b) == (x == y, signalling_flag(form, a, b))
        assert soft("lt", form.code, a, b) == (x < y, unordered)
        assert soft("le", form.code, a, b) == (x <= y, unordered)


@every_format
def test_min_and_max_skip_nans_and_order_the_zeros(soft, form):
    for a, b in operand_pairs(form):
        numbers = [value for value in map(form.decode, (a, b)) if not math.isnan(value)]
        for name, choose in (("min", min), ("max", max)):
            chosen = choose(numbers, key=lambda x: (x, math.copysign(1, x)), default=math.nan)
            assert soft(name, form.code, a, b) == (form.encode(chosen), signalling_flag(form, a, b))


@every_format
def test_conversions_between_formats_round_once(soft, form):
    for to in FORMATS:
        info, half_step = to.info, 2.0 ** -(to.fraction_bits + 1)
        largest, normal = float(info.max), float(info.smallest_normal)
        landmarks = [1 + half_step, 1 + 3 * half_step, float(info.smallest_subnormal) / 2]
        landmarks += [largest, largest + 2.0 ** (info.maxexp - 1) * half_step]
        landmarks += [normal * (1 - half_step), normal * (1 - half_step / 2)]
        for a, rounding in itertools.product(single_operands(form, landmarks), Rounding):
            value = form.decode(a)
            expected = to.encode(value), signalling_flag(form, a)
            if value and math.isfinite(value):
                expected = round_to_format(to, Fraction(value), rounding)
            assert soft("convert", to.code, form.code, a, rounding=rounding) == expected, hex(a)


@every_format
@pytest.mark.parametrize("is_signed", [False, True])
def test_integers_round_to_floats(soft, form, is_signed):
    rng = random.Random(form.code)
    patterns = [0, 1, 65504, 65519, 65520, 2**63 - 1, 2**63, 2**64 - 1]
    patterns += [awkward_integer(rng, rng.choice([16, 32, 64])) for _ in range(200)]
    for bits, rounding in itertools.product(patterns, Rounding):
        value = int.from_bytes(bits.to_bytes(8), signed=is_signed)
        expected = round_to_format(form, Fraction(value), rounding) if value else (0, 0)
        assert soft("from_int", form.code, bits, is_signed, rounding=rounding) == expected, value


@every_format
@pytest.mark.parametrize("is_signed", [False, True])
def test_floats_round_to_integers_and_saturate(soft, form, is_signed):
    for bits in (8, 16, 32, 64):
        lowest = -(2 ** (bits - 1)) if is_signed else 0
        highest = lowest + 2**bits - 1
        landmarks = (0.5, 1, 1.5, 2.5, float(highest), highest + 0.5, highest + 1.0, 0.5 - lowest)
        for a, rounding in itertools.product(single_operands(form, landmarks), Rounding):
            integer, flags = expected_integer(form.decode(a), rounding, lowest, highest)
            result = soft("to_int", form.code, a, bits, is_signed, rounding=rounding)
            assert result == (integer % 2**64, flags), (hex(a), bits, rounding)


@every_format
def test_each_class_has_its_bit_of_the_fclass_mask(library, form):
    normal = form.encode(form.info.smallest_normal)
    infinity = form.encode(math.inf)
    positive = [(0,), (1, normal - 1), (normal, infinity - 1), (infinity,)]
    negative = [[form.sign | bits for bits in members] for members in reversed(positive)]
    signalling = (infinity + 1, form.sign | form.canonical_nan - 1)
    quiet = (form.canonical_nan, 2**form.width - 1)
    for position, members in enumerate([*negative, *positive, signalling, quiet]):
        for bits in members:
            assert library.soft_classify(form.code, ctypes.c_uint64(bits)) == 1 << position


def test_flags_accumulate(soft):
    one, three = F32.encode(1), F32.encode(3)
    assert soft("div", F32.code, one, three, flags=OVERFLOW)[1] == OVERFLOW | INEXACT
    assert soft("add", F32.code, one, three, flags=INVALID)[1] == INVALID


@pytest.mark.parametrize(("name", "expected"), [("add", -1), ("min", -3), ("max", 2)])
def test_bits_above_the_format_are_ignored(soft, name, expected):
    box = 0xFFFF_FFFF << 32
    result = soft(name, F32.code, box | F32.encode(2), box | F32.encode(-3))
    assert result == (F32.encode(expected), 0)
