// What every peer's program has in place of a C library and an operating system.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define INCLUDE_CONSTANTS(path)                                                                    \
    __asm__(".pushsection .rodata.constants, \"a\"\n.balign 64\n"                                  \
            "constants: .incbin \"" path "\"\n.popsection")

void *memcpy(void *restrict target, const void *restrict source, size_t size);
void *memset(void *target, int value, size_t size);
void fill_words(void *target, uint32_t value, size_t count);

// The most that the program has had from a heap at once.
extern size_t bench_heap_bytes;
