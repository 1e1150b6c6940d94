// Calls IREE's kernels. The layouts are those of version 0 of its executable library interface.
#pragma once

#include "runtime.h"

typedef struct {
    uint32_t workgroup_size_x, workgroup_size_y;
    uint16_t workgroup_size_z, constant_count;
    uint32_t count_x, count_y;
    uint16_t count_z;
    uint8_t max_concurrency, binding_count;
    const uint32_t *constants;
    void *const *bindings;
    const size_t *binding_sizes;
} Dispatch;

typedef struct {
    uint32_t x, y;
    uint16_t z, reserved;
    uint32_t processor;
    void *local_memory;
    uint32_t local_memory_size;
} Workgroup;

typedef int Kernel(const void *environment, const Dispatch *, const Workgroup *);

static __attribute__((noinline)) void dispatch(Kernel *kernel, const Dispatch *state) {
    static uint64_t environment[32]; // no imports, and no processor features to report
    _Alignas(64) static char local_memory[4 << 20];
    Workgroup group = {.local_memory = local_memory, .local_memory_size = sizeof local_memory};
    for (group.z = 0; group.z < state->count_z; group.z++)
        for (group.y = 0; group.y < state->count_y; group.y++)
            for (group.x = 0; group.x < state->count_x; group.x++)
                if (kernel(environment, state, &group)) __builtin_trap();
}
