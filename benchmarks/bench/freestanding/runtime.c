// Vector copies and fills, and the little that glibc's libm needs from the rest of glibc.
#include "runtime.h"

#include <riscv_vector.h>

size_t bench_heap_bytes;
_Thread_local int errno;
uintptr_t __stack_chk_guard;

void __stack_chk_fail(void) { __builtin_trap(); }

// The simulator calls a function with this as its return address, and stops on arriving here.
void bench_return(void) { __builtin_trap(); }

void *memcpy(void *restrict target, const void *restrict source, size_t size) {
    for (size_t done = 0, vl; done < size; done += vl) {
        vl = __riscv_vsetvl_e8m8(size - done);
        vuint8m8_t bytes = __riscv_vle8_v_u8m8((const uint8_t *)source + done, vl);
        __riscv_vse8((uint8_t *)target + done, bytes, vl);
    }
    return target;
}

void *memset(void *target, int value, size_t size) {
    vuint8m8_t bytes = __riscv_vmv_v_x_u8m8(value, __riscv_vsetvlmax_e8m8());
    for (size_t done = 0, vl; done < size; done += vl) {
        vl = __riscv_vsetvl_e8m8(size - done);
        __riscv_vse8((uint8_t *)target + done, bytes, vl);
    }
    return target;
}

void fill_words(void *target, uint32_t value, size_t count) {
    vuint32m8_t words = __riscv_vmv_v_x_u32m8(value, __riscv_vsetvlmax_e32m8());
    for (size_t done = 0, vl; done < count; done += vl) {
        vl = __riscv_vsetvl_e32m8(count - done);
        __riscv_vse32((uint32_t *)target + done, words, vl);
    }
}
