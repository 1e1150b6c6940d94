/* Build it as in: cc -std=c99 -O2 -fno-math-errno -march=native -c
 *
 * It needs a little-endian machine with IEEE 754 arithmetic, and -ffast-math breaks it. Of the C
 * library it uses only fma and sqrt, which are instructions wherever the processor has them. */
#include <stddef.h>

#if defined(__FAST_MATH__) || (defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__)
#error "This file needs a little-endian machine, and no -ffast-math."
#endif

/* The arena holds tensors of different types at different times, hence MAY_ALIAS. */
#ifdef __GNUC__
#define MATH(name) __builtin_##name
#define MAY_ALIAS __attribute__((may_alias))
#define KERNEL static __attribute__((noinline))
#else
#include <math.h>
#define MATH(name) name
#define MAY_ALIAS
#define KERNEL static
#endif

/* Left alone, compilers unroll a short loop before they try to vectorise it. */
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#pragma clang diagnostic ignored "-Wpass-failed"
#pragma clang diagnostic ignored "-Wunused-function"
#define LANE_HINT _Pragma("clang loop vectorize(enable) interleave(disable)")
#else
#define LANE_HINT
#endif
#define EACH_LANE(length) LANE_HINT for (ptrdiff_t lane = 0; lane < (length); lane++)

#define INFINITE f32_of(0x7f800000)
#define NOT_A_NUMBER f32_of(0x7fc00000)

typedef union {
    float number;
    uint32_t bits;
} f32_view;

typedef union {
    double number;
    uint64_t bits;
} f64_view;

static inline uint32_t bits_f32(float a) { return (f32_view){.number = a}.bits; }
static inline uint64_t bits_f64(double a) { return (f64_view){.number = a}.bits; }
static inline float f32_of(uint32_t a) { return (f32_view){.bits = a}.number; }
static inline double f64_of(uint64_t a) { return (f64_view){.bits = a}.number; }
