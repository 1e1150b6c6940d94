/* Runs a model of one input and one int8 output on each frame, and prints its scores. */
#include "board.h"
#include "model.h"

static _Alignas(MODEL_ALIGNMENT) char arena[MODEL_ARENA_BYTES];
static _Alignas(MODEL_ALIGNMENT) char state[MODEL_STATE_BYTES ? MODEL_STATE_BYTES : 1];
static _Alignas(MODEL_ALIGNMENT) MODEL_INPUT_0_TYPE frame[MODEL_INPUT_0_ELEMENTS];
static _Alignas(MODEL_ALIGNMENT) MODEL_OUTPUT_0_TYPE scores[MODEL_OUTPUT_0_ELEMENTS];

static void print(const char *text) {
    while (*text)
        board_put(*text++);
}

static void print_unsigned(uint32_t number) {
    if (number >= 10) print_unsigned(number / 10);
    board_put((char)('0' + number % 10));
}

static void print_score(int8_t score) {
    print(score < 0 ? " -" : " ");
    print_unsigned((uint32_t)(score < 0 ? -score : score));
}

int main(void) {
    const void *inputs[] = {frame};
    void *outputs[] = {scores};

    model_reset(state);
    while (board_read_frame(frame, sizeof frame)) {
        uint32_t start = board_cycles();
        int status = model_run(model_weights, arena, state, inputs, outputs, /* dims */ NULL);
        uint32_t cycles = board_cycles() - start;
        if (status != MODEL_OK) return status;

        print("scores");
        for (int at = 0; at < MODEL_OUTPUT_0_ELEMENTS; at++)
            print_score(scores[at]);
        print(" in ");
        print_unsigned(cycles);
        print(" cycles\n");
    }
    return 0;
}
