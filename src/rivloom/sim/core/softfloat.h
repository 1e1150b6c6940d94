// Exact IEEE 754 arithmetic with RISC-V's choices: a NaN result is canonical, tininess is detected
// after rounding, and conversions to integers saturate.
//
// Values travel as raw bits. Bits above a format's width are ignored in operands and zero in
// results, so NaN-boxing is the caller's job.

#ifndef RIVLOOM_SOFTFLOAT_H
#define RIVLOOM_SOFTFLOAT_H

#include <stdbool.h>
#include <stdint.h>

// The simulator makes these functions static, so that each library compiles only what it calls.
#ifndef SOFT_LINKAGE
#define SOFT_LINKAGE
#endif

typedef enum { FORMAT_F16, FORMAT_BF16, FORMAT_F32, FORMAT_F64 } FloatFormat;

// The encodings of frm, and round-to-odd, which only vfncvt.rod.f.f.w uses.
enum {
    ROUND_NEAREST_EVEN = 0,
    ROUND_TOWARD_ZERO = 1,
    ROUND_DOWN = 2,
    ROUND_UP = 3,
    ROUND_NEAREST_AWAY = 4,
    ROUND_ODD = 8,
};

typedef struct {
    uint8_t rounding;
    uint8_t flags; // Laid out as fflags. Operations set bits and never clear them.
} FloatStatus;

SOFT_LINKAGE uint64_t soft_add(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b);
SOFT_LINKAGE uint64_t soft_sub(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b);
SOFT_LINKAGE uint64_t soft_mul(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b);
SOFT_LINKAGE uint64_t soft_div(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b);
SOFT_LINKAGE uint64_t soft_sqrt(FloatStatus *status, FloatFormat format, uint64_t a);

// a * b + c, rounded once. Infinity times zero is invalid even when c is a quiet NaN.
SOFT_LINKAGE uint64_t soft_fma(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b,
                               uint64_t c);

// As fmin and fmax: a number wins over a NaN, and -0 is below +0.
SOFT_LINKAGE uint64_t soft_min(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b);
SOFT_LINKAGE uint64_t soft_max(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b);

// Any NaN makes soft_lt and soft_le invalid; only a signalling one makes soft_eq so.
SOFT_LINKAGE bool soft_eq(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b);
SOFT_LINKAGE bool soft_lt(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b);
SOFT_LINKAGE bool soft_le(FloatStatus *status, FloatFormat format, uint64_t a, uint64_t b);

SOFT_LINKAGE uint64_t soft_convert(FloatStatus *status, FloatFormat to, FloatFormat from,
                                   uint64_t a);

// Integers travel extended to 64 bits: by their sign if signed, with zeros if not. So fcvt.wu,
// which sign-extends its unsigned result, must do that itself. `bits` is from 8 to 64.
SOFT_LINKAGE uint64_t soft_from_int(FloatStatus *status, FloatFormat to, uint64_t value,
                                    bool is_signed);
SOFT_LINKAGE uint64_t soft_to_int(FloatStatus *status, FloatFormat from, uint64_t a, int bits,
                                  bool is_signed);

// The mask that fclass writes.
SOFT_LINKAGE uint64_t soft_classify(FloatFormat format, uint64_t a);

#endif
