// The filters of filters.py as one would write them, with the borders kept out of the inner loops.

extern const struct {
    float taps[TAPS];
    PIXEL x[SIZE];
} inputs;
__asm__(".section .rodata\n.balign 64\ninputs: .incbin \"inputs.bin\"\n.text");

static _Alignas(64) float y[SIZE];

static long clamp(long at) { return at < 0 ? 0 : at < SIDE ? at : SIDE - 1; }

static float pixel(const PIXEL *const lines[3], const float *taps, long left, long at, long right) {
    float sum = 0;
    for (int row = 0; row < 3; row++)
        sum += lines[row][left] * taps[3 * row] + lines[row][at] * taps[3 * row + 1] +
               lines[row][right] * taps[3 * row + 2];
    return sum;
}

__attribute__((noinline)) void correlate(const PIXEL *restrict x, const float *restrict taps,
                                         float *restrict y) {
    for (long line = 0; line < SIDE; line++, y += SIDE) {
        const PIXEL *lines[] = {x + clamp(line - 1) * SIDE, x + line * SIDE,
                                x + clamp(line + 1) * SIDE};
        y[0] = pixel(lines, taps, 0, 0, 1);
        for (long at = 1; at < SIDE - 1; at++)
            y[at] = pixel(lines, taps, at - 1, at, at + 1);
        y[SIDE - 1] = pixel(lines, taps, SIDE - 2, SIDE - 1, SIDE - 1);
    }
}

__attribute__((noinline)) void fir(const PIXEL *restrict x, const float *restrict taps,
                                   float *restrict y) {
    for (long at = 0; at < TAPS - 1; at++) {
        float sum = 0;
        for (long tap = 0; tap <= at; tap++)
            sum += taps[tap] * x[at - tap];
        y[at] = sum;
    }
    for (long at = TAPS - 1; at < SIZE; at++) {
        float sum = 0;
        for (long tap = 0; tap < TAPS; tap++)
            sum += taps[tap] * x[at - tap];
        y[at] = sum;
    }
}

static void call(long number, long first, const void *buffer, long size) {
    register long a7 __asm__("a7") = number, a0 __asm__("a0") = first;
    register long a1 __asm__("a1") = (long)buffer, a2 __asm__("a2") = size;
    __asm__ volatile("ecall" : "+r"(a0) : "r"(a1), "r"(a2), "r"(a7) : "memory");
}

static long now(void) {
    long cycle;
    __asm__ volatile("rdcycle %0" : "=r"(cycle)::"memory");
    return cycle;
}

void _start(void) {
    enum { WRITE = 64, EXIT = 93 };
    long start = now();
    FILTER(inputs.x, inputs.taps, y);
    long cycles = now() - start;
    call(WRITE, 1, &cycles, sizeof cycles);
    call(WRITE, 1, y, sizeof y);
    call(EXIT, 0, 0, 0);
}
