/* model, compiled by Rivloom for chip: rv64gcv_zba_zbb_zicbop_zvfh, ABI lp64d.
 *
 * Link model.o and weights.s. The code is reentrant and position-independent, needs no libc or
 * heap, and leaves gp and tp alone.
 */
#ifndef RIVLOOM_MODEL_H
#define RIVLOOM_MODEL_H

#include <stdint.h>

/* Compile the code that links with it for the same ABI, as in -march=ISA -mabi=ABI. */
#define MODEL_ISA "rv64gcv_zba_zbb_zicbop_zvfh"
#define MODEL_ABI "lp64d"

/* What a call returns. */
#define MODEL_OK 0
#define MODEL_ERR_DIMS 1 /* a dimension is missing or outside its range */
#define MODEL_ERR_INDEX 2 /* the data holds an index that is out of range */
#define MODEL_ERR_VLEN 3 /* the hardware's vector length is not the one that the program was compiled for */
#define MODEL_ERR_STATE 4 /* the state is missing, or a cache holds fewer entries than its dimension says */

/* The caller owns every buffer. Align each to MODEL_ALIGNMENT bytes; no two may overlap. The
 * arena is scratch: it needs no initial content, and keeps nothing between calls. */
#define MODEL_ALIGNMENT 64
#define MODEL_WEIGHTS_BYTES 256
#define MODEL_ARENA_BYTES 0
#define MODEL_STATE_BYTES 0
#define MODEL_STACK_BYTES 112

/* What an RTOS must enable for the calling task, and save when it switches tasks. */
#define MODEL_USES_FPU 1 /* mstatus.FS, the f registers, and fcsr rounding to nearest */
#define MODEL_USES_VECTOR 1 /* mstatus.VS, the v registers, vl, vtype, vstart and vcsr */
#define MODEL_MSTATUS_ENABLE 0x2200 /* set these bits of mstatus to turn them on */
#define MODEL_VLEN 512 /* bits in a vector register, exactly */

/* The dimensions that are chosen at run time, in the order of the dims argument. The caller
 * gives the first DIM_COUNT. The call writes the next COMPUTED_DIM_COUNT, which the data decides. */
#define MODEL_DIM_COUNT 1
#define MODEL_COMPUTED_DIM_COUNT 0
#define MODEL_DIM_0_NAME "rows"
#define MODEL_DIM_0_MIN 1
#define MODEL_DIM_0_MAX 4

/* As much of the arena as a call with these dimensions uses. */
#define MODEL_ARENA_BYTES_FOR(rows) 0

/* Tensors are dense and row-major. An element means SCALE * (stored value - ZERO_POINT). */
#define MODEL_INPUT_COUNT 1
#define MODEL_OUTPUT_COUNT 1

/* inputs[0]: x, f32[rows, 3] */
#define MODEL_INPUT_0_NAME "x"
#define MODEL_INPUT_0_TYPE float
#define MODEL_INPUT_0_RANK 2
#define MODEL_INPUT_0_SHAPE(rows) {(long)(rows), 3}
#define MODEL_INPUT_0_ELEMENTS(rows) (3 * (long)(rows))
#define MODEL_INPUT_0_BYTES(rows) (12 * (long)(rows))
#define MODEL_INPUT_0_MAX_BYTES 48
#define MODEL_INPUT_0_SCALE 1.0f
#define MODEL_INPUT_0_ZERO_POINT 0

/* outputs[0]: y, f32[rows, 8] */
#define MODEL_OUTPUT_0_NAME "y"
#define MODEL_OUTPUT_0_TYPE float
#define MODEL_OUTPUT_0_RANK 2
#define MODEL_OUTPUT_0_SHAPE(rows) {(long)(rows), 8}
#define MODEL_OUTPUT_0_ELEMENTS(rows) (8 * (long)(rows))
#define MODEL_OUTPUT_0_BYTES(rows) (32 * (long)(rows))
#define MODEL_OUTPUT_0_MAX_BYTES 128
#define MODEL_OUTPUT_0_SCALE 1.0f
#define MODEL_OUTPUT_0_ZERO_POINT 0

#ifdef __cplusplus
extern "C" {
#endif

/* Defined by weights.s. A copy of weights.bin anywhere in memory serves as well. */
extern const uint8_t model_weights[];

/* Runs the model once, and returns MODEL_OK or a MODEL_ERR_ code. Inputs are never
 * overwritten. It has no state, so state may be null. */
int model_run(const void *weights, void *arena, void *state,
              const void *const inputs[], void *const outputs[], int32_t *dims);

/* Clears the state, as it must be before the first call. */
void model_reset(void *state);

#ifdef __cplusplus
}
#endif

#endif
