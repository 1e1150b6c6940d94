// Loops that a vectorizer turns into many kinds of instruction, and some scalar work.
// Everything lies at DATA, which starts out random. The stack is in the SIZE bytes after it.
#include <stdint.h>

#define KERNEL __attribute__((noinline)) static
#define EACH for (int i = 0; i < n; i++)
#define TEXT(macro) QUOTED(macro)
#define QUOTED(text) #text

enum { N = 301 };

typedef struct {
    uint8_t rgb[3 * N], grey[N], where[N];
    int8_t weights[N], inputs[N];
    int16_t samples[N], echoes[N];
    int32_t words[N], picked[N], reversed[N], table[256], results[8];
    int64_t longs[N];
    float x[N], y[N], complex[2 * N];
    double wide[N], total;
#ifdef __riscv_zvfh
    _Float16 halves[N];
#endif
} Data;

KERNEL void to_grey(int n, const uint8_t *restrict rgb, uint8_t *restrict grey) {
    EACH grey[i] = (77 * rgb[3 * i] + 150 * rgb[3 * i + 1] + 29 * rgb[3 * i + 2]) >> 8;
}

KERNEL int32_t dot(int n, const int8_t *a, const int8_t *b) {
    int32_t total = 0;
    EACH total += a[i] * b[i];
    return total;
}

KERNEL void mix(int n, int16_t *restrict samples, const int16_t *restrict echoes) {
    EACH {
        int sum = samples[i] + echoes[i];
        samples[i] = sum > INT16_MAX ? INT16_MAX : sum < INT16_MIN ? INT16_MIN : sum;
    }
}

KERNEL void rearrange(int n, Data *restrict d) {
    EACH d->picked[i] = d->table[d->where[i]];
    EACH d->reversed[i] = d->words[n - 1 - i];
    EACH if (d->words[i] & 4) d->picked[i] = d->words[i] / (d->inputs[i] | 1) + i;
    EACH d->longs[i] += (int64_t)d->words[i] * d->reversed[i] >> 3;
}

KERNEL void floats(int n, Data *restrict d) {
    EACH d->x[i] = d->samples[i] / 64.0f, d->y[i] = d->weights[i];
    EACH d->y[i] = d->x[i] * 0.37f + (d->y[i] > 0 ? d->y[i] : __builtin_sqrtf(-d->y[i]));
    EACH d->complex[2 * i] = d->x[i] * d->y[i], d->complex[2 * i + 1] = d->x[i] - d->y[i];
    EACH d->wide[i] = (double)d->x[i] * d->y[i] / 3;
    EACH d->words[i] = (int32_t)d->y[i] + (int32_t)__builtin_floorf(d->x[i]);
    d->total = 0;
    EACH d->total += d->wide[i];
#ifdef __riscv_zvfh
    EACH d->halves[i] = (_Float16)d->x[i] * (_Float16)d->weights[i] + (_Float16)0.1f;
#endif
}

KERNEL void sort(int32_t *values, int n) {
    if (n < 2) return;
    int32_t pivot = values[n / 2];
    int low = 0, high = n - 1;
    while (low <= high) {
        while (values[low] < pivot)
            low++;
        while (values[high] > pivot)
            high--;
        if (low > high) break;
        int32_t held = values[low];
        values[low++] = values[high];
        values[high--] = held;
    }
    sort(values, high + 1);
    sort(values + low, n - low);
}

static void call_system(long number, long first, long second, long third) {
    register long a0 asm("a0") = first, a1 asm("a1") = second, a2 asm("a2") = third;
    register long a7 asm("a7") = number;
    asm volatile("ecall" : "+r"(a0) : "r"(a1), "r"(a2), "r"(a7) : "memory");
}

void run(void) {
    Data *d = (Data *)DATA;
    volatile int unknown = N; // so that each loop keeps its general form
    int n = unknown;
    to_grey(n, d->rgb, d->grey);
    d->results[0] = dot(n, d->weights, d->inputs);
    mix(n, d->samples, d->echoes);
    rearrange(n, d);
    floats(n, d);
    sort(d->table, 256);
    EACH {
        int32_t seen = __atomic_add_fetch(&d->results[1 + i % 3], d->grey[i], __ATOMIC_SEQ_CST);
        __atomic_compare_exchange_n(&d->results[1 + i % 2], &seen, i, 0, __ATOMIC_SEQ_CST,
                                    __ATOMIC_SEQ_CST);
    }
    call_system(64, 1, DATA, SIZE);
    call_system(93, 0, 0, 0);
}

asm(".section .text.start, \"ax\"\n.globl _start\n_start: li sp, " TEXT(DATA + 2 * SIZE) "\nj run");
