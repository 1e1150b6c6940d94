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

#define HOST_FORMAT(T, Float, Bits, suffix, canonical_nan)                                         \
    static inline Float T(Bits bits) {                                                             \
        Float value;                                                                               \
        __builtin_memcpy(&value, &bits, sizeof value);                                             \
        return value;                                                                              \
    }                                                                                              \
    static inline Bits bits_##T(Float value) {                                                     \
        Bits bits;                                                                                 \
        __builtin_memcpy(&bits, &value, sizeof bits);                                              \
        return value == value ? bits : canonical_nan;                                              \
    }                                                                                              \
    static inline Bits host_add_##T(Bits a, Bits b) { return bits_##T(T(a) + T(b)); }              \
    static inline Bits host_sub_##T(Bits a, Bits b) { return bits_##T(T(a) - T(b)); }              \
    static inline Bits host_mul_##T(Bits a, Bits b) { return bits_##T(T(a) * T(b)); }              \
    static inline Bits host_div_##T(Bits a, Bits b) { return bits_##T(T(a) / T(b)); }              \
    static inline Bits host_sqrt_##T(Bits a) { return bits_##T(__builtin_sqrt##suffix(T(a))); }    \
    static inline Bits host_fma_##T(Bits a, Bits b, Bits c) {                                      \
        return HOST_FMA(T, suffix, a, b, c);                                                       \
    }                                                                                              \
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

HOST_FORMAT(f32, float, uint32_t, f, 0x7fc00000u)
HOST_FORMAT(f64, double, uint64_t, , 0x7ff8000000000000u)

// A float narrower than its register is NaN unless the bits above it are all ones.
static inline uint64_t unbox(uint64_t bits, int width, uint64_t canonical_nan) {
    return width == 64 || ~bits >> width % 64 == 0 ? bits : canonical_nan;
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
