// Float arithmetic on the host's own unit, over raw bits. It gives RISC-V's results when rounding
// is to nearest even, but raises no flags, so it serves only programs that never read them.
#pragma once

#include "softfloat.h"

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__riscv)
#define HOST_FMA(T, suffix, a, b, c) bits_##T(__builtin_fma##suffix(T(a), T(b), T(c)))
#else
#define HOST_FMA(T, suffix, a, b, c) soft_fma(&(FloatStatus){0}, FORMAT_OF_##T, a, b, c)
#endif
#define FORMAT_OF_f32 FORMAT_F32
#define FORMAT_OF_f64 FORMAT_F64

#define HOST_BITS(T, Float, Bits, canonical_nan)                                                   \
    static inline Float T(Bits bits) {                                                             \
        Float value;                                                                               \
        __builtin_memcpy(&value, &bits, sizeof value);                                             \
        return value;                                                                              \
    }                                                                                              \
    static inline Bits bits_##T(Float value) {                                                     \
        Bits bits;                                                                                 \
        __builtin_memcpy(&bits, &value, sizeof bits);                                              \
        return value == value ? bits : canonical_nan;                                              \
    }

HOST_BITS(f32, float, uint32_t, 0x7fc00000u)
HOST_BITS(f64, double, uint64_t, 0x7ff8000000000000u)

// Halves are computed as singles. Those have more than twice the precision, so rounding a sum, a
// product, a quotient or a root twice gives the same as rounding it once.
#if defined(__FLT16_MANT_DIG__) && (defined(__F16C__) || defined(__aarch64__))
static inline float f16(uint16_t bits) {
    _Float16 value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}
static inline uint16_t bits_f16(float value) {
    _Float16 rounded = value;
    uint16_t bits;
    __builtin_memcpy(&bits, &rounded, sizeof bits);
    return value == value ? bits : 0x7e00u;
}
#else
static inline float f16(uint16_t bits) {
    return f32(soft_convert(&(FloatStatus){0}, FORMAT_F32, FORMAT_F16, bits));
}
static inline uint16_t bits_f16(float value) {
    return soft_convert(&(FloatStatus){0}, FORMAT_F16, FORMAT_F32, bits_f32(value));
}
#endif

static inline float bf16(uint16_t bits) { return f32((uint32_t)bits << 16); }

static inline uint16_t bits_bf16(float value) {
    uint32_t bits = bits_f32(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The product is exact as a single, but the sum is not. Rounding it to odd, with the help of its
// error (Knuth's two-sum), leaves the rounding to a half as if it were the only one.
static inline uint16_t host_fma_f16(uint16_t a, uint16_t b, uint16_t c) {
    float product = f16(a) * f16(b), addend = f16(c), sum = product + addend;
    float part = sum - product, error = (product - (sum - part)) + (addend - part);
    uint32_t bits;
    __builtin_memcpy(&bits, &sum, sizeof bits);
    uint32_t odd = (bits - ((error < 0) != (sum < 0))) | 1;
    return bits_f16(f32((error < 0) | (error > 0) ? odd : bits));
}

static inline uint32_t host_fma_f32(uint32_t a, uint32_t b, uint32_t c) {
    return HOST_FMA(f32, f, a, b, c);
}

static inline uint64_t host_fma_f64(uint64_t a, uint64_t b, uint64_t c) {
    return HOST_FMA(f64, , a, b, c);
}

#define HOST_ARITHMETIC(T, Bits, suffix)                                                           \
    static inline Bits host_add_##T(Bits a, Bits b) { return bits_##T(T(a) + T(b)); }              \
    static inline Bits host_sub_##T(Bits a, Bits b) { return bits_##T(T(a) - T(b)); }              \
    static inline Bits host_mul_##T(Bits a, Bits b) { return bits_##T(T(a) * T(b)); }              \
    static inline Bits host_div_##T(Bits a, Bits b) { return bits_##T(T(a) / T(b)); }              \
    static inline Bits host_sqrt_##T(Bits a) { return bits_##T(__builtin_sqrt##suffix(T(a))); }    \
    static inline bool host_eq_##T(Bits a, Bits b) { return T(a) == T(b); }                        \
    static inline bool host_lt_##T(Bits a, Bits b) { return T(a) < T(b); }                         \
    static inline bool host_le_##T(Bits a, Bits b) { return T(a) <= T(b); }                        \
    /* Equal operands differ only as zeros, where the sign bit decides. */                         \
    static inline Bits host_min_##T(Bits a, Bits b) {                                              \
        return T(a) == T(b) ? a | b : bits_##T(T(a) < T(b) || T(b) != T(b) ? T(a) : T(b));         \
    }                                                                                              \
    static inline Bits host_max_##T(Bits a, Bits b) {                                              \
        return T(a) == T(b) ? a & b : bits_##T(T(a) > T(b) || T(b) != T(b) ? T(a) : T(b));         \
    }

HOST_ARITHMETIC(f16, uint16_t, f)
HOST_ARITHMETIC(f32, uint32_t, f)
HOST_ARITHMETIC(f64, uint64_t, )

#define NEAREST(number)                                                                            \
    _Generic(number, float: __builtin_rintf(number), double: __builtin_rint(number))

// Truncates and saturates, with a NaN as the greatest. As a float, `high` may round up to a power
// of two, which is then rightly out of range.
#define TO_INTEGER(Integer, number, low, high)                                                     \
    ({                                                                                             \
        __auto_type x = (number);                                                                  \
        !(x < (__typeof__(x))(Integer)(high)) ? (Integer)(high)                                    \
        : x > (__typeof__(x))(Integer)(low)   ? (Integer)x                                         \
                                              : (Integer)(low);                                    \
    })

// A float narrower than its register is NaN unless the bits above it are all ones.
static inline uint64_t unbox(uint64_t bits, int width, uint64_t canonical_nan) {
    uint64_t value = width == 64 || ~bits >> width % 64 == 0 ? bits : canonical_nan;
    __asm__("" : "+r"(value)); // or clang moves the choice into the loop over lanes
    return value;
}

static inline uint64_t box(uint64_t bits, int width) {
    return width == 64 ? bits : bits | ~0ull << width % 64;
}

static inline uint64_t truncate_to_int(FloatStatus *status, FloatFormat from, uint64_t value,
                                       int bits, bool is_signed) {
    FloatStatus truncating = {ROUND_TOWARD_ZERO, status->flags};
    uint64_t result = soft_to_int(&truncating, from, value, bits, is_signed);
    status->flags = truncating.flags;
    return result;
}

static inline uint64_t convert_to_odd(FloatStatus *status, FloatFormat to, FloatFormat from,
                                      uint64_t value) {
    FloatStatus to_odd = {ROUND_ODD, status->flags};
    uint64_t result = soft_convert(&to_odd, to, from, value);
    status->flags = to_odd.flags;
    return result;
}
