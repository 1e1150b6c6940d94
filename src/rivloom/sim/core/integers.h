// Integer operators of behaviours that C has no spelling for.
#pragma once

#include <stdint.h>

// Each takes a value that is extended with zeros from its `bits`.
static inline int leading_zeros(uint64_t value, int bits) {
    return value ? __builtin_clzll(value) - (64 - bits) : bits;
}

static inline int trailing_zeros(uint64_t value, int bits) {
    return value ? __builtin_ctzll(value) : bits;
}

static inline int count_ones(uint64_t value, int bits) { return __builtin_popcountll(value); }

// Clamps. The body gathers in `saturated` whether that changed anything, and then sets vxsat.
#define SATURATE(value, low, high)                                                                 \
    ({                                                                                             \
        __auto_type exact = (value);                                                               \
        __typeof__(exact) clamped = exact<(low) ? (low) : exact>(high) ? (high) : exact;           \
        saturated |= clamped != exact;                                                             \
        clamped;                                                                                   \
    })
