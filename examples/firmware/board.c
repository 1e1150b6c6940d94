/* The simulator as a board: HTIF for a console, and frames.bin in flash for a sensor. */
#include "board.h"

__asm__(".pushsection .rodata.frames, \"a\"\n"
        "frames: .incbin \"frames.bin\"\n"
        "frames_end:\n"
        ".popsection");
extern const char frames[], frames_end[];

/* The host finds these by name. Each has 64 bits, on RV32 too. */
_Alignas(8) volatile uint32_t tohost[2], fromhost[2];

enum { HTIF_EXIT = 0x0000, HTIF_PUT_CHARACTER = 0x0101 }; /* a device and its command */

static void htif_send(uint32_t command, uint32_t payload) {
    tohost[0] = payload;
    tohost[1] = command << 16;
    while (tohost[0] | tohost[1])
        continue; /* the host clears it */
    fromhost[0] = fromhost[1] = 0;
}

bool board_read_frame(void *buffer, size_t bytes) {
    static const char *next = frames;
    if ((size_t)(frames_end - next) < bytes) return false;
    for (char *to = buffer; bytes > 0; bytes--)
        *to++ = *next++;
    return true;
}

void board_put(char character) { htif_send(HTIF_PUT_CHARACTER, (unsigned char)character); }

uint32_t board_cycles(void) {
    uint32_t cycles;
    __asm__ volatile("rdcycle %0" : "=r"(cycles));
    return cycles;
}

void board_exit(int status) {
    for (;;)
        htif_send(HTIF_EXIT, (uint32_t)status << 1 | 1);
}
