/* All that main.c needs of the hardware. */
#ifndef BOARD_H
#define BOARD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Fills the buffer with the sensor's next frame. False if there are no more. */
bool board_read_frame(void *buffer, size_t bytes);
void board_put(char character);
uint32_t board_cycles(void);
_Noreturn void board_exit(int status);

#endif
