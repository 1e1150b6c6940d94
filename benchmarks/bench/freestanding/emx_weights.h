// Makes emx-onnx-cgen's loader read from memory: the path that it is given is the file's content.
#pragma once

#include <stdio.h>

static const char *weights_left;

static inline size_t read_weights(void *target, size_t size, size_t count) {
    __builtin_memcpy(target, weights_left, size * count);
    weights_left += size * count;
    return count;
}

#define fopen(path, mode) ((FILE *)(weights_left = (path)))
#define fread(target, size, count, file) read_weights(target, size, count)
#define fclose(file) ((void)0)
#define fprintf(...) ((void)0)
