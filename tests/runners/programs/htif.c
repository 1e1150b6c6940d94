// A bare-metal program that uses each of HTIF's commands, on a stack that no segment covers.
#include <stdint.h>

volatile uint64_t tohost, fromhost;

static uint64_t ask(uint64_t command) {
    tohost = command;
    while (!fromhost)
        continue;
    uint64_t reply = fromhost;
    fromhost = 0;
    return reply;
}

__attribute__((used)) static void start(void) {
    ask(0x0101ull << 48 | 'a');
    ask(0x0101ull << 48 | (ask(0x0100ull << 48) & 0xff));
    volatile uint64_t request[8];
    request[0] = 64, request[1] = 1, request[2] = (uintptr_t)"proxy\n", request[3] = 6;
    ask((uintptr_t)request);
    *(volatile uint32_t *)&tohost = request[0] << 1 | 1;
    for (;;)
        continue;
}

__attribute__((naked)) void _start(void) { __asm__("li sp, 0x80040000\n j start"); }
