// vfrec7 and vfrsqrt7 (RVV 1.0, sections 13.9 and 13.10). It builds on softfloat.c's unpacking.
//
// The specification gives tables. Each entry is the function's value at the middle of the entry's
// interval, rounded to eight bits, so they are computed here.

enum { ESTIMATE_BITS = 7 };

// A finite number as m * 2^exponent, with m from 1 up to 2.
static int estimate_exponent(SoftNumber x) { return x.exponent + SOFT_PRECISION - 1; }

// The middle of the interval that m's first `bits` after the point select, times 2^(bits + 1).
static uint32_t estimate_middle(SoftNumber x, int bits) {
    return (uint32_t)(x.significand >> (SOFT_PRECISION - 2 - bits)) | 1;
}

// An estimate is exact in every format, even as a subnormal, so only overflow raises flags.
static uint64_t soft_reciprocal_estimate(FloatStatus *status, FloatFormat format, uint64_t a) {
    SoftNumber x = soft_unpack(status, format, a);
    if (x.kind == SOFT_FINITE) {
        uint32_t rounded = ((1 << 17) / estimate_middle(x, ESTIMATE_BITS) + 1) / 2; // 256 / m
        x = soft_finite(x.negative, -estimate_exponent(x) - 8, rounded);
    } else if (x.kind != SOFT_NAN) {
        if (x.kind == SOFT_ZERO) status->flags |= SOFT_DIVIDE_BY_ZERO;
        x.kind = x.kind == SOFT_ZERO ? SOFT_INFINITE : SOFT_ZERO;
    }
    return soft_pack(status, format, x);
}

static uint64_t soft_root_reciprocal_estimate(FloatStatus *status, FloatFormat format, uint64_t a) {
    SoftNumber x = soft_unpack(status, format, a);
    if (x.negative && x.kind != SOFT_ZERO) return soft_pack(status, format, soft_invalid(status));
    if (x.kind != SOFT_FINITE) return soft_reciprocal_estimate(status, format, a);

    // An odd exponent lends a factor of two to m, so that it halves exactly.
    int exponent = estimate_exponent(x);
    uint32_t middle = estimate_middle(x, ESTIMATE_BITS - 1) << (exponent & 1), twice = 0;
    for (uint32_t bit = 1 << 8; bit; bit >>= 1) // 512 / sqrt(m), rounded down
        if ((twice | bit) * (twice | bit) * middle <= 1 << 25) twice |= bit;
    return soft_pack(status, format, soft_finite(false, -(exponent >> 1) - 8, (twice + 1) / 2));
}
