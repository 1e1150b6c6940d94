// The simulator's exact floating-point path. Every operation unpacks its operands to one wide form,
// computes there without regard to the format, and rounds once as it packs the result.

#include "softfloat.h"

typedef unsigned __int128 SoftWide;

enum {
    SOFT_INEXACT = 1,
    SOFT_UNDERFLOW = 2,
    SOFT_OVERFLOW = 4,
    SOFT_DIVIDE_BY_ZERO = 8,
    SOFT_INVALID = 16,
};

typedef enum { SOFT_ZERO, SOFT_FINITE, SOFT_INFINITE, SOFT_NAN } SoftKind;

// A finite number is significand * 2^exponent, and is not zero. Where a result is not exact, its
// lowest bit is sticky: it is set to stand for all that was lost, and lies at least two places
// below the last one that any format keeps, so rounding comes out as for the exact value.
typedef struct {
    SoftKind kind;
    bool negative;
    int exponent;
    SoftWide significand;
} SoftNumber;

// Unpacked significands have the length of the widest format's, whatever their own format.
enum { SOFT_PRECISION = 53 };

// Formats

static const struct {
    int exponent_bits, fraction_bits;
} soft_layouts[] = {
    [FORMAT_F16] = {5, 10},
    [FORMAT_BF16] = {8, 7},
    [FORMAT_F32] = {8, 23},
    [FORMAT_F64] = {11, 52},
};

static int soft_fraction_bits(FloatFormat format) { return soft_layouts[format].fraction_bits; }

static int soft_bias(FloatFormat format) {
    return (1 << (soft_layouts[format].exponent_bits - 1)) - 1;
}

static uint64_t soft_sign_bit(FloatFormat format) {
    return 1ull << (soft_layouts[format].exponent_bits + soft_fraction_bits(format));
}

static uint64_t soft_min_normal(FloatFormat format) { return 1ull << soft_fraction_bits(format); }

static uint64_t soft_infinity(FloatFormat format) {
    return soft_sign_bit(format) - soft_min_normal(format);
}

static uint64_t soft_canonical_nan(FloatFormat format) {
    return soft_infinity(format) | soft_min_normal(format) >> 1;
}

static uint64_t soft_magnitude(FloatFormat format, uint64_t a) {
    return a & (soft_sign_bit(format) - 1);
}

static bool soft_is_nan(FloatFormat format, uint64_t a) {
    return soft_magnitude(format, a) > soft_infinity(format);
}

static bool soft_is_signalling(FloatFormat format, uint64_t a) {
    return soft_is_nan(format, a) && soft_magnitude(format, a) < soft_canonical_nan(format);
}

// Unpacking, rounding and packing

static int soft_bit_length(SoftWide value) {
    uint64_t high = (uint64_t)(value >> 64), low = (uint64_t)value;
    return high ? 128 - __builtin_clzll(high) : low ? 64 - __builtin_clzll(low) : 0;
}

static SoftWide soft_shift_sticky(SoftWide value, int count) {
    if (count >= 128) return value != 0;
    SoftWide kept = value >> count;
    return kept | (kept << count != value);
}

// The same number with its significand lengthened to `length` bits.
static SoftNumber soft_normalize(SoftNumber x, int length) {
    int shift = length - soft_bit_length(x.significand);
    x.significand <<= shift;
    x.exponent -= shift;
    return x;
}

// Field by field, because clang may call memset to clear the padding of a compound literal.
static SoftNumber soft_finite(bool negative, int exponent, SoftWide significand) {
    SoftNumber x;
    x.kind = SOFT_FINITE;
    x.negative = negative;
    x.exponent = exponent;
    x.significand = significand;
    return x;
}

static SoftNumber soft_special(SoftKind kind, bool negative) {
    SoftNumber x = soft_finite(negative, 0, 0);
    x.kind = kind;
    return x;
}

static SoftNumber soft_invalid(FloatStatus *status) {
    status->flags |= SOFT_INVALID;
    return soft_special(SOFT_NAN, false);
}

