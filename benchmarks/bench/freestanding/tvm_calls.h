// Calls TVM's kernels, and answers their calls. The layouts are those of DLPack and of tvm-ffi.
#pragma once

#include "runtime.h"

enum { CPU = 1, TENSOR_POINTER = 7, ALIGNMENT = 64 };

typedef struct {
    void *data;
    int32_t device_type, device, rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t offset;
} Tensor;

typedef struct {
    int32_t kind, padding;
    const void *pointer;
} Any;

typedef struct {
    void *barrier;
    int32_t task_count;
} Team;

typedef int Kernel(void *module, const Any *arguments, int32_t count, Any *result);

static inline void call(Kernel *kernel, const Any *arguments, int32_t count) {
    Any result = {0};
    if (kernel(0, arguments, count, &result)) __builtin_trap();
}

// A kernel frees its workspaces in the reverse of the order in which it got them.
_Alignas(ALIGNMENT) static char heap[256 << 20];
static size_t heap_used;

static void *allocate(int device_type, int device, uint64_t size, int type_code, int bits) {
    void *workspace = heap + heap_used;
    heap_used += (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    if (heap_used > sizeof heap) __builtin_trap();
    if (heap_used > bench_heap_bytes) bench_heap_bytes = heap_used;
    return workspace;
}

static int release(int device_type, int device, void *workspace) {
    heap_used = (char *)workspace - heap;
    return 0;
}

static int launch(int (*task)(int, Team *, void *), void *closure, int task_count) {
    return task(0, &(Team){.task_count = 1}, closure);
}

void *__TVMBackendAllocWorkspace = allocate;
void *__TVMBackendFreeWorkspace = release;
void *__TVMBackendParallelLaunch = launch;

void TVMFFIErrorSetRaisedFromCStr(void) { __builtin_trap(); }
void TVMFFIErrorSetRaisedFromCStrParts(void) { __builtin_trap(); }