// A signalling NaN raises its flag here, so the arithmetic below knows only one kind of NaN.
static SoftNumber soft_unpack(FloatStatus *status, FloatFormat format, uint64_t a) {
    bool negative = a & soft_sign_bit(format);
    uint64_t magnitude = soft_magnitude(format, a);
    if (soft_is_signalling(format, a)) return soft_invalid(status);
    if (soft_is_nan(format, a)) return soft_special(SOFT_NAN, false);
    if (magnitude == soft_infinity(format)) return soft_special(SOFT_INFINITE, negative);
    if (magnitude == 0) return soft_special(SOFT_ZERO, negative);

    int biased = (int)(magnitude >> soft_fraction_bits(format));
    uint64_t significand = magnitude & (soft_min_normal(format) - 1);
    if (biased > 0) significand |= soft_min_normal(format);
    int exponent = (biased > 0 ? biased : 1) - soft_bias(format) - soft_fraction_bits(format);
    return soft_normalize(soft_finite(negative, exponent, significand), SOFT_PRECISION);
}

// Whether a magnitude of `whole` and `quarters`, which is sticky and not zero, rounds up.
static bool soft_rounds_up(int rounding, bool negative, SoftWide whole, int quarters) {
    switch (rounding) {
    case ROUND_NEAREST_EVEN: return quarters > 2 || (quarters == 2 && (whole & 1));
    case ROUND_NEAREST_AWAY: return quarters >= 2;
    case ROUND_DOWN: return negative;
    case ROUND_UP: return !negative;
    case ROUND_ODD: return !(whole & 1);
    default: return false;
    }
}

typedef struct {
    SoftWide units;
    bool inexact;
} SoftRounded;

// The magnitude of x as a whole number of units of 2^unit_exponent.
static SoftRounded soft_round(int rounding, SoftNumber x, int unit_exponent) {
    int shift = unit_exponent - 2 - x.exponent;
    SoftWide scaled = shift > 0 ? soft_shift_sticky(x.significand, shift) : x.significand << -shift;
    SoftWide whole = scaled >> 2;
    int quarters = (int)(scaled & 3);
    SoftRounded rounded;
    rounded.inexact = quarters != 0;
    rounded.units = whole + (quarters && soft_rounds_up(rounding, x.negative, whole, quarters));
    return rounded;
}

static uint64_t soft_pack_magnitude(FloatStatus *status, FloatFormat format, SoftNumber x) {
    int fraction_bits = soft_fraction_bits(format);
    int subnormal_unit = 1 - soft_bias(format) - fraction_bits;
    int unit = x.exponent + soft_bit_length(x.significand) - 1 - fraction_bits;
    SoftRounded rounded = soft_round(status->rounding, x, unit);

    if (unit < subnormal_unit) {
        // Tininess is judged on the first rounding, whose exponent had no bound (IEEE 754, 7.5).
        bool carried = rounded.units >> (fraction_bits + 1);
        bool tiny = unit + carried < subnormal_unit;
        unit = subnormal_unit;
        rounded = soft_round(status->rounding, x, unit);
        if (tiny && rounded.inexact) status->flags |= SOFT_UNDERFLOW;
    }
    if (rounded.inexact) status->flags |= SOFT_INEXACT;

    // Adding lets the leading one, and any carry out of rounding, count toward the exponent field.
    SoftWide magnitude = ((SoftWide)(unit - subnormal_unit) << fraction_bits) + rounded.units;
    if (magnitude < soft_infinity(format)) return (uint64_t)magnitude;

    // Overflow rounds as a number would that is more than half a unit past the largest.
    status->flags |= SOFT_OVERFLOW | SOFT_INEXACT;
    uint64_t largest = soft_infinity(format) - 1;
    return largest + soft_rounds_up(status->rounding, x.negative, largest, 3);
}

static uint64_t soft_pack(FloatStatus *status, FloatFormat format, SoftNumber x) {
    uint64_t sign = x.negative ? soft_sign_bit(format) : 0;
    switch (x.kind) {
    case SOFT_ZERO: return sign;
    case SOFT_FINITE: return sign | soft_pack_magnitude(status, format, x);
    case SOFT_INFINITE: return sign | soft_infinity(format);
    default: return soft_canonical_nan(format);
    }
}

// Arithmetic

static SoftNumber soft_sum(FloatStatus *status, SoftNumber x, SoftNumber y) {
    bool opposed = x.negative != y.negative;
    SoftNumber cancelled = soft_special(SOFT_ZERO, status->rounding == ROUND_DOWN);
    if (x.kind == SOFT_NAN || y.kind == SOFT_NAN) return soft_special(SOFT_NAN, false);
    if (opposed && x.kind == SOFT_INFINITE && y.kind == SOFT_INFINITE) return soft_invalid(status);
    if (opposed && x.kind == SOFT_ZERO && y.kind == SOFT_ZERO) return cancelled;
    if (x.kind == SOFT_INFINITE || y.kind == SOFT_ZERO) return x;
    if (y.kind == SOFT_INFINITE || x.kind == SOFT_ZERO) return y;

    // This leaves a bit for the carry, and zeros below even a full product: operands that are
    // close enough to cancel lose nothing when they are aligned.
    x = soft_normalize(x, 127);
    y = soft_normalize(y, 127);
    int exponent = x.exponent > y.exponent ? x.exponent : y.exponent;
    SoftWide left = soft_shift_sticky(x.significand, exponent - x.exponent);
    SoftWide right = soft_shift_sticky(y.significand, exponent - y.exponent);
    if (!opposed) return soft_finite(x.negative, exponent, left + right);
    if (left > right) return soft_finite(x.negative, exponent, left - right);
    if (left < right) return soft_finite(y.negative, exponent, right - left);
    return cancelled;
}

static SoftNumber soft_product(FloatStatus *status, SoftNumber x, SoftNumber y) {
    bool negative = x.negative != y.negative;
    bool has_zero = x.kind == SOFT_ZERO || y.kind == SOFT_ZERO;
    if (x.kind == SOFT_NAN || y.kind == SOFT_NAN) return soft_special(SOFT_NAN, false);
    if (x.kind == SOFT_INFINITE || y.kind == SOFT_INFINITE)
        return has_zero ? soft_invalid(status) : soft_special(SOFT_INFINITE, negative);
    if (has_zero) return soft_special(SOFT_ZERO, negative);
    return soft_finite(negative, x.exponent + y.exponent, x.significand * y.significand);
}

static SoftNumber soft_quotient(FloatStatus *status, SoftNumber x, SoftNumber y) {
    bool negative = x.negative != y.negative;
    if (x.kind == SOFT_NAN || y.kind == SOFT_NAN) return soft_special(SOFT_NAN, false);
    if (x.kind == y.kind && x.kind != SOFT_FINITE) return soft_invalid(status);
    if (x.kind == SOFT_ZERO || y.kind == SOFT_INFINITE) return soft_special(SOFT_ZERO, negative);
    if (x.kind == SOFT_FINITE && y.kind == SOFT_ZERO) status->flags |= SOFT_DIVIDE_BY_ZERO;
    if (x.kind == SOFT_INFINITE || y.kind == SOFT_ZERO)
        return soft_special(SOFT_INFINITE, negative);

    // Long division, by digits that fit in 64 bits beside the remainder: dividing 128-bit integers
    // would call the compiler's run-time library.
    const int digit_bits = 64 - SOFT_PRECISION, digits = 6;
    uint64_t remainder = (uint64_t)x.significand, divisor = (uint64_t)y.significand;
    SoftWide quotient = 0;
    for (int digit = 0; digit < digits; digit++) {
        remainder <<= digit_bits;
        quotient = (quotient << digit_bits) + remainder / divisor;
        remainder %= divisor;
    }
    return soft_finite(negative, x.exponent - y.exponent - digits * digit_bits,
                       quotient | (remainder != 0));
}

static SoftNumber soft_root(FloatStatus *status, SoftNumber x) {
    if (x.kind == SOFT_NAN || x.kind == SOFT_ZERO) return x;
    if (x.negative) return soft_invalid(status);
    if (x.kind == SOFT_INFINITE) return x;

    // An even exponent halves exactly, and a significand this long has a root of 63 bits.
    x = soft_normalize(x, 125);
    if (x.exponent % 2) x = soft_normalize(x, 126);
    uint64_t root = 0;
    for (uint64_t bit = 1ull << 62; bit; bit >>= 1)
        if ((SoftWide)(root | bit) * (root | bit) <= x.significand) root |= bit;
    bool inexact = (SoftWide)root * root != x.significand;
    return soft_finite(false, x.exponent / 2, root | inexact);
}

uint64_t soft_add(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b) {
    SoftNumber x = soft_unpack(status, format, a), y = soft_unpack(status, format, b);
    return soft_pack(status, format, soft_sum(status, x, y));
}

uint64_t soft_sub(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b) {
    return soft_add(status, format, a, b ^ soft_sign_bit(format));
}

uint64_t soft_mul(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b) {
    SoftNumber x = soft_unpack(status, format, a), y = soft_unpack(status, format, b);
    return soft_pack(status, format, soft_product(status, x, y));
}

uint64_t soft_div(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b) {
    SoftNumber x = soft_unpack(status, format, a), y = soft_unpack(status, format, b);
    return soft_pack(status, format, soft_quotient(status, x, y));
}

uint64_t soft_sqrt(FloatStatus *status, FloatFormat format, uint64_t a) {
    return soft_pack(status, format, soft_root(status, soft_unpack(status, format, a)));
}

uint64_t soft_fma(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b, uint64_t c) {
    SoftNumber x = soft_unpack(status, format, a), y = soft_unpack(status, format, b);
    SoftNumber addend = soft_unpack(status, format, c);
    return soft_pack(status, format, soft_sum(status, soft_product(status, x, y), addend));
}

// Comparisons

// An integer that sorts as the number does. Both zeros give 0.
static int64_t soft_rank(FloatFormat format, uint64_t a) {
    int64_t magnitude = (int64_t)soft_magnitude(format, a);
    return a & soft_sign_bit(format) ? -magnitude : magnitude;
}

static bool soft_ordered_quiet(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b) {
    if (soft_is_signalling(format, a) || soft_is_signalling(format, b))
        status->flags |= SOFT_INVALID;
    return !soft_is_nan(format, a) && !soft_is_nan(format, b);
}

static bool soft_ordered(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b) {
    if (!soft_is_nan(format, a) && !soft_is_nan(format, b)) return true;
    status->flags |= SOFT_INVALID;
    return false;
}

bool soft_eq(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b) {
    return soft_ordered_quiet(status, format, a, b) && soft_rank(format, a) == soft_rank(format, b);
}

bool soft_lt(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b) {
    return soft_ordered(status, format, a, b) && soft_rank(format, a) < soft_rank(format, b);
}

bool soft_le(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b) {
    return soft_ordered(status, format, a, b) && soft_rank(format, a) <= soft_rank(format, b);
}

static uint64_t soft_extreme(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b,
                             bool want_lower) {
    uint64_t sign = soft_sign_bit(format), chosen;
    if (soft_ordered_quiet(status, format, a, b)) {
        int64_t rank_a = soft_rank(format, a), rank_b = soft_rank(format, b);
        bool a_is_lower = rank_a < rank_b || (rank_a == rank_b && (a & sign));
        chosen = a_is_lower == want_lower ? a : b;
    } else {
        chosen = soft_is_nan(format, a) ? b : a;
    }
    if (soft_is_nan(format, chosen)) return soft_canonical_nan(format);
    return (chosen & sign) | soft_magnitude(format, chosen);
}

uint64_t soft_min(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b) {
    return soft_extreme(status, format, a, b, true);
}

uint64_t soft_max(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b) {
    return soft_extreme(status, format, a, b, false);
}

uint64_t soft_classify(FloatFormat format, uint64_t a) {
    if (soft_is_nan(format, a)) return soft_is_signalling(format, a) ? 1 << 8 : 1 << 9;
    // Zero, subnormal, normal and infinite run outward from the middle of the low eight bits.
    uint64_t magnitude = soft_magnitude(format, a);
    int distance = (magnitude > 0) + (magnitude >= soft_min_normal(format)) +
                   (magnitude == soft_infinity(format));
    return 1ull << (a & soft_sign_bit(format) ? 3 - distance : 4 + distance);
}

// Conversions

uint64_t soft_convert(FloatStatus *status, FloatFormat to, FloatFormat from, uint64_t a) {
    return soft_pack(status, to, soft_unpack(status, from, a));
}

uint64_t soft_from_int(FloatStatus *status, FloatFormat to, uint64_t value, bool is_signed) {
    if (value == 0) return 0;
    bool negative = is_signed && value >> 63;
    uint64_t magnitude = negative ? 0 - value : value;
    return soft_pack(status, to, soft_finite(negative, 0, magnitude));
}

uint64_t soft_to_int(FloatStatus *status, FloatFormat from, uint64_t a, int bits, bool is_signed) {
    SoftNumber x = soft_unpack(status, from, a);
    if (x.kind == SOFT_ZERO) return 0;

    // The largest magnitude on x's side of zero. An unpacked NaN is positive, as fcvt wants.
    uint64_t limit = UINT64_MAX >> (64 - bits + is_signed);
    if (x.negative) limit = is_signed ? limit + 1 : 0;

    if (x.kind == SOFT_FINITE && x.exponent + SOFT_PRECISION <= 64) {
        SoftRounded rounded = soft_round(status->rounding, x, 0);
        if (rounded.units <= limit) {
            if (rounded.inexact) status->flags |= SOFT_INEXACT;
            return (uint64_t)(x.negative ? -rounded.units : rounded.units);
        }
    }
    status->flags |= SOFT_INVALID;
    return x.negative ? -limit : limit;
}
